"""Stages 2 and 3: each bucket is reduced as soon as backward has filled it, so whole gradients never pile up.

Before each reduction the ranks exchange which buckets they want reduced, and all reduce the union. A rank that has
finished goes on answering until all have. So ranks may reach different parameters, in any order, and a parameter may
receive its gradient several times, as it does under reentrant checkpointing.

A backward that repeats an earlier one makes that one's reductions instead, with no exchange. Each rank sends what it
has. The closing exchange then says which parameters any rank has reached, and which buckets are still to be reduced.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from gan_zero import torch_private
from gan_zero.comm.group import Group
from gan_zero.comm.repeated import RUNNING, Reductions
from gan_zero.zero.gradients.all_reduce import Pieces
from gan_zero.zero.gradients.bare_backward import Backward, hook_gradients
from gan_zero.zero.gradients.reduce_scatter import ShardedGradients
from gan_zero.zero.gradients.storage import Parts, is_consumed, pending_storage
from gan_zero.zero.layout import Bucket, Slot, mask_of
from gan_zero.zero.settings import Settings

_WHAT = "reducing gradients in backward"
# A message begins with two flags. One is `RUNNING`. The other says that the trace foresaw other reductions than needed.
_MISPREDICTED, _FLAGS = 2, 2


class OverlappedGradients(ShardedGradients):
    """Reduce-scatters each bucket during backward."""

    _reduces_in_backward = True

    def __init__(
        self,
        slots: Sequence[Slot],
        whole_buckets: list[Bucket],
        group: Group,
        device: torch.device,
        buckets: list[Bucket],
        settings: Settings,
    ) -> None:
        super().__init__(slots, whole_buckets, group, device, buckets, settings)
        self._places = {slot.bit: (slot, index) for index, bucket in enumerate(buckets) for slot in bucket.slots}
        self._backward: Backward | None = None  # The one that is being reduced.
        self._unreduced = 0  # The mask of the gradients that have arrived, and have not been sent.
        self._awaited: dict[int, int] = {}  # By a bucket's index: the mask of the gradients that it still lacks.
        self._sent: set[int] = set()  # The buckets that this backward has filled.
        self._refilled: set[int] = set()  # Those that any backward has filled more than once.
        # A bucket that filled last in an earlier backward is not reduced as soon as it fills. It waits for the message
        # that closes the backward, which would come right after its own anyway.
        self._last_buckets: set[int] = set()
        self._latest: int | None = None
        self._reductions = Reductions(group, self._replay)
        # After reductions that followed the trace: the mask of the gradients that this rank has contributed, and the
        # sums that it received for parameters without a gradient here. Those count only if another rank contributed.
        self._contributed = 0
        self._provisional_sums: dict[Slot, Parts] = {}
        self._was_mispredicted = False
        self._accumulators: dict[Slot, Any] = {}
        self._hooks = dict(zip(self._sharded, hook_gradients(self._sharded, self.arrive), strict=True))

    def unhook(self) -> None:
        super().unhook()
        for hook in self._hooks.values():
            hook.remove()

    def drop_accumulators(self) -> None:
        self._accumulators.clear()

    def _run(self, run: Callable[[], None], backward: Backward) -> None:
        self._keep_hooks_last()
        self._backward, self._unreduced, self._awaited, self._sent = backward, 0, {}, set()
        if backward.is_bare:
            self._unreduced = backward.reached & mask_of(s for s in self._sharded if self._local(s) is not None)
        self._contributed, self._was_mispredicted = 0, False
        try:
            super()._run(run, backward)
            if self._latest is not None:
                self._last_buckets = self._last_buckets - self._sent | {self._latest}
                self._latest = None
            running = True
            while running:
                left = (index for index, bucket in enumerate(self._buckets) if bucket.mask & self._unreduced)
                running = self._negotiate(sum(1 << index for index in left), running=False)
        finally:
            self._backward = None
            self._provisional_sums.clear()
        self._finish(0)

    def _keep_hooks_last(self) -> None:
        """Move our hooks behind any that the user has added since, which must see the gradient before it leaves."""
        for slot, hook in self._hooks.items():
            if next(reversed(torch_private.accumulation_hooks(slot.param))) > hook.id:
                hook.remove()
                [self._hooks[slot]] = hook_gradients([slot], self.arrive)

    def _average_after_backward(self, backward: Backward) -> None:
        if self._whole_buckets:
            super()._average_after_backward(backward)

    def arrive(self, bit: int) -> None:
        """Note that autograd has filled a parameter's gradient, and reduce its bucket if that is now complete."""
        slot, index = self._places[bit]
        if self._backward is None or is_consumed(slot.param.grad):
            return
        self._unreduced |= bit
        self.stream.note_writer()
        if index not in self._awaited:
            if index in self._sent:
                self._refilled.add(index)
            self._awaited[index] = mask_of(s for s in self._buckets[index].slots if self._is_expected(s, index))
        self._awaited[index] &= ~bit
        if not self._awaited[index]:
            del self._awaited[index]
            self._sent.add(index)
            self._latest = index
            if index not in self._last_buckets:
                with self.stream.entered(wait=False):
                    self._negotiate(1 << index, running=True)

    def _is_expected(self, slot: Slot, index: int) -> bool:
        """Return whether the running backward may yet give this parameter a gradient."""
        if not slot.param.requires_grad or is_consumed(slot.param.grad):
            return False
        if index in self._refilled:  # It is filled by nested backwards, which can't be asked ahead.
            return True
        if slot not in self._accumulators:
            with torch_private.without_subclasses():
                self._accumulators[slot] = get_gradient_edge(slot.param).node
        return torch_private.will_engine_execute_node(self._accumulators[slot])

    def _negotiate(self, buckets: int, *, running: bool) -> bool:
        """Reduce the buckets that any rank asks for. Returns whether any rank's backward may still be running."""
        backward = self._backward
        assert backward is not None
        if backward.is_lone:
            return False
        count, width = len(self._buckets), len(self._slots)
        # From the lowest bit: the flags, a bit for each bucket that this rank wants reduced, a bit for each gradient
        # that it has yet to send, and a bit for each that it has contributed to a traced reduction.
        message = (buckets | self._unreduced << count | self._contributed << (count + width)) << _FLAGS
        message |= running * RUNNING | self._was_mispredicted * _MISPREDICTED
        agree = functools.partial(self._agree, backward, _WHAT, message, in_pass=True)
        with self._reductions.negotiating(_WHAT, message, agree) as (union, is_agreed):
            chosen, mask = self._read(union)
            if is_agreed:
                self._accept_provisional_sums(union >> (_FLAGS + count + width))
            for bucket in chosen:
                parts = self._parts_in(bucket, mask) if is_agreed else self._destinations_when_traced(bucket, mask)
                self._reduce(bucket, parts, backward.scale)
                self._unreduced &= ~(bucket.mask & mask)
        if not is_agreed:
            self._was_mispredicted |= chosen != self._chosen(buckets) or any(b.mask & self._unreduced for b in chosen)
        if not union & RUNNING and not backward.is_lone:
            self._reductions.end_backward(was_mispredicted=bool(union & _MISPREDICTED))
        return bool(union & RUNNING)

    def _chosen(self, buckets: int) -> list[Bucket]:
        return [self._buckets[index] for index in reversed(range(buckets.bit_length())) if buckets >> index & 1]

    def _read(self, union: int) -> tuple[list[Bucket], int]:
        """Return the buckets that a message asks for, and the mask of the gradients in them."""
        count = len(self._buckets)
        return self._chosen((union >> _FLAGS) % (1 << count)), union >> (_FLAGS + count)

    def _destinations_when_traced(self, bucket: Bucket, mask: int) -> dict[Slot, Parts]:
        """Return where the sums go, for a reduction that follows the trace and that this rank may have nothing for."""
        parts = {}
        for slot in (slot for slot in bucket.slots if slot.bit & mask):
            if slot.bit & self._unreduced:
                parts[slot] = self._parts(slot)
                self._contributed |= slot.bit
            elif self._local(slot) is None and pending_storage(slot):
                parts[slot] = self._parts(slot)  # It has a gradient either way, so it needs no second sum.
            else:
                parts[slot] = self._provisional_sums.setdefault(slot, Parts())
        return parts

    def _accept_provisional_sums(self, contributed: int) -> None:
        """Turn provisional sums into gradients, for the parameters in this mask, to which some rank contributed."""
        if accepted := [slot for slot in self._provisional_sums if slot.bit & contributed]:
            self._finish(0)
            self.wait_for_copies()
        for slot in accepted:
            parts, found = self._parts(slot), self._provisional_sums.pop(slot)
            parts.replicas_differ |= found.replicas_differ
            self._share(parts)
            if found.reduced is not None:
                parts.reduced = found.reduced if parts.reduced is None else parts.reduced.add_(found.reduced)
        self._contributed = 0

    def _collect(self, slots: Sequence[Slot], what: str, agree: Callable[[int], int | None]) -> Pieces | None:
        if self._backward is not None:  # A hook reads gradients during backward.
            self._accept_provisional_sums(self.group.agree(what, self._contributed))
        return super()._collect(slots, what, agree)

    def _replay(self, union: int) -> None:
        """Send zeros to reductions that the other ranks have started."""
        for bucket in self._read(union)[0]:
            self._reduce(bucket, {})
        self._finish(0)

    def _finish(self, left_in_flight: int) -> None:
        with self._reductions.waiting(_WHAT):
            super()._finish(left_in_flight)
