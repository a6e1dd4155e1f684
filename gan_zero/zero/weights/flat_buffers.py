"""Stages 1 and 2: every rank holds every weight, updates its own share, and gathers the others'."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gan_zero.comm import collectives
from gan_zero.comm.group import Group
from gan_zero.zero.layout import Bucket, Slot, mask_of
from gan_zero.zero.weights.replicated import Weights


class FlatWeights(Weights):
    def __init__(self, buckets: list[Bucket], group: Group) -> None:
        self._buckets, self._group = buckets, group
        self._homes: dict[Slot, Tensor] = {}

    def adopt(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            if self._group.size == 1 and slot.master is slot.weight:
                slot.sliced, slot.weight, slot.master = False, slot.param, slot.param  # Its slice is all of it.
            else:
                self._homes[slot] = slot.param.data

    def before_update(self, slots: Sequence[Slot]) -> None:
        # The gather overwrites whole buckets, so it concerns the parameters that are not updated too.
        if not self._homes:
            return
        for bucket in self._buckets_of(slots):
            for slot in bucket.slots:
                if slot.sliced and slot.param.data_ptr() != self._homes[slot].data_ptr():
                    self._bring_home(slot)
        super().before_update(slots)

    def after_update(self, slots: Sequence[Slot]) -> None:
        if not self._homes:
            return
        super().after_update(slots)
        if self._group.size > 1:
            flats = [bucket.flat for bucket in self._buckets_of(slots) if bucket.flat is not None]
            gathers = [collectives.start_all_gather(self._group, flat) for flat in flats]
            for gather in gathers:
                gather.wait()
        # As after a plain step, a graph that saved the old weights must refuse to run backward.
        torch.autograd.graph.increment_version([slot.param for slot in slots])

    def _owned(self, slot: Slot) -> Tensor:
        if slot.weight is not None and slot in self._homes and slot.param.data_ptr() == self._homes[slot].data_ptr():
            return slot.weight
        return super()._owned(slot)

    def release(self) -> None:
        """Stop holding the flat buffers, so that moving the model off the device frees them."""
        for slot in self._homes:
            slot.master = None if slot.master is slot.weight else slot.master
            slot.weight = None
        self._homes.clear()
        for bucket in self._buckets:
            bucket.flat = None

    def _buckets_of(self, slots: Sequence[Slot]) -> list[Bucket]:
        mask = mask_of(slots)
        return [bucket for bucket in self._buckets if bucket.mask & mask]

    def _bring_home(self, slot: Slot) -> None:
        """`p.data = ...` has pointed the parameter away from the buffer that is updated."""
        home, data = self._homes[slot], slot.param.data
        if (data.shape, data.dtype, data.device) != (home.shape, home.dtype, home.device):
            raise RuntimeError(
                f"Parameter {slot.name} changed its shape, dtype or device after it was sharded. Convert and move the "
                "model before training starts."
            )
        slot.param.data = home.copy_(data)
