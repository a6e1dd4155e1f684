"""The record of a forward, and replaying the part of it that leads to one tensor. Neither holds an activation."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gan_zero.recomputation.operators import Traits, map_leaves, tensors_in, unfused_attention
from gan_zero.torch_private import TorchDispatchMode
from gan_zero.torch_private.recording import without_autocast

_aten = torch.ops.aten
# The derivatives of these need their inputs but not their result. They are where a block's time goes.
_PRODUCTS = {_aten.convolution.default, _aten.addmm.default, _aten.mm.default, _aten.bmm.default}
# The derivatives of these need no input, except that a product's needs the factors of whatever requires a gradient.
_SUMS = {_aten.add.Tensor, _aten.add_.Tensor, _aten.sub.Tensor, _aten.clone.default, _aten._unsafe_view.default}  # noqa: SLF001
_SCALINGS = {_aten.mul.Tensor, _aten.mul_.Tensor, _aten.div.Tensor, _aten.native_dropout.default}


@dataclasses.dataclass(eq=False)
class Value:
    """A tensor that a forward has used: the result of a `step`, or else one that came from outside."""

    step: "Step | None"
    writes: list["Step"]  # The steps that edit its memory in place. Its views have the same list.

    @property
    def last_change(self) -> int:
        """The index of the step after which it has its final values."""
        return max(self.step.index, self.writes[-1].index if self.writes else 0) if self.step else -1


@dataclasses.dataclass(frozen=True, eq=False)
class Read:
    """A tensor among the arguments of a step."""

    value: Value
    requires_grad: bool  # False under `no_grad`.


@dataclasses.dataclass(eq=False)
class Step:
    """One call of an operator, or of an `autograd.Function`, which has no `traits`."""

    index: int
    function: Callable[..., Any]
    traits: Traits | None
    is_grad_enabled: bool
    arguments: Any = None  # Positional and by keyword, with a `Read` for each tensor.
    reads: list[Read] = dataclasses.field(default_factory=list)
    results: list[Value | None] = dataclasses.field(default_factory=list)  # `None` for an argument edited in place.
    layout: tuple[torch.Size, tuple[int, ...]] | None = None  # The shape and strides of its first result.
    draws: dict[torch.Generator, Tensor] = dataclasses.field(default_factory=dict)  # The states before it ran.
    autocast: dict[str, torch.dtype] = dataclasses.field(default_factory=dict)  # Operators are recorded after casting.

    @property
    def is_differentiable(self) -> bool:
        return any(read.requires_grad for read in self.reads)

    def run(self, args: Any, kwargs: Any, *, differentiable_twice: bool) -> Any:
        """Make the call again, and leave the generators as they are."""
        if differentiable_twice and self.traits and self.traits.is_fused_attention:
            assert self.layout is not None
            return unfused_attention(self.function, args, kwargs, self.layout[1])
        if self.traits and not self.draws:
            return self.function(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            for generator, state in self.draws.items():
                stack.callback(generator.set_state, generator.get_state())
                generator.set_state(state)
            for device_type, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(device_type, dtype, cache_enabled=False))
            return self.function(*args, **kwargs)


class Program:
    """The steps that compute `target`, from outside tensors and from the values that are `kept` anyway."""

    def __init__(self, target: Value, kept: Container[Value]) -> None:
        self._target = target
        self.inputs: dict[Value, bool] = {}  # Each with whether a gradient reaches it.
        needed: dict[Step, bool] = {}  # Likewise.
        pending = [(step, True) for step in _steps_behind(target, before=math.inf)]
        while pending:
            step, has_gradient = pending.pop()
            if step in needed and needed[step] >= has_gradient:
                continue
            needed[step] = has_gradient
            for read in step.reads:
                value, is_reached = read.value, has_gradient and read.requires_grad
                if value.step is None or (value in kept and value.last_change < step.index):
                    self.inputs[value] = self.inputs.get(value, False) or is_reached
                else:
                    pending += [(earlier, is_reached) for earlier in _steps_behind(value, before=step.index)]
        self._steps = sorted(needed, key=lambda step: step.index)
        self._last_use = {read.value: step for step in self._steps for read in step.reads if read.value is not target}
        self._unread = self._find_unread_products()

    @property
    def only_takes_views(self) -> bool:
        return all(step.traits and step.traits.is_view for step in self._steps)

    def run(self, inputs: Sequence[Tensor], *, differentiable_twice: bool = False) -> Tensor:
        """Return a tensor with the target's graph on these inputs. Its values are not the target's."""
        given, computed = dict(zip(self.inputs, inputs, strict=True)), dict[Value | None, Tensor]()

        def look_up(read: Read) -> Tensor:
            value = read.value
            tensor = given[value] if value in given and value.last_change < step.index else computed[value]
            return tensor.detach() if tensor.requires_grad and not read.requires_grad else tensor

        with without_autocast():
            for step in self._steps:
                with torch.set_grad_enabled(step.is_grad_enabled), self._skipping(step):
                    args, kwargs = map_leaves(Read, look_up, step.arguments)
                    results = tensors_in(step.run(args, kwargs, differentiable_twice=differentiable_twice))
                if step.layout and results[0].shape != step.layout[0]:
                    raise RuntimeError(
                        f"{step.function} gave the shape {tuple(step.layout[0])} in a recomputed forward, and now "
                        f"{tuple(results[0].shape)}. Leave the module that calls it out of `recompute`."
                    )
                computed.update(zip(step.results, results, strict=False))
                for read in step.reads:
                    if self._last_use.get(read.value) is step:
                        computed.pop(read.value, None)
        return computed[self._target]

    def _find_unread_products(self) -> set[Step]:
        """Return the products whose results no derivative depends on, such as that of a block's last layer."""
        unread, depended_on = set(), set[int]()  # The second has the `id` of each memory's list of writes.
        for step in reversed(self._steps):
            touched = [*filter(None, step.results), *(read.value for read in step.reads if step in read.value.writes)]
            is_unread = not any(id(value.writes) in depended_on for value in touched)
            if is_unread and step.function in _PRODUCTS:
                unread.add(step)
            passes_on = is_unread and (step.function in _SUMS or bool(step.traits and step.traits.is_view))
            is_scaling = is_unread and _scales_its_first_argument(step)
            if not passes_on:
                depended_on.update(id(read.value.writes) for read in step.reads[is_scaling:])
        return unread

    def _skipping(self, step: Step) -> contextlib.AbstractContextManager[Any]:
        return _Skipping(step) if step in self._unread else contextlib.nullcontext()


def _scales_its_first_argument(step: Step) -> bool:
    """Whether a step multiplies a tensor by something that needs no gradient. `torch.div(1, x)` does not."""
    args, _ = step.arguments
    return step.function in _SCALINGS and isinstance(args[0], Read) and not any(r.requires_grad for r in step.reads[1:])


def _steps_behind(value: Value, before: float) -> Iterator[Step]:
    """Yield the step that made a value, and those that have edited it since."""
    assert value.step is not None
    yield value.step
    yield from (write for write in value.writes if value.step.index < write.index < before)


class _Skipping(TorchDispatchMode):
    """Has a step's operator return zeros. Autograd sits above the mode, and makes the usual node."""

    def __init__(self, step: Step) -> None:
        super().__init__()
        self._step = step

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is not self._step.function or self._step.layout is None:
            return operator(*args, **(kwargs or {}))
        return args[1].new_empty_strided(*self._step.layout).zero_()
