"""Stage 1: backward runs untouched, and a step reduces each of its player's buckets onto the ranks that own them."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gan_zero import torch_private
from gan_zero.comm import collectives
from gan_zero.comm.group import Group
from gan_zero.zero.gradients.all_reduce import Gradients, Pieces, require_dense, unscale
from gan_zero.zero.gradients.bare_backward import BareBackwards, has_users_hook
from gan_zero.zero.gradients.placeholders import Consumed, Parts, Pending, Placeholder
from gan_zero.zero.layout import HALF, Bucket, Slot, mask_of

_BUCKETS_IN_FLIGHT = 2


class ShardedGradients(Gradients):
    """A real tensor in `p.grad` is this rank's contribution to the mean, whoever put it there."""

    def __init__(
        self,
        slots: Sequence[Slot],
        whole_buckets: list[Bucket],
        group: Group,
        device: torch.device,
        buckets: list[Bucket],
        host: bool,
    ) -> None:
        super().__init__(slots, whole_buckets, group, device)
        self._buckets = buckets
        self._sharded = [slot for bucket in buckets for slot in bucket.slots]
        self._home = torch.device("cpu") if host else device
        self._in_flight: collections.deque[Callable[[], None]] = collections.deque()
        self._norms: dict[tuple[Slot, float], Tensor] = {}

    def collect(self, slots: Sequence[Slot], what: str) -> Pieces:
        self._norms.clear()
        gradients = self._fresh(slots, what)
        present = mask_of(slot for slot, gradient in gradients.items() if gradient is not None)
        unreduced = mask_of(slot for slot in slots if self._local(slot) is not None)
        apart = mask_of(slot for slot in slots if type(g := slot.param.grad) is Pending and g.parts.replicas_differ)
        width = len(self._slots)
        union = self.group.agree(what, present | unreduced << width | (unreduced | apart) << 2 * width)
        del gradients  # So that each bucket's local gradients are freed as it leaves.
        for bucket in self._buckets:
            if bucket.mask & union >> width:
                self._reduce(bucket, self._parts_in(bucket, union >> width))
        self._finish(0)
        if self.group.replicas.size > 1:
            self._average_replicas(union >> 2 * width)
        return {slot: self._piece(slot) for slot in slots if slot.bit & union}

    def _combine(self, values: Tensor, operation: Any) -> Tensor:
        """Over all ranks: each node might add in another order, and the replicas must get the same bits."""
        if operation is collectives.SUM and self.group.replicas.rank:
            values = torch.zeros_like(values)
        return collectives.all_reduce(self.group, values.to(self.device), operation)

    def set_to_zero(self, slot: Slot) -> None:
        if slot.sliced:
            slot.param.grad = Pending.of(slot, self, None)
        else:
            super().set_to_zero(slot)

    # What placeholders ask for.

    def make_whole(self, slot: Slot) -> Tensor:
        """Collective: put the true gradient in `p.grad`, where it then counts as a contribution that all ranks make."""
        BareBackwards.refuse_reading(slot)
        pieces = self.collect(self._pending_beside(slot), f"reading the gradient of {slot.name}")
        piece = pieces[slot] if slot.size else torch.empty(0, device=self.device)
        assert piece is not None
        with torch.inference_mode(False):
            whole = collectives.gather_uneven(
                self.group.shards, piece.to(slot.param.dtype), slot.start, slot.shape, self.device
            )
        slot.param.grad = whole
        return whole

    def norm_of(self, slot: Slot, order: float) -> Tensor:
        """Collective. Callers go through a player's parameters one by one, so the first call answers for all."""
        BareBackwards.refuse_reading(slot)
        if (slot, order) not in self._norms:
            pieces = self.collect(self._pending_beside(slot), f"taking the norm of the gradient of {slot.name}")
            norms = self.clipper(pieces).each_norm(order)
            self._norms = {(other, order): norm for other, norm in zip(pieces, norms.unbind(), strict=True)}
        return self._norms[slot, order].to(slot.param.dtype, copy=True)

    def forget_norms(self) -> None:
        self._norms.clear()

    def _pending_beside(self, slot: Slot) -> list[Slot]:
        return [other for other in self._sharded if other.player == slot.player and type(other.param.grad) is Pending]

    # Backward.

    def _run(self, run: Callable[[], None], scale: float) -> None:
        self._norms.clear()
        run()

    def backward(self, run: Callable[[], None], scale: float = 1.0, *, settle: bool = True) -> None:
        # Such a hook must find what it does under DDP: the mean so far, plus this rank's new gradient.
        for slot in self._sharded:
            if type(gradient := slot.param.grad) is Pending and slot.param.requires_grad and has_users_hook(slot):
                slot.param.grad = gradient.values_or_raise()
        super().backward(run, scale, settle=settle)

    def _locals(self) -> list[Tensor]:
        found = (self._local(slot) for slot in self._slots if slot.param.requires_grad)
        return [gradient.detach() for gradient in found if gradient is not None]

    def _settle(self) -> None:
        """Hide the local gradients, which would pass for the true ones, and agree on who has one."""
        whole = (slot for bucket in self._whole_buckets for slot in bucket.slots)
        reached = mask_of(slot for slot in self._sharded if self._local(slot) is not None)
        reached |= mask_of(slot for slot in whole if self._is_unaveraged(slot))
        reached = self.group.agree("ending a backward", reached)
        for slot in self._sharded:
            if slot.bit & reached:
                self._parts(slot)
        self._all_reduce(reached)

    def _local(self, slot: Slot) -> Tensor | None:
        gradient = slot.param.grad
        if type(gradient) is Pending:
            if gradient.slot() is slot and gradient.parts.whole is None:
                return gradient.parts.local
            gradient = slot.param.grad = gradient.values_or_raise()  # The user assigned it.
        return None if isinstance(gradient, Placeholder) else gradient

    def _parts(self, slot: Slot) -> Parts:
        gradient = slot.param.grad
        if type(gradient) is not Pending:
            local = None if gradient is None or type(gradient) is Consumed else gradient.detach()
            gradient = slot.param.grad = Pending.of(slot, self, local)
        return gradient.parts

    def _piece(self, slot: Slot) -> Tensor | None:
        parts = self._parts(slot)
        if parts.reduced is None and slot.master is not None:
            parts.reduced = torch.zeros_like(slot.master)
        return parts.reduced

    # Reduction.

    def _parts_in(self, bucket: Bucket, mask: int) -> dict[Slot, Parts]:
        return {slot: self._parts(slot) for slot in bucket.slots if slot.bit & mask}

    def _reduce(self, bucket: Bucket, parts: dict[Slot, Parts], scale: float = 1.0) -> None:
        """Begin to move these local gradients into their owners' reduced ones."""
        self._finish(_BUCKETS_IN_FLIGHT - 1)
        gradients: list[Tensor | None] = []
        for slot in bucket.slots:
            gradients.append(local := parts[slot].local if slot in parts else None)
            if local is not None:
                require_dense(slot, local)
                parts[slot].local = None
        shards = self.group.shards
        world_size, dtype = shards.size, bucket.slots[0].param.dtype
        with torch.no_grad():
            rows = _pack(bucket, gradients, world_size, self.device)
            wait = collectives.start_reduce_scatter(shards, rows, torch.float32 if dtype in HALF else dtype)
        self.observer.sample()  # The bucket is packed, and its gradients are still alive.

        @torch.no_grad()
        def finish() -> None:
            row = wait().div_(world_size)
            if scale != 1:
                unscale([row], scale)
            row = row.to(self._home)
            for slot, part in parts.items():
                part.replicas_differ = self.group.replicas.size > 1
                if slot.size:
                    piece = row[slot.row_offset : slot.row_offset + slot.size]
                    part.reduced = piece if part.reduced is None else part.reduced.add_(piece)

        self._in_flight.append(finish)

    @torch.no_grad()
    def _average_replicas(self, mask: int) -> None:
        """The only traffic between replicas, put off until the gradients are needed."""
        replicas = self.group.replicas
        for bucket in self._buckets:
            parts = self._parts_in(bucket, mask)
            if owned := [slot for slot in parts if slot.size]:
                flat = torch.cat([self._piece(slot) for slot in owned]).to(self.device)
                flat = collectives.all_reduce(replicas, flat).div_(replicas.size).to(self._home)
                for slot, piece in zip(owned, flat.split([slot.size for slot in owned]), strict=True):
                    parts[slot].reduced = piece
            for part in parts.values():
                part.replicas_differ = False

    def _finish(self, left_in_flight: int) -> None:
        while len(self._in_flight) > left_in_flight:
            self._in_flight.popleft()()


def _pack(bucket: Bucket, gradients: list[Tensor | None], world_size: int, device: torch.device) -> Tensor:
    """One row for each rank, laid out like its partition of the bucket. Missing gradients count as zeros."""
    zero = torch.zeros((), dtype=bucket.slots[0].param.dtype, device=device)
    pairs = zip(bucket.slots, gradients, strict=True)
    flat = [zero.new_zeros(slot.shape.numel()) if g is None else g.reshape(-1) for slot, g in pairs]
    if bucket.flat is None:
        return torch_private.chunk_cat(flat, 0, world_size)
    spans = []
    for gradient, offset, end in zip(flat, bucket.offsets, [*bucket.offsets[1:], len(bucket.flat)], strict=True):
        spans.append(gradient)
        if padding := end - offset - len(gradient):
            spans.append(zero.new_zeros(padding))
    return torch.cat(spans).view(world_size, -1)
