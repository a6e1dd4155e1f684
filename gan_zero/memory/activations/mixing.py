"""Finding where a sample's loss depends on the other samples, so that splitting the batch would change the result.

The batch's size has a prime factor that no other length has. So a dimension counts samples if that prime divides it.
"""

import dataclasses
import enum
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gan_zero.memory.activations.lines import users_line
from gan_zero.torch_private import in_backward, schema_of, storage_id

# These mix what lies along their `dim`. Most operators that have one only move it, as `cat` does.
_ALONG_DIM = {"sum", "mean", "var", "std", "var_mean", "std_mean", "amax", "amin", "linalg_vector_norm", "logsumexp"}
_ALONG_DIM |= {"max", "min", "median", "softmax", "log_softmax", "cumsum", "sort", "topk", "roll", "flip"}
_LINEAR = {"add", "sub", "rsub", "neg", "sum", "mean", "stack", "cat", "to_copy", "copy", "clone", "nan_to_num"}


class _Kind(enum.IntEnum):
    """How a value depends on several samples. The first two have the numbers of a loss's `reduction`."""

    MEAN = 1  # The parts' values average to that of the whole batch.
    SUM = 2  # They add up to it.
    MIXED = 3


@dataclasses.dataclass(frozen=True)
class _Dependence:
    kind: _Kind
    operator: str
    line: str | None
    problem: str = "is added up, where the parts of a split batch are averaged"

    def mixed(self, problem: str) -> "_Dependence":
        return dataclasses.replace(self, kind=_Kind.MIXED, problem=problem)


@dataclasses.dataclass
class Findings:
    """What a phase does with its samples."""

    reason: str | None = None  # Why splitting its batch would change the result.
    group: int = 1  # It takes the samples in groups of this many, so no other number of them may run.
    has_pairs: bool = False  # It has a tensor with an element for each pair of samples.


class Mixing:
    """Follows the operators of a phase on `size` samples. Splitting is exact if each loss is a mean over them."""

    def __init__(self, size: int, prime: int) -> None:
        self._size, self._prime = size, prime
        self.rows = {size}  # The number of samples in the batch, and in the running network's input.
        self._findings = Findings()
        self._values: dict[int, _Dependence] = {}  # By storage, those that depend on several samples.

    def end_phase(self) -> Findings:
        """Return the findings since the last call. What one phase hands to the next is computed before the split."""
        findings, self._findings, self._values = self._findings, Findings(), {}
        return findings

    def check(self, loss: Tensor) -> None:
        """Take in a loss that is about to be backpropagated."""
        found = self._values.get(storage_id(loss))
        if found and found.kind > _Kind.MEAN and not self._findings.reason:
            self._findings.reason = f"{found.operator} {found.problem}, at {found.line}"

    def follow(self, func: Any, args: Any, kwargs: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Take in one operator."""
        for length in (length for tensor in outputs for length in tensor.shape if self._counts_samples(length)):
            self._findings.group = math.lcm(self._findings.group, self._size // math.gcd(self._size, length))
        if func.is_view or not outputs:
            return
        earlier = [self._values[key] for key in map(storage_id, inputs) if key in self._values]
        found = next((each for each in earlier if each.kind is _Kind.MIXED), None)
        self._findings.has_pairs |= (has_pairs := self._counts_samples(outputs[0].numel(), times=2))
        if found is None and not in_backward():  # A backward mixes only what its forward has.
            name = func.overloadpacket.__name__.strip("_")
            named = {argument.name: argument.default_value for argument in schema_of(func).arguments}
            named |= dict(zip(named, args, strict=False)) | kwargs
            if has_pairs:
                found = _mixed(f"`{name}`", "pairs each sample with the others")
            elif name.startswith("new_") or name == "zeros_like":  # It takes none of its input's values.
                found = None
            elif earlier:
                found = self._from_reduced(name, named, inputs, outputs[0], earlier)
            else:
                found = self._from_samples(name, named, inputs, outputs[0])
        for key in map(storage_id, outputs):
            self._values.pop(key, None)  # The id may be that of a storage that is gone.
            if found:
                self._values[key] = found

    def _from_samples(
        self, name: str, named: dict[str, Any], inputs: Sequence[Tensor], output: Tensor
    ) -> _Dependence | None:
        """Return how an operator's result depends on several samples, if none of its inputs does."""
        sample_dims = self._sample_dims(inputs[0]) if inputs else set()
        keeps_samples = self._counts_samples(output.numel())
        if "batch_norm" in name and named.get("training", name.endswith("with_update")) and sample_dims - {1}:
            return _mixed("BatchNorm", "mixes the samples")
        if (name == "randperm" and keeps_samples) or any(map(self._is_some_samples, inputs)):
            return _mixed(f"`{name}`", "picks samples by their place in the batch")
        if not keeps_samples and any(self._counts_samples(tensor.numel()) for tensor in inputs):
            reduction = {"mean": _Kind.MEAN, "sum": _Kind.SUM}.get(name) or named.get("reduction")
            if reduction in (_Kind.MEAN, _Kind.SUM):
                return _Dependence(_Kind(reduction), f"A `{name}` over the samples", users_line())
            return _mixed(f"`{name}`", "mixes the samples")
        if name in _ALONG_DIM and sample_dims:
            dims = named.get("dim", named.get("dims"))
            if any(dim % inputs[0].ndim in sample_dims for dim in ([dims] if isinstance(dims, int) else dims or [0])):
                return _mixed(f"`{name}`", "mixes the samples")
        return None

    def _from_reduced(
        self, name: str, named: dict[str, Any], inputs: Sequence[Tensor], output: Tensor, earlier: list[_Dependence]
    ) -> _Dependence | None:
        """Return how an operator's result depends on the samples, if it takes means or sums over them."""
        found = max(earlier, key=lambda each: each.kind)
        if self._counts_samples(output.numel()):
            return found.mixed("flows back into each")
        if name == "ones_like":  # `autograd.grad` starts from this. A sum gives each sample its own gradient.
            return None if found.kind is _Kind.SUM else found.mixed("has a gradient that depends on their number")
        if len(earlier) == 1 and (name == "mul" or (name == "div" and storage_id(inputs[0]) in self._values)):
            number = named["other"] if isinstance(named["other"], int | float) else 0
            divisor = 1 / number if name == "mul" and number else number
            is_count = math.isfinite(divisor) and self._counts_samples(round(divisor))
            return dataclasses.replace(found, kind=_Kind.MEAN) if is_count else found
        return found if name in _LINEAR else found.mixed(f"goes into `{name}`, which is not linear")

    def _counts_samples(self, count: int, times: int = 1) -> bool:
        return count > 0 and count % self._prime**times == 0

    def _sample_dims(self, tensor: Tensor) -> set[int]:
        """Return the dimensions that run over the samples, with any before them that take one from each group."""
        dims = {dim for dim, length in enumerate(tensor.shape) if self._counts_samples(length)}
        is_grouped = dims and list(itertools.accumulate(tensor.shape, operator.mul))[min(dims)] in self.rows
        return dims.union(range(min(dims))) if is_grouped else dims

    def _is_some_samples(self, tensor: Tensor) -> bool:
        """Return whether it is a slice such as `batch[1:]`, of more than one sample."""
        whole = tensor.untyped_storage().nbytes() // tensor.element_size()
        count = math.prod(length for length, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
        return self._counts_samples(whole) and not self._counts_samples(count) and count * self._size > whole


def _mixed(operator: str, problem: str) -> _Dependence:
    return _Dependence(_Kind.MIXED, operator, users_line(), problem)
