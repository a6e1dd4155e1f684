"""Stages 1 and 2: every rank holds every weight, updates its own share, and gathers the others'.

A parameter's data is normally its *home*, a view of its bucket's flat buffer. After `p.data = new` it is *away*. Torch
would then update `new` and leave the old tensor alone, so the bucket moves to a fresh buffer, and updates are copied to
the parameters. Each comes home as soon as nobody else holds its data, and so nobody can tell.
"""

import collections
from collections.abc import Sequence

import torch
from torch import Tensor

from gan_zero import torch_private
from gan_zero.comm import collectives
from gan_zero.comm.group import Group
from gan_zero.zero.layout import Bucket, Slot, mask_of, overlapping, sharing_memory
from gan_zero.zero.weights.replicated import Weights


class FlatWeights(Weights):
    def __init__(self, group: Group) -> None:
        self._group = group
        self._buckets: list[Bucket] = []
        self._homes: dict[Slot, Tensor] = {}
        self._away: set[Slot] = set()

    def adopt(self, buckets: Sequence[Bucket]) -> None:
        self._buckets += buckets
        for slot in (slot for bucket in buckets for slot in bucket.slots):
            if self._group.size == 1 and slot.master is slot.weight:
                slot.sliced, slot.weight, slot.master = False, slot.param, slot.param  # Its slice is all of it.
            else:
                self._homes[slot] = slot.param.data

    def before_update(self, slots: Sequence[Slot]) -> None:
        if not self._homes:
            return
        # The gather overwrites whole buckets, so it concerns the parameters that are not updated too.
        buckets = [bucket for bucket in self._buckets_of(slots) if bucket.slots[0].sliced]
        for bucket in buckets:
            if not all(slot in self._away or slot.param.is_set_to(self._homes[slot]) for slot in bucket.slots):
                self._move(bucket)
        if self._away:
            self._take_in([slot for bucket in buckets for slot in bucket.slots if slot in self._away])
        super().before_update(slots)

    def after_update(self, slots: Sequence[Slot]) -> None:
        if not self._homes:
            return
        super().after_update(slots)
        if (shards := self._group.shards).size > 1:
            flats = [bucket.flat for bucket in self._buckets_of(slots) if bucket.flat is not None]
            gathers = [work for flat in flats for work in collectives.start_all_gather(shards, flat)]
            for gather in gathers:
                gather.wait()
        for slot in self._away.intersection(slots):
            slot.param.detach().copy_(self._homes[slot])
        # As after a plain step, a graph that saved the old weights must refuse to run backward.
        torch.autograd.graph.increment_version([slot.param for slot in slots])

    def _owned(self, slot: Slot) -> Tensor:
        if slot.weight is not None and slot in self._homes and slot.param.is_set_to(self._homes[slot]):
            return slot.weight
        return super()._owned(slot)

    def release(self) -> None:
        """Stop holding the flat buffers, so that moving the model off the device frees them."""
        for slot in self._homes:
            slot.master = None if slot.master is slot.weight else slot.master
            slot.weight = None
        self._homes.clear()
        for bucket in self._buckets:
            bucket.flat, bucket.shares = None, []

    def _buckets_of(self, slots: Sequence[Slot]) -> list[Bucket]:
        mask = mask_of(slots)
        return [bucket for bucket in self._buckets if bucket.mask & mask]

    def _move(self, bucket: Bucket) -> None:
        """Leave the buffer to whoever holds views of it."""
        assert bucket.flat is not None
        fresh, first = torch.zeros_like(bucket.flat), bucket.flat.storage_offset()
        owned = (slot.weight for slot in bucket.slots if slot.weight is not None)
        for view in (*bucket.shares, *owned, *map(self._homes.__getitem__, bucket.slots), bucket.flat):
            view.data = fresh.as_strided(view.shape, view.stride(), view.storage_offset() - first)
        self._away.update(bucket.slots)

    def _take_in(self, slots: list[Slot]) -> None:
        """Copy these parameters' values to their homes, and bring those home whose data nobody else holds."""
        tied: set[Slot] = set()
        for first, second in overlapping(self._away):
            if first.player == second.player:
                raise sharing_memory(first, second)
            tied |= {first, second}
        sharers = collections.Counter(slot.param.untyped_storage().data_ptr() for slot in self._away - tied)
        unseen = [
            slot
            for slot in slots
            if torch_private.count_sharers(slot.param) == sharers[slot.param.untyped_storage().data_ptr()]
        ]
        for slot in slots:
            home, data = self._homes[slot], slot.param.data
            if (data.shape, data.dtype, data.device) != (home.shape, home.dtype, home.device):
                raise RuntimeError(
                    f"Parameter {slot.name} changed its shape, dtype or device after it was sharded. Convert and move "
                    "the model before training starts, or put a new `nn.Parameter` in the module and the optimizer."
                )
            home.copy_(data)
        for slot in unseen:
            slot.param.data = self._homes[slot]
        self._away.difference_update(unseen)
