"""Stages 1 and 2: every rank holds every weight, updates its own share, and gathers the others'.

A weight normally lies in its bucket's flat buffer, behind a storage of its own size. It lies *outside* the buffer if
the user holds the memory that it had before sharding, or has assigned `p.data = new`. Torch would update that memory,
so each step copies such a weight into the buffer and back. It moves into the buffer once nobody else holds its memory.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gan_zero.comm import collectives
from gan_zero.comm.group import Group
from gan_zero.torch_private import foreach_copy_
from gan_zero.zero.layout import Bucket, Slot, mask_of, overlapping, sharing_memory
from gan_zero.zero.storage import aliased, with_own_storage
from gan_zero.zero.weights.replicated import Weights


class FlatWeights(Weights):
    """The players' weights, in one flat buffer for each bucket."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._buckets: list[Bucket] = []
        self._views: dict[Slot, Tensor] = {}  # Each weight's place in its buffer.
        self._outside: set[Slot] = set()

    def adopt(self, buckets: Sequence[Bucket]) -> None:
        self._buckets += buckets
        for bucket in buckets:
            assert bucket.flat is not None
            for slot, offset in zip(bucket.slots, bucket.offsets, strict=True):
                if self._group.size == 1 and slot.master is slot.weight:
                    slot.sliced, slot.weight, slot.master = False, slot.param, slot.param  # Its slice is all of it.
                    continue
                self._views[slot] = bucket.flat[offset : offset + slot.shape.numel()].view(slot.shape)
                if not self._is_in_buffer(slot):
                    self._outside.add(slot)

    def before_update(self, slots: Sequence[Slot]) -> None:
        if not self._views:
            return
        # The gather overwrites whole buckets, so it concerns the parameters that are not updated too.
        buckets = [bucket for bucket in self._buckets_of(slots) if bucket.slots[0].sliced]
        for bucket in buckets:
            if not all(slot in self._outside or self._is_in_buffer(slot) for slot in bucket.slots):
                self._reallocate(bucket)
        if outside := [slot for bucket in buckets for slot in bucket.slots if slot in self._outside]:
            self._copy_into_buffers(outside)
        super().before_update(slots)

    def after_update(self, slots: Sequence[Slot]) -> None:
        if not self._views:
            return
        super().after_update(slots)
        if (shards := self._group.shards).size > 1:
            flats = [bucket.flat for bucket in self._buckets_of(slots) if bucket.flat is not None]
            gathers = [work for flat in flats for work in collectives.start_all_gather(shards, flat)]
            for gather in gathers:
                gather.wait()
        if outside := self._outside.intersection(slots):
            foreach_copy_([slot.param.detach() for slot in outside], [self._views[slot] for slot in outside])
        # As after a plain step, a graph that saved the old weights must refuse to run backward.
        torch.autograd.graph.increment_version([slot.param for slot in slots])

    def overwritten_with(self, slots: Sequence[Slot]) -> Sequence[Slot]:
        return [slot for bucket in self._buckets_of(slots) for slot in bucket.slots]

    def release(self) -> None:
        """Stop holding the flat buffers, so that moving the model off the device frees them."""
        for slot in self._views:
            slot.master = None if slot.master is slot.weight else slot.master
            slot.weight = None
        self._views.clear()
        for bucket in self._buckets:
            bucket.flat, bucket.shares = None, []

    def _owned(self, slot: Slot) -> Tensor:
        if slot.weight is not None and slot in self._views and self._is_in_buffer(slot):
            return slot.weight
        return super()._owned(slot)

    def _is_in_buffer(self, slot: Slot) -> bool:
        param, view = slot.param, self._views[slot]
        is_alike = param.shape == view.shape and param.dtype == view.dtype and param.is_contiguous()
        return is_alike and param.data_ptr() == view.data_ptr()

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
        for slot in slots:
            if slot not in tied and slot.param not in held:
                slot.param.data = with_own_storage(self._views[slot])
                self._outside.remove(slot)
