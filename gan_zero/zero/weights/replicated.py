"""Stage 0: every rank holds and updates every weight. The other stages refine this."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gan_zero.zero.layout import HALF, Bucket, Slot
from gan_zero.zero.offload import copy_stream
from gan_zero.zero.weights.masters import find_edits, give_updates, is_offloaded, take_edits, with_edits

# Fills its second argument, a flat tensor, with a saved parameter's elements from the given one on.
Source = Callable[[int, Tensor], None]

_COMPARED_ELEMENTS = 2**22
_BUFFERED_ELEMENTS = 2**18


class Weights:
    """Where a model's weights are, and how to read, write and update them."""

    def add(self, slots: Sequence[Slot]) -> None:
        """Take charge of parameters that are new to the model. Collective."""

    def keep_whole_until_updated(self, slots: Sequence[Slot]) -> None:
        """Don't shard these yet. They were added during training, so a graph may hold them as plain tensors."""

    def adopt(self, buckets: Sequence[Bucket]) -> None:
        """Take charge of players' parameters, once an engine has laid them out."""
        for slot in (slot for bucket in buckets for slot in bucket.slots):
            slot.weight = slot.param
            slot.master = slot.param.detach().float() if slot.param.dtype in HALF else slot.param

    def announce(self, label: str) -> None:
        """Note that a phase of this name begins."""

    def end_pass(self) -> None:
        """Note that a backward, or a forward that has none, is over. Collective."""

    def before_update(self, slots: Sequence[Slot]) -> None:
        """Carry the user's edits of these weights over to their masters."""
        take_edits(slots)

    def after_update(self, slots: Sequence[Slot]) -> None:
        """Give every rank the new values of these weights."""
        give_updates(slots)

    def finish_gathers(self) -> None:
        """Wait for the weights that are being gathered into memory of their own. Collective."""

    def restore_formats(self) -> None:
        """Give their memory formats back to the weights that the optimizer's code has used, and has not updated."""

    def read(self, slot: Slot, *, copy_freely: bool = False) -> Tensor:
        """Return this rank's flat elements of a parameter, in the best precision held. Nothing is changed or sent.

        Masters are compared with the weights so as to return them uncopied. `copy_freely` spares that wait instead.
        """
        weight = self._owned(slot)
        if slot.master is None or slot.master is slot.weight or slot.master.dtype == weight.dtype:
            return weight
        master = slot.master if slot.sliced else slot.own(slot.master)
        pairs = zip(master.split(_COMPARED_ELEMENTS), weight.split(_COMPARED_ELEMENTS), strict=True)
        if copy_freely or not all(torch.equal(a.to(b), b) for a, b in pairs):
            return with_edits(master, weight)
        return master

    def read_many(self, slots: Sequence[Slot]) -> list[Tensor]:
        """Do `read` with `copy_freely` for each, without fetching the weights whose fp32 masters are offloaded."""
        pairs = {
            slot: (slot.master, weight)
            for slot in slots
            if slot.param.dtype in HALF and slot.master is not None and slot.master.is_cpu and slot.param.is_cuda
            if is_offloaded(slot.master, weight := self._owned(slot))
        }
        compared, masters = list(pairs), {slot: master for slot, (master, _) in pairs.items()}
        for span in find_edits(list(masters.values()), [weight for _, weight in pairs.values()]):
            for place in span.places:
                del masters[compared[place]]
        return [masters[slot] if slot in masters else self.read(slot, copy_freely=True) for slot in slots]

    def copy_on_rank(self, slot: Slot) -> Tensor | None:
        """Return the whole values, if each rank holds a copy of them that could differ from the others'."""
        return slot.param.detach()

    def overwritten_with(self, slots: Sequence[Slot]) -> Sequence[Slot]:
        """Return the parameters that an update of these overwrites on the other ranks."""
        return slots

    def keep_on_rank(self, slot: Slot) -> None:
        """Let each rank have values of its own for this parameter. Collective."""

    def before_writes(self) -> None:
        """Prepare for calls of `write`. Collective."""

    def write(self, slot: Slot, source: Source) -> None:
        """Replace a parameter's values, and its master's, between `before_writes` and `after_writes`."""
        self._write_weight(slot, source)
        if slot.master is not None and slot.master is not slot.weight:
            if slot.weight is not None and is_offloaded(slot.master, slot.weight):
                copy_stream(slot.weight.device).wait()
            fill(slot.master, source, slot.start if slot.sliced else 0)

    def after_writes(self) -> None:
        """Bring any whole copies up to date after calls of `write`. Collective."""

    def release(self) -> None:
        """Keep only what reading the weights needs, as training is over."""

    def _owned(self, slot: Slot) -> Tensor:
        return slot.own(slot.param.detach())

    def _write_weight(self, slot: Slot, source: Source) -> None:
        fill(slot.param.detach(), source, 0)


def fill(target: Tensor, source: Source, start: int) -> None:
    """Fill a tensor from `start` on. One that is not in row-major order goes through a buffer, some rows at a time."""
    if target.is_contiguous():
        source(start, target.view(-1))
        return
    for rows in target.split(max(_BUFFERED_ELEMENTS // target[0].numel(), 1)):
        source(start, buffer := rows.new_empty(rows.numel()))
        rows.copy_(buffer.view(rows.shape))
        start += rows.numel()
