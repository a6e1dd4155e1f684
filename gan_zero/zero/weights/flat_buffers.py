"""Stages 1 and 2: every rank holds every weight, updates its own share, and gathers the others'.

A weight normally lies in its bucket's flat buffer, behind a storage of its own size. It lies *outside* the buffer if
the user holds the memory that it had before sharding, or has assigned `p.data = new`. Torch would update that memory,
so each step copies such a weight into the buffer and back. It moves into the buffer once nobody else holds its memory,
unless a CUDA graph may have its address.

Slices are in row-major order. A weight in another memory format, such as channels-last, is put in that order for its
step alone, within its place in the buffer.
"""

import collections
import functools
import time
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gan_zero.comm import collectives
from gan_zero.comm.group import Group
from gan_zero.torch_private import foreach_copy_
from gan_zero.zero.layout import Bucket, Slot, mask_of, overlapping, sharing_memory
from gan_zero.zero.storage import aliased, with_own_storage
from gan_zero.zero.weights import arrival
from gan_zero.zero.weights.arrival import Arrivals, ArrivingParameter, wait_for
from gan_zero.zero.weights.replicated import Weights

_Formats = dict[Tensor, tuple[Tensor, tuple[int, ...]]]  # For each weight: its place in its buffer, and its strides.


class FlatWeights(Weights):
    """The players' weights, in one flat buffer for each bucket. `overlap` is the setting `overlap_comm`."""

    def __init__(self, model: nn.Module, group: Group, overlap: bool | None) -> None:
        self._group, self._arrivals = group, Arrivals(model, overlap)
        self._buckets: list[Bucket] = []  # In the order in which they are gathered.
        self._views: dict[Slot, Tensor] = {}  # Each weight's place in its buffer.
        self._outside: set[Slot] = set()
        self._strides: dict[Slot, tuple[int, ...]] = {}  # Of the weights that are not row-major between steps.
        self._in_update: set[Bucket] = set()  # Those that `before_update` has put in row-major order.
        self._steps = collections.Counter[str | None]()  # By player: those whose gathers could overlap.
        self._used_at: dict[Bucket, float] = {}  # When each was first needed after its last gather.
        self._read_early: set[Slot] = set()  # Those whose slices were read during their last gather, as by an EMA.
        self._slice_copies: dict[Slot, Tensor] = {}  # For such reads, as a gather may write all of its buffer.

    def add(self, slots: Sequence[Slot]) -> None:
        self._arrivals.forget()
        for slot in slots:
            self._note_format(slot)

    def adopt(self, buckets: Sequence[Bucket]) -> None:
        self._buckets += buckets
        for bucket in buckets:
            assert bucket.flat is not None
            for slot, offset in zip(bucket.slots, bucket.offsets, strict=True):
                self._views[slot] = bucket.flat[offset : offset + slot.shape.numel()].view(slot.shape)
                if not self._is_in_buffer(slot):
                    self._outside.add(slot)
            _assign(_in_own_formats(self._to_reorder(bucket)))
            for slot in bucket.slots:
                if self._group.size == 1 and slot.master is slot.weight:
                    slot.sliced, slot.weight, slot.master = False, slot.param, slot.param  # Its slice is all of it.
                    self._outside.discard(slot)
                    del self._views[slot]

    def before_update(self, slots: Sequence[Slot]) -> None:
        if not self._views:
            return
        # The gather overwrites whole buckets, so it concerns the parameters that are not updated too.
        buckets = [bucket for bucket in self._buckets_of(slots) if bucket.slots[0].sliced]
        self._in_update.update(buckets)
        for bucket in buckets:
            wait_for(slot.param for slot in bucket.slots)
            inside = [slot for slot in bucket.slots if slot not in self._outside]
            reordered = [slot.param for slot in inside if slot in self._strides]
            if not all(map(self._is_in_buffer, inside)) or aliased(p for p in reordered if not p.is_contiguous()):
                self._reallocate(bucket)
                continue
            for param in reordered:
                param.data = _reorder(param.data, torch.empty(param.shape, device="meta").stride())
        if outside := [slot for bucket in buckets for slot in bucket.slots if slot in self._outside]:
            self._copy_into_buffers(outside)
        super().before_update(slots)

    def after_update(self, slots: Sequence[Slot]) -> None:
        if not self._views:
            return
        super().after_update(slots)
        # As after a plain step, a graph that saved the old weights must refuse to run backward.
        torch.autograd.graph.increment_version([slot.param for slot in slots])
        shards, buckets = self._group.shards, [bucket for bucket in self._buckets_of(slots) if bucket.slots[0].sliced]
        self._in_update.difference_update(buckets)
        gathered = [slot for bucket in buckets for slot in bucket.slots] if shards.size > 1 else []
        if overlaps := bool(gathered) and self._arrivals.is_worthwhile(gathered):
            buckets = self._in_order_of_use(buckets)
            overlaps = not (arrival.may_be_captured() or arrival.may_be_compiled(gathered))
        late = {bucket for bucket in buckets if overlaps and self._can_arrive_late(bucket)}
        for bucket in late:
            self._copy_slices_if_read(bucket)
        flats = [bucket.flat for bucket in buckets if bucket.flat is not None]
        gathers = [collectives.start_all_gather(shards, flat) if shards.size > 1 else [] for flat in flats]
        for bucket, gather in zip(buckets, gathers, strict=True):
            formats = self._to_reorder(bucket)
            finish = functools.partial(_finish_gather, bucket, gather, formats, self._used_at, self._slice_copies)
            if bucket in late:
                self._arrivals.defer({slot: self._place(slot) for slot in bucket.slots}, finish)
            else:
                _assign(finish())
        if outside := self._outside.intersection(slots):
            foreach_copy_([slot.param.detach() for slot in outside], [self._views[slot] for slot in outside])

    def restore_formats(self) -> None:
        while self._in_update:
            _assign(_in_own_formats(self._to_reorder(self._in_update.pop())))

    def overwritten_with(self, slots: Sequence[Slot]) -> Sequence[Slot]:
        return [slot for bucket in self._buckets_of(slots) for slot in bucket.slots]

    def release(self) -> None:
        """Stop holding the flat buffers, so that moving the model off the device frees them."""
        self._arrivals.forget()
        for slot in self._views:
            slot.master = None if slot.master is slot.weight else slot.master
            slot.weight = None
        self._views.clear()
        self._in_update.clear()
        for bucket in self._buckets:
            bucket.flat, bucket.shares = None, []

    def _owned(self, slot: Slot) -> Tensor:
        if slot.weight is not None and slot in self._views:
            if type(slot.param) is ArrivingParameter:
                self._read_early.add(slot)
                if slot in self._slice_copies:
                    return self._slice_copies[slot]
            if self._is_in_buffer(slot) and slot.param.is_contiguous():
                return slot.weight
        elif not slot.size:
            return slot.param.new_empty(0)
        return super()._owned(slot)

    def _is_in_buffer(self, slot: Slot) -> bool:
        param, view = slot.param, self._views[slot]
        is_alike = param.shape == view.shape and param.dtype == view.dtype and param.data_ptr() == view.data_ptr()
        return is_alike and (param.is_contiguous() or param.stride() == self._strides.get(slot))

    def _can_arrive_late(self, bucket: Bucket) -> bool:
        return self._outside.isdisjoint(bucket.slots) and arrival.can_arrive_late(bucket.slots)

    def _copy_slices_if_read(self, bucket: Bucket) -> None:
        """Copy this rank's share of a bucket before its gather, if that was read during the last one."""
        if not self._read_early.isdisjoint(bucket.slots):
            self._read_early.difference_update(bucket.slots)
            share = bucket.shares[self._group.shards.rank].clone()
            self._slice_copies.update((s, share[s.row_offset : s.row_offset + s.size]) for s in bucket.slots)

    def _in_order_of_use(self, buckets: list[Bucket]) -> list[Bucket]:
        """Sort a player's buckets. At its steps 2, 4, 8 and so on, all ranks adopt rank 0's order. Collective."""
        self._steps[player := buckets[0].player] += 1
        if len(buckets) == 1 or self._steps[player] == 1 or self._steps[player].bit_count() > 1:
            return buckets
        order = sorted(range(len(buckets)), key=lambda place: self._used_at.get(buckets[place], -1))
        buckets = [buckets[place] for place in self._group.from_rank_0(f'ordering the gathers of "{player}"', order)]
        self._buckets = [bucket for bucket in self._buckets if bucket not in buckets] + buckets
        return buckets

    def _note_format(self, slot: Slot) -> None:
        """Remember a weight's strides, as torch would give them to a copy, unless they are row-major."""
        self._strides.pop(slot, None)
        if type(slot.param) is nn.Parameter and slot.param.layout == torch.strided and slot.can_train:
            strides = torch.empty_like(slot.param, device="meta").stride()
            if strides != torch.empty(slot.param.shape, device="meta").stride():
                self._strides[slot] = strides

    def _to_reorder(self, bucket: Bucket) -> _Formats:
        """Return the weights that are to go back to their own memory format. Those that somebody holds must stay."""
        slots = [slot for slot in bucket.slots if slot in self._strides and slot not in self._outside]
        held = aliased(slot.param for slot in slots)
        free = (slot for slot in slots if slot.param not in held and slot.param.is_contiguous())
        return {slot.param: self._place(slot) for slot in free}

    def _place(self, slot: Slot) -> tuple[Tensor, tuple[int, ...]]:
        """Return a weight's place in its buffer, and its strides between steps."""
        return self._views[slot], self._strides.get(slot) or self._views[slot].stride()

    def _buckets_of(self, slots: Sequence[Slot]) -> list[Bucket]:
        mask = mask_of(slots)
        return [bucket for bucket in self._buckets if bucket.mask & mask]

    def _reallocate(self, bucket: Bucket) -> None:
        """Give a bucket a new buffer. After `p.data = new`, whoever holds the old `p.data` must see no update."""
        assert bucket.flat is not None
        fresh, first = torch.zeros_like(bucket.flat), bucket.flat.storage_offset()
        owned = (slot.weight for slot in bucket.slots if slot.weight is not None)
        for view in (*bucket.shares, *owned, *map(self._views.__getitem__, bucket.slots), bucket.flat):
            view.data = fresh.as_strided(view.shape, view.stride(), view.storage_offset() - first)
        self._outside.update(bucket.slots)
        self._arrivals.forget()

    def _copy_into_buffers(self, slots: list[Slot]) -> None:
        """Copy these weights into their buffers, and move there those whose memory nobody else holds."""
        for slot in slots:
            view, param = self._views[slot], slot.param
            if (param.shape, param.dtype, param.device) != (view.shape, view.dtype, view.device):
                raise RuntimeError(
                    f"Parameter {slot.name} changed its shape, dtype or device after it was sharded. Convert and move "
                    "the model before training starts, or put a new `nn.Parameter` in the module and the optimizer."
                )
        tied: set[Slot] = set()
        for first, second in overlapping(self._outside):
            if first.player == second.player:
                raise sharing_memory(first, second)
            tied |= {first, second}
        held = aliased(slot.param for slot in self._outside - tied)
        foreach_copy_([self._views[slot] for slot in slots], [slot.param.data for slot in slots])
        for slot in () if arrival.may_be_captured() else slots:
            if slot not in tied and slot.param not in held:
                self._note_format(slot)
                slot.param.data = with_own_storage(self._views[slot])
                self._outside.remove(slot)


def _finish_gather(
    bucket: Bucket,
    gather: Sequence[collectives.Started],
    formats: _Formats,
    used_at: dict[Bucket, float],
    slice_copies: dict[Slot, Tensor],
) -> dict[Tensor, Tensor]:
    """Wait for a bucket's gather. This is no method, as parameters hold it, and must not keep the model alive."""
    for work in gather:
        work.wait()
    used_at[bucket] = time.perf_counter()
    for slot in bucket.slots if slice_copies else ():
        slice_copies.pop(slot, None)
    return _in_own_formats(formats)


def _in_own_formats(formats: _Formats) -> dict[Tensor, Tensor]:
    """Put these row-major weights in their own order, in place, and return their new data."""
    return {param: _reorder(with_own_storage(place), strides) for param, (place, strides) in formats.items()}


def _assign(changed: dict[Tensor, Tensor]) -> None:
    for param, data in changed.items():
        param.data = data


def _reorder(data: Tensor, strides: tuple[int, ...]) -> Tensor:
    """Move a dense tensor's elements, within its memory, to where these strides put them. Returns that view."""
    view = data.as_strided(data.shape, strides)
    return view if view.is_contiguous() and data.is_contiguous() else view.copy_(data.clone())
