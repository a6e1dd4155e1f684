"""Stages 1 to 3: each bucket is reduced onto the ranks that own it, in backward or when its gradients are needed."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gan_zero import torch_private
from gan_zero.comm import collectives
from gan_zero.comm.errors import CollectiveError
from gan_zero.comm.group import Group
from gan_zero.zero.gradients import fp32_sums
from gan_zero.zero.gradients.all_reduce import Gradients, Pieces, require_dense
from gan_zero.zero.gradients.bare_backward import Backward, has_users_hook
from gan_zero.zero.gradients.clipping import Clipper
from gan_zero.zero.gradients.overlapped import Overlap
from gan_zero.zero.gradients.packing import pack_rows
from gan_zero.zero.gradients.prediction import DueGradients
from gan_zero.zero.gradients.reading import ReadableGradients
from gan_zero.zero.gradients.scaling import unscale
from gan_zero.zero.gradients.storage import Parts, PendingGradient, is_consumed, pending_storage
from gan_zero.zero.layout import HALF, Bucket, Slot, mask_of, widened
from gan_zero.zero.offload import copy_stream, spans_of
from gan_zero.zero.pinned import HostRows, aligned
from gan_zero.zero.settings import Settings
from gan_zero.zero.streams import record_use
from gan_zero.zero.tensor import ShardedTensor
from gan_zero.zero.weights.drift import SAME_OPTIONS

BUCKETS_IN_FLIGHT = 2
# The message of `collect` begins with two flags: an uncleared lone gradient, and a lone backward since the last one.
_UNCLEARED, _AFTER_LONE, _FLAGS = 1, 2, 2


class ShardedGradients(ReadableGradients):
    """Reduce-scatters gradients. A plain tensor in `p.grad` is this rank's share of the mean, whoever put it there."""

    def __init__(
        self,
        slots: Sequence[Slot],
        whole_buckets: list[Bucket],
        group: Group,
        device: torch.device,
        buckets: list[Bucket],
        settings: Settings,
    ) -> None:
        super().__init__(slots, whole_buckets, group, device, buckets)
        self._halves = [slot for slot in self._sharded if slot.param.dtype in HALF]
        self._copies = copy_stream(device) if settings.offload_optimizer and device.type == "cuda" else None
        self._pins = settings.pin_memory
        # A loop may start with its players frozen, and a phase freezes all but one. So look at both moments.
        at_start = _largest_player_bytes(buckets)
        self.host_rows = HostRows(lambda: max(at_start, _largest_player_bytes(buckets)), device, pinned=self._pins)
        self._in_flight: collections.deque[Callable[[], None]] = collections.deque()
        self._shared_backwards = 0  # How many have ended with an agreement of all ranks.
        self._after_lone = 0  # The mask of the gradients that have not been collected since a lone backward.
        self._provisional_sums: dict[Slot, Parts] = {}  # See `Gradients.send`.
        self._overlap = Overlap(self, slots, buckets, always=settings.stage > 1)
        self._has_replicas = group.replicas.size > 1
        has_late_traffic = self._has_replicas or (settings.stage == 1 and group.size > 1)
        self._due = DueGradients(buckets if has_late_traffic and settings.overlap_comm is not False else [])

    def collect(self, slots: Sequence[Slot], what: str, options: Sequence[str] = ()) -> Pieces:
        def agree(message: int) -> int:
            return self.group.agree_and_compare(what, message, f"options while {what}", options, SAME_OPTIONS)

        with self.stream.entered():
            pieces = self._collect(slots, what, agree)
        assert pieces is not None
        return pieces

    def _collect(self, slots: Sequence[Slot], what: str, agree: Callable[[int], int | None]) -> Pieces | None:
        if self._overlap.backward is not None:  # A hook reads gradients during backward.
            self.accept_provisional_sums(self.group.agree(what, self._overlap.contributed))
            self._finish(0)
        gradients = self._fresh(slots, what)
        present = mask_of(slot for slot, gradient in gradients.items() if gradient is not None)
        unreduced = mask_of(slot for slot in slots if self._local(slot) is not None)
        apart = 0  # The mask of those that have yet to be averaged over the replicas.
        if self._has_replicas:
            pending = ((slot, pending_storage(slot)) for slot in slots)
            apart = unreduced | mask_of(slot for slot, each in pending if each and each.parts.replicas_differ)
        width = len(self._slots)
        # Three masks, each with a bit for every slot. From the lowest: this rank has the gradient, it has a part that
        # is not yet reduced, and the replicas have yet to average it.
        message = present | unreduced << width | apart << 2 * width
        self.lone.forget_cleared()
        flags = self.lone.note_use() * _UNCLEARED | any(slot.bit & self._after_lone for slot in slots) * _AFTER_LONE
        if (union := agree(message << _FLAGS | flags)) is None:
            return None
        self._norms.clear()
        if union & _UNCLEARED:
            self.lone.raise_on_all_ranks(self.group)
        if union & _AFTER_LONE:
            self._require_cleared_alike(slots)
        union >>= _FLAGS
        del gradients  # So that each bucket's local gradients are freed as it leaves.
        for bucket in self._buckets:
            if bucket.mask & union >> width:
                self._reduce(bucket, self._parts_in(bucket, union >> width))
        self._finish(0)
        if apart := union >> 2 * width:
            for bucket in self._buckets:
                parts = self._parts_in(bucket, apart)
                self._average_replicas(bucket, list(parts), parts)
            self._finish(0)
        self.wait_for_copies()
        pieces = {slot: self._piece(slot) for slot in slots if slot.bit & union}
        record_use(pieces.values(), self.device)
        return pieces

    def _require_cleared_alike(self, slots: Sequence[Slot]) -> None:
        """Raise if a rank has cleared its part of a shared gradient, and the others have kept theirs. Collective."""
        self._after_lone &= ~mask_of(slots)
        since = [storage.parts.shared_since if (storage := pending_storage(slot)) else None for slot in slots]
        everyone = self.group.collect("comparing the gradients after a backward on some ranks", since)
        if slot := next((slot for slot, *each in zip(slots, *everyone, strict=True) if len(set(each)) > 1), None):
            raise CollectiveError(
                f"After a backward of its own, a rank cleared the gradient of {slot.name}, and with it its part of "
                "what all ranks had accumulated. Make that backward right after a step, or use `torch.autograd.grad`."
            )

    def clipper(self, pieces: Pieces) -> Clipper:
        return Clipper([slot.param for slot in pieces], pieces.values(), self.device, self._combine)

    def _combine(self, values: Tensor, operation: Any, extra: Tensor | None) -> Tensor:
        """All-reduce a statistic of the pieces, and `extra` behind it.

        It spans all ranks: each node might add in another order, and the replicas must get the same bits.
        """
        if operation is collectives.SUM and self.group.replicas.rank:
            values = torch.zeros_like(values)
        if values.device != self.device:
            values = (values.pin_memory() if self._pins else values).to(self.device, non_blocking=True)
        return collectives.all_reduce(self.group, values if extra is None else torch.cat([values, extra]), operation)

    def take_over(self, earlier: Gradients) -> None:
        super().take_over(earlier)
        if isinstance(earlier, ShardedGradients):
            self._shared_backwards, self._after_lone = earlier._shared_backwards, earlier._after_lone  # noqa: SLF001
            if earlier.host_rows.has_blocks:
                self.host_rows = earlier.host_rows

    def close(self) -> None:
        super().close()
        self.host_rows.clear()

    def set_to_zero(self, slot: Slot) -> None:
        if slot.sliced:
            slot.param.grad = PendingGradient(slot, self, None).tensor(slot)
        else:
            super().set_to_zero(slot)

    def wait_for_copies(self) -> None:
        if self._copies is not None:
            self._copies.wait()

    def _all_buckets(self) -> list[Bucket]:
        return self._whole_buckets + self._buckets

    # The methods of `Reducer`, which the `Overlap` calls.

    def has_unsent(self, slot: Slot) -> bool:
        storage = pending_storage(slot)
        return self._local(slot) is not None or (storage is not None and storage.parts.replicas_differ)

    def send(self, bucket: Bucket, own: int, provisional: int, *, is_due: bool, scale: float) -> int:
        parts = {}
        for slot in bucket.slots:
            if slot.bit & provisional and self._local(slot) is None and pending_storage(slot):
                own |= slot.bit  # It has a gradient either way, so it needs no second sum.
            if slot.bit & own:
                parts[slot] = self._parts(slot)
            elif slot.bit & provisional:
                parts[slot] = self._provisional_sums.setdefault(slot, Parts())
        self._reduce(bucket, parts, scale)
        if is_due and self._has_replicas:
            # The sum within the node comes soon. Earlier buckets may still be crossing between the nodes.
            with self._overlap.waiting():
                self._in_flight.pop()()
            # All of the bucket travels, so that the order of a sum does not depend on what the trace has learnt.
            self._average_replicas(bucket, bucket.slots, parts)
        return own

    def accept_provisional_sums(self, contributed: int) -> None:
        if accepted := [slot for slot in self._provisional_sums if slot.bit & contributed]:
            self._finish(0)
            self.wait_for_copies()
        for slot in accepted:
            parts, found = self._parts(slot), self._provisional_sums[slot]
            # Another replica may have sent its whole sum, where this one has kept a part back.
            parts.replicas_differ |= found.replicas_differ or (parts.reduced is not None and self._has_replicas)
            self._share(parts)
            if found.reduced is not None:
                parts.reduced = found.reduced if parts.reduced is None else parts.reduced.add_(found.reduced)
        self._provisional_sums.clear()

    def finish_reductions(self) -> None:
        self._finish(0)

    # Backward.

    def _is_sent_at_end(self, backward: Backward) -> bool:
        return False

    def _prepare(self) -> None:
        self.stream.begin()
        self._provisional_sums.clear()
        for slot in self._halves:
            if slot.param.requires_grad and not has_users_hook(slot) and self._local(slot) is not None:
                self._widen(slot)  # A `PendingGradient` adds in fp32, and autograd would not.
        # A hook of the user's must find what it does under DDP: the mean so far, plus this rank's new gradient.
        for slot in self._sharded:
            if (
                pending_storage(slot)
                and slot.param.requires_grad
                and has_users_hook(slot)
                and not self.is_unsynced(slot)
            ):
                self.make_whole(slot)
        self._norms.clear()

    def _note_end(self, backward: Backward) -> None:
        super()._note_end(backward)
        if backward.is_lone:
            self._after_lone = mask_of(self._sharded)
        elif backward.is_lone is not None:
            self._shared_backwards += 1
            self._edits.clear()

    def _share(self, parts: Parts) -> None:
        """Note that a gradient is now the mean over the ranks, of which this rank holds only a part."""
        if parts.shared_since is None:
            parts.shared_since = self._shared_backwards

    def _widen(self, slot: Slot) -> None:
        if (local := (parts := self._parts(slot)).local) is not None and local.dtype == torch.float16:
            record_use([local], self.device)
            parts.local = local.float()

    def _unaveraged(self) -> int:
        local = () if self._overlap.always else (slot for slot in self._sharded if self._local(slot) is not None)
        return super()._unaveraged() | mask_of(local) & ~self.no_sync.unsynced

    def _end_backward(self, backward: Backward, unaveraged: int) -> None:
        """Unscale the local gradients. Hide those that a rank has and that would pass for the true ones."""
        for slot in self._halves:
            if slot.param.dtype == torch.float16 and slot.param.requires_grad and self._local(slot) is not None:
                self._widen(slot)
        self._unscale_locals(self._sharded, backward.scale)
        for slot in self._sharded if unaveraged else ():
            if slot.bit & unaveraged:
                self._share(self._parts(slot))
        super()._end_backward(backward, unaveraged)

    def _local(self, slot: Slot) -> Tensor | None:
        if (storage := pending_storage(slot)) is not None:
            return storage.parts.local
        if is_consumed(gradient := slot.param.grad):
            return None
        if isinstance(gradient, ShardedTensor):  # The user has assigned it.
            gradient = slot.param.grad = gradient.full_tensor()
        return gradient

    def _parts(self, slot: Slot) -> Parts:
        """Return the parts of a gradient, after hiding any plain one behind a `ShardedTensor`."""
        if (storage := pending_storage(slot)) is None:
            local = self._local(slot)
            storage = PendingGradient(slot, self, None if local is None else fp32_sums.precise(local).detach())
            slot.param.grad = storage.tensor(slot)
        return storage.parts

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
        self._finish(BUCKETS_IN_FLIGHT - 1)
        gradients: list[Tensor | None] = []
        for slot in bucket.slots:
            gradients.append(local := parts[slot].local if slot in parts else None)
            if local is not None:
                require_dense(slot, local)
                parts[slot].local = None
        record_use(gradients, self.device)
        shards = self.group.shards
        with torch.no_grad():
            rows = pack_rows(bucket, gradients, shards.size, self.device)
            if shards.size > 1:
                rows = rows.to(bucket.sent_as)
            wait = collectives.start_reduce_scatter(shards, rows, widened(bucket.slots[0].param.dtype))
        self.observer.sample()  # The bucket is packed, and its gradients are still alive.

        @torch.no_grad()
        def finish() -> None:
            row = wait().div_(shards.size)
            if scale != 1 or self._has_fp16:
                unscale([row], scale)
            for part in parts.values():
                part.replicas_differ = self._has_replicas
                self._share(part)
            self._add_row(bucket, row, parts)

        self._in_flight.append(finish)

    def _add_row(self, bucket: Bucket, row: Tensor, parts: dict[Slot, Parts]) -> None:
        """Add this rank's row of a bucket to these reduced gradients."""
        parts = {slot: part for slot, part in parts.items() if slot.size}
        if self._copies is not None and parts:
            parts = self._take_back(bucket, row, parts)
            row = row[: _row_elements(bucket)]
            row = self._copies.to_host(row, self.host_rows.take(len(row), row.dtype))
        _add_pieces(parts, {slot: _piece_in(row, slot) for slot in parts})

    def _take_back(self, bucket: Bucket, row: Tensor, parts: dict[Slot, Parts]) -> dict[Slot, Parts]:
        """Move a bucket's offloaded sums into its new row, which frees their place. Returns all that the row now has.

        They are added on the device, so that the host need not wait for any micro-batch.
        """
        storages = ((slot, pending_storage(slot)) for slot in bucket.slots)
        held = {slot: storage.parts for slot, storage in storages if storage} | parts
        earlier = {slot: part.reduced for slot, part in held.items() if part.reduced is not None}
        for slot, piece in zip(earlier, self._on_device(list(earlier.values())), strict=True):
            (Tensor.add_ if slot in parts else Tensor.copy_)(_piece_in(row, slot), piece)
            held[slot].reduced = None
        return {slot: part for slot, part in held.items() if slot in parts or slot in earlier}

    @torch.no_grad()
    def _average_replicas(self, bucket: Bucket, slots: list[Slot], parts: dict[Slot, Parts]) -> None:
        """Begin to average these reduced gradients over the replicas. The `slots` travel, as zeros if need be."""
        for part in parts.values():
            part.replicas_differ = False
        if not (slots := [slot for slot in slots if slot.size]):
            return
        self._finish(BUCKETS_IN_FLIGHT - 1)
        replicas, dtype = self.group.replicas, widened(bucket.slots[0].param.dtype)
        held = {slot: part.reduced for slot, part in parts.items() if slot.size and part.reduced is not None}
        pieces = dict(zip(held, self._on_device(list(held.values())), strict=True))
        for slot in slots:
            if slot in held:
                parts[slot].reduced = None
            else:
                pieces[slot] = torch.zeros(slot.size, dtype=dtype, device=self.device)
        flat = torch.cat([pieces[slot] for slot in slots]).to(bucket.sent_as)
        work = collectives.start_all_reduce(replicas, flat)

        @torch.no_grad()
        def finish() -> None:
            work.wait()
            means = flat.to(dtype).div_(replicas.size).split([slot.size for slot in slots])
            if self._copies is None:
                _add_pieces(parts, dict(zip(slots, means, strict=True)))
            else:
                row = means[0].new_zeros(_row_elements(bucket))
                torch_private.foreach_copy_([_piece_in(row, slot) for slot in slots], means)
                self._add_row(bucket, row, parts)

        self._in_flight.append(finish)

    def _on_device(self, pieces: list[Tensor]) -> list[Tensor]:
        if self._copies is None:
            return pieces
        found: dict[int, Tensor] = {}
        for span, copy in self._copies.to_device(spans_of(pieces)):
            found.update(zip(span.places, span.views(copy), strict=True))
        return [found[place] for place in range(len(pieces))]

    def _finish(self, left_in_flight: int) -> None:
        if len(self._in_flight) > left_in_flight:
            with self._overlap.waiting():
                while len(self._in_flight) > left_in_flight:
                    self._in_flight.popleft()()
        if self._copies is not None and not left_in_flight:
            self._copies.release()


def _add_pieces(parts: dict[Slot, Parts], pieces: dict[Slot, Tensor]) -> None:
    for slot, part in parts.items():
        if (piece := pieces.get(slot)) is not None:
            part.reduced = piece if part.reduced is None else part.reduced.add_(piece)


def _piece_in(row: Tensor, slot: Slot) -> Tensor:
    return row[slot.row_offset : slot.row_offset + slot.size]


def _row_elements(bucket: Bucket) -> int:
    """Return the length of this rank's row, up to the last element that it owns."""
    return max((slot.row_offset + slot.size for slot in bucket.slots if slot.size), default=0)


def _largest_player_bytes(buckets: list[Bucket]) -> int:
    """Return the most host memory that this rank's rows of any one player take."""
    sizes: collections.Counter[str | None] = collections.Counter()
    for bucket in buckets:
        if any(slot.param.requires_grad for slot in bucket.slots):
            sizes[bucket.player] += aligned(_row_elements(bucket) * widened(bucket.slots[0].param.dtype).itemsize)
    return max(sizes.values(), default=0)
