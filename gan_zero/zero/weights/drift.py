"""Noticing that the ranks' weights, or their optimizers' options, differ.

Under DDP such ranks drift apart. Sharding would silently stitch their values together, each element from its owner.
"""

import collections
import dataclasses
import functools
import multiprocessing.util
import numbers
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gan_zero.checkpoint.background import BackgroundSave
from gan_zero.comm.group import Group
from gan_zero.comm.subgroups import Ranks
from gan_zero.torch_private import tree_leaves
from gan_zero.zero.deferred import DeferredRead
from gan_zero.zero.layout import Slot
from gan_zero.zero.weights.checksum import PRIME, checksums, host_checksum
from gan_zero.zero.weights.replicated import Weights

SAME_OPTIONS = (
    "Each rank updates its own part of one model, so all need the same learning rate and other options, and the same "
    "edits of the optimizer's state and of `p.grad`. If a scheduler such as `ReduceLROnPlateau` reads a loss, give it "
    "the mean over the ranks."
)
_Errors = list[tuple[Callable[[str], Exception], str]]  # For each term: what makes its error, and from which name.
_SAME_SEED = "Give any optimizer that draws random numbers the same seed on every rank."
_EXIT_SECONDS = 30  # How long the end of the process waits for a GPU, which a lost rank may have stalled.


@dataclasses.dataclass(frozen=True)
class Terms:
    """This rank's terms of sums over the ranks, which are zero if all ranks hold the same values.

    Each rank multiplies each checksum by a factor of its own, and the factors add up to zero. So the comparison fits
    into the all-reduce of the gradients' norms.
    """

    values: Tensor
    errors: _Errors

    @classmethod
    def of(
        cls, slots: Sequence[Slot], weights: Weights, optimizer: Optimizer, group: Group, device: torch.device
    ) -> "Terms":
        """Make a term for each weight that an update of `slots` overwrites, and for each option on the GPU."""
        slots = weights.overwritten_with(slots)
        edited = functools.partial(drifted, has_replicas=group.replicas.size > 1)
        copies = [weights.copy_on_rank(slot) for slot in slots]
        options = [(name, value) for name, value in _options(optimizer) if type(value) is Tensor and not value.is_cpu]
        errors: _Errors = [(edited, slot.name) for slot in slots]
        errors += [(_option_differs, name) for name, _ in options]
        values = _weighted(checksums([*copies, *(value for _, value in options)], device), group)
        if group.replicas.size > 1:
            masters = [slot.master if copy is None else None for slot, copy in zip(slots, copies, strict=True)]
            errors += [(_replicas_differ, slot.name) for slot in slots]
            values = torch.cat([values, _weighted(checksums(masters, device), group.replicas)])
        return cls(values, errors)


class DriftCheck:
    """Reads the sums of a player's `Terms` without waiting for the device, and any that are left at the exit."""

    def __init__(self) -> None:
        self._unread: collections.deque[tuple[DeferredRead, _Errors]] = collections.deque()
        self._at_exit: multiprocessing.util.Finalize | None = None

    def submit(self, terms: Terms, sums: Tensor) -> None:
        """Take the sums of the terms, and raise if any that have reached the host show a difference.

        On the CPU that includes these. From a GPU they normally arrive by the next step.
        """
        self._unread.append((DeferredRead(sums), terms.errors))
        self._read_arrived()
        if self._unread and self._at_exit is None:
            # Unlike `atexit`, this also runs in a rank that `multiprocessing` has forked.
            self._at_exit = multiprocessing.util.Finalize(None, self._exit_if_different, exitpriority=-1)

    def finish(self) -> None:
        """Wait for all the sums, and raise if any show a difference. Every rank has the same, so nothing is sent."""
        while self._unread:
            self._read_oldest()

    def _read_arrived(self) -> None:
        while self._unread and self._unread[0][0].is_ready:
            self._read_oldest()

    def _read_oldest(self) -> None:
        sums, errors = self._unread.popleft()
        if not self._unread and self._at_exit is not None:
            self._at_exit.cancel()
            self._at_exit = None
        for total, (error, name) in zip(sums.tolist(), errors, strict=True):
            if total % PRIME:
                raise error(name)

    def _exit_if_different(self) -> None:
        """End the process with status 1, if its last steps have found a difference that nothing has raised."""
        deadline = time.monotonic() + _EXIT_SECONDS
        try:
            while self._unread and time.monotonic() < deadline:
                time.sleep(0.01)
                self._read_arrived()
        except RuntimeError as error:
            try:
                print(f"gan_zero: don't use the weights of the last steps. {error}", file=sys.stderr, flush=True)
                BackgroundSave.join_all()
                sys.stdout.flush()
            finally:
                os._exit(1)  # An exit handler has no other way to change the exit status.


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
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), tensors[0].device)
    found = group.collect(what, checksums(tensors, device).tolist())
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
    return [host_checksum(tensor) for tensor in tensors if not (tensor.is_meta or tensor.is_quantized)]


def _weighted(sums: Tensor, ranks: Ranks) -> Tensor:
    """Multiply by this rank's factor. Rank 0's is minus the sum of the others'."""
    factor = ranks.rank or -ranks.size * (ranks.size - 1) // 2
    return (sums * (factor % PRIME) % PRIME).double()


def _options(optimizer: Optimizer) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each option of each group that is one number, or might be."""
    for number, group in enumerate(optimizer.param_groups):
        for key, option in group.items():
            if option is None or key in ("params", "param_names"):
                continue
            is_several = isinstance(option, Sequence) and not isinstance(option, str)  # As `betas` is.
            for value in option if is_several else [option]:
                if not isinstance(value, Tensor) or value.numel() == 1:
                    yield f"`{key}` of group {number}", value


def _option_differs(name: str) -> RuntimeError:
    return RuntimeError(f"The ranks' optimizers differ in {name}. {SAME_OPTIONS}")


def _replicas_differ(name: str) -> RuntimeError:
    return RuntimeError(f"Ranks that are replicas of one shard have updated {name} differently. {_SAME_SEED}")
