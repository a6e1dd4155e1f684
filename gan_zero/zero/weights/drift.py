"""Noticing that the ranks' weights, or their optimizers' options, differ.

Under DDP such ranks drift apart. Sharding would silently stitch their values together, each element from its owner.
"""

import collections
import functools
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gan_zero.comm.group import Group
from gan_zero.comm.subgroups import Ranks
from gan_zero.torch_private import tree_leaves
from gan_zero.zero.deferred import DeferredRead
from gan_zero.zero.layout import Slot
from gan_zero.zero.weights.replicated import Weights

SAME_OPTIONS = (
    "Each rank updates its own part of one model, so all need the same learning rate and other options. If a "
    "scheduler such as `ReduceLROnPlateau` reads a loss, give it the mean over the ranks."
)
# Small enough that products fit in int64, and sums over the ranks in float64. It is far from any power of two.
_PRIME = 2_038_074_743
_Errors = list[tuple[Callable[[str], Exception], str]]  # For each term: what makes its error, and from which name.
_SAME_SEED = "Give any optimizer that draws random numbers the same seed on every rank."


class DriftCheck:
    """Compares a player's weights between the ranks at each step, and never waits for the device.

    Each rank multiplies the checksum of each weight by a factor of its own, and the factors add up to zero. So the sum
    over the ranks is zero if all hold the same values, and it fits into the all-reduce of the gradients' norms.
    """

    def __init__(self) -> None:
        self._errors: _Errors = []  # For the latest terms.
        self._unread: collections.deque[tuple[DeferredRead, _Errors]] = collections.deque()

    def terms(
        self, slots: Sequence[Slot], weights: Weights, optimizer: Optimizer, group: Group, device: torch.device
    ) -> Tensor:
        """Return this rank's terms: one for each weight that the ranks hold copies of, and each option on the GPU."""
        zero = torch.zeros((), dtype=torch.int64, device=device)
        edited = functools.partial(drifted, has_replicas=group.replicas.size > 1)
        of_all, of_replicas = [], []
        self._errors = [(edited, slot.name) for slot in slots]
        for slot in slots:
            copy = weights.copy_on_rank(slot)
            of_all.append(zero if copy is None else checksum(copy))
            if group.replicas.size > 1:
                of_replicas.append(None if copy is not None or slot.master is None else checksum(slot.master))
        for name, value in _options(optimizer):
            if type(value) is Tensor and not value.is_cpu:
                of_all.append(checksum(value))
                self._errors.append((_option_differs, name))
        terms = _weighted(torch.stack(of_all), group)
        if of_replicas:
            self._errors += [(_replicas_differ, slot.name) for slot in slots]
            terms = torch.cat([terms, _weighted(_stacked(of_replicas, zero), group.replicas)])
        return terms

    def submit(self, sums: Tensor) -> None:
        """Take the sums of the terms, and raise if any that have reached the host show a difference.

        On the CPU that includes these. From a GPU they normally arrive by the next step.
        """
        self._unread.append((DeferredRead(sums), self._errors))
        while self._unread and self._unread[0][0].is_ready:
            self._read_oldest()

    def finish(self) -> None:
        """Wait for all the sums, and raise if any show a difference. Every rank has the same, so nothing is sent."""
        while self._unread:
            self._read_oldest()

    def _read_oldest(self) -> None:
        sums, errors = self._unread.popleft()
        for total, (error, name) in zip(sums.tolist(), errors, strict=True):
            if total % _PRIME:
                raise error(name)


def describe_options(optimizer: Optimizer) -> list[str]:
    """Return a line for each option that the host can read without waiting. Floats are rounded to nine digits."""
    lines = []
    for name, value in _options(optimizer):
        if type(value) is Tensor and value.is_cpu:
            value = value.item()
        if isinstance(value, numbers.Real):
            lines.append(f"{name} = {float(value):.9g}")
    return lines


def differing(group: Group, tensors: Sequence[Tensor], what: str) -> list[bool]:
    """Return, for each tensor, whether its bits differ between the ranks. Collective; it reads the device once."""
    if group.size == 1 or not tensors:
        return [False] * len(tensors)
    sums = [checksum(tensor) for tensor in tensors]
    found = group.collect(what, torch.stack([each.to(sums[0].device) for each in sums]).tolist())
    return [len(set(column)) > 1 for column in zip(*found, strict=True)]


def drifted(name: str, *, has_replicas: bool = False) -> RuntimeError:
    """Make the error for a weight that differs between the ranks."""
    return RuntimeError(
        f"The ranks have edited {name} differently, and a sharded optimizer can train only one version of it. Make the "
        "same edit on every rank; or make it inside `with gan_zero.gathered(module):`, which keeps rank 0's; or use "
        "stage 0, where ranks may drift apart as under DDP."
        + (f" If you made no edit, replicas have updated it differently. {_SAME_SEED}" if has_replicas else "")
    )


def checksums_in(tree: Any) -> list[int]:
    """Return the checksum of each plain, dense tensor in nested containers."""
    tensors = (leaf for leaf in tree_leaves(tree) if type(leaf) is Tensor and leaf.layout == torch.strided)
    return [int(checksum(tensor)) for tensor in tensors if not (tensor.is_meta or tensor.is_quantized)]


def checksum(tensor: Tensor) -> Tensor:
    """Return the sum of a tensor's bits, read as 64-bit integers, on its device. The sum wraps around."""
    if not tensor.numel():
        return tensor.new_zeros((), dtype=torch.int64)
    flat = tensor.detach().contiguous().view(-1)
    if flat.stride(0) != 1 or flat.storage_offset() * flat.itemsize % 8:
        flat = flat.clone(memory_format=torch.contiguous_format)
    if not flat.nbytes % 8:
        return flat.view(torch.int64).sum()
    words, rest = flat.view(torch.uint8).split([flat.nbytes // 8 * 8, flat.nbytes % 8])
    return words.view(torch.int64).sum() + torch.cat([rest, rest.new_zeros(8 - len(rest))]).view(torch.int64)[0]


def _stacked(sums: list[Tensor | None], zero: Tensor) -> Tensor:
    """Return checksums as one vector on the device of `zero`. Those of offloaded masters come from the host."""
    if all(each is None or each.device == zero.device for each in sums):
        return torch.stack([zero if each is None else each for each in sums])
    on_host = torch.tensor([0 if each is None else int(each) for each in sums], device="cpu")
    return on_host.pin_memory().to(zero.device, non_blocking=True)


def _weighted(sums: Tensor, ranks: Ranks) -> Tensor:
    """Multiply by this rank's factor. Rank 0's is minus the sum of the others'."""
    factor = ranks.rank or -ranks.size * (ranks.size - 1) // 2
    return (sums % _PRIME * (factor % _PRIME) % _PRIME).double()


def _options(optimizer: Optimizer) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each option of each group that is one number, or might be."""
    for number, group in enumerate(optimizer.param_groups):
        for key, option in group.items():
            is_several = isinstance(option, Sequence) and not isinstance(option, str)  # As `betas` is.
            for value in () if key in ("params", "param_names") else option if is_several else [option]:
                if not isinstance(value, Tensor) or value.numel() == 1:
                    yield f"`{key}` of group {number}", value


def _option_differs(name: str) -> RuntimeError:
    return RuntimeError(f"The ranks' optimizers differ in {name}. {SAME_OPTIONS}")


def _replicas_differ(name: str) -> RuntimeError:
    return RuntimeError(f"Ranks that are replicas of one shard have updated {name} differently. {_SAME_SEED}")
