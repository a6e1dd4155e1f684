"""Reading a sharded `p.grad` before its step: its norm, or its whole values. One rank may do either alone."""

import collections
import functools
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gan_zero.comm import collectives
from gan_zero.comm.calls import Priority
from gan_zero.comm.group import Group
from gan_zero.comm.reads import Reads
from gan_zero.torch_private import version_of
from gan_zero.zero.gradients import fp32_sums
from gan_zero.zero.gradients.all_reduce import Gradients, Pieces
from gan_zero.zero.gradients.bare_backward import Backward, BareBackwards
from gan_zero.zero.gradients.storage import Parts, pending_storage
from gan_zero.zero.layout import Bucket, Slot, mask_of
from gan_zero.zero.streams import BackwardStream, record_use
from gan_zero.zero.tensor import storage_of


class ReadableGradients(Gradients):
    """Answers the reads of the gradients in `buckets`, which a subclass shards."""

    def __init__(
        self,
        slots: Sequence[Slot],
        whole_buckets: list[Bucket],
        group: Group,
        device: torch.device,
        buckets: list[Bucket],
    ) -> None:
        super().__init__(slots, whole_buckets, group, device)
        self._buckets, self.stream = buckets, BackwardStream(device)
        self._sharded = [slot for bucket in buckets for slot in bucket.slots]
        self._norms: dict[tuple[Slot, float], Tensor] = {}
        self._reads = Reads(group, self._prepare_to_serve)
        # By player: the edits since the last backward that each rank has made to its own parts, with no agreement.
        self._edits: collections.Counter[str | None] = collections.Counter()
        self._is_adding = False  # Whether a backward is adding to the gradients.

    def backward(self, run: Callable[[], None], backward: Backward) -> None:
        outer, self._is_adding = self._is_adding, True
        try:
            super().backward(run, backward)
        finally:
            self._is_adding = outer

    # The methods of `GradientAccess`, which a `PendingGradient` calls.

    def reduce(self, slot: Slot, what: str) -> Tensor:
        """Return this rank's elements of the mean gradient. Collective; it reduces all of the player's gradients."""
        self._require_readable(slot)
        piece = self.collect(self._pending_of_same_player(slot), what)[slot]
        return torch.empty(0, device=self.device) if piece is None else piece

    def make_whole(self, slot: Slot) -> Tensor:
        """Put the whole gradient in `p.grad` on every rank, where it counts as a contribution that all make."""
        if self.is_unsynced(slot) and (parts := self._parts(slot)).shared_since is None:
            self._show(slot, torch.zeros_like(slot.param) if parts.local is None else parts.local)
        else:
            self._read_player(slot, f"reading the gradient of {slot.name}", None)
        assert slot.param.grad is not None
        return slot.param.grad

    def norm_of(self, slot: Slot, order: float) -> Tensor:
        """Return a gradient's norm. The first call measures all of the player's, as the rest follow."""
        self._require_readable(slot)
        if (slot, order) not in self._norms:
            self._read_player(slot, f"taking the norm of the gradient of {slot.name}", order)
        if (norm := self._norms.get((slot, order))) is None:  # Another rank has had it made whole meanwhile.
            return torch.linalg.vector_norm(slot.param.grad, order)
        record_use([norm], self.device)
        return norm

    def is_unsynced(self, slot: Slot) -> bool:
        return bool(slot.bit & self.no_sync.unsynced)

    def forget_norms(self) -> None:
        self._norms.clear()

    def note_edit(self, slot: Slot) -> None:
        self.forget_norms()
        self._edits[slot.player] += 1

    # What the subclass provides.

    def _collect(self, slots: Sequence[Slot], what: str, agree: Callable[[int], int | None]) -> Pieces | None:
        """Do `collect`, with this function to make its agreement. Returns `None` if that does."""
        raise NotImplementedError

    def _parts(self, slot: Slot) -> Parts:
        raise NotImplementedError

    # Reading.

    def _pending_of_same_player(self, slot: Slot) -> list[Slot]:
        same = (other for other in self._sharded if other.player == slot.player)
        return [other for other in same if pending_storage(other) and not self.is_unsynced(other)]

    def _require_readable(self, slot: Slot) -> None:
        BareBackwards.refuse_reading(slot)
        if self.is_unsynced(slot):
            raise RuntimeError(
                f"The gradient of {slot.name} is read or clipped between micro-batches, where DDP shows each rank its "
                "own. But it has been averaged already, as stages 2 and 3 do in every backward. Read or clip it only "
                "before a step: under `if accelerator.sync_gradients:`, after a backward outside `no_sync`, or in "
                "Lightning's `on_before_optimizer_step`. Or use stage 1."
            )

    def _read_player(self, slot: Slot, what: str, order: float | None) -> None:
        """Find the norms of this order for a slot's player, or with `None` make the slot's gradient whole.

        If the other ranks don't make the same call, they are asked to serve it.
        """
        self._require_readable(slot)
        edits = self._edits[slot.player]

        def agree(message: int) -> int | None:
            if self._is_adding:
                return self.group.agree(what, message)
            return self.group.try_agree(what, message, key=edits, priority=Priority.READING)

        with self.stream.entered():
            if (pieces := self._collect(self._pending_of_same_player(slot), what, agree)) is not None:
                self._finish_read(slot, order, pieces)
        if pieces is not None:
            record_use([slot.param.grad], self.device)
            return
        if order is not None:  # Ranks that ask for the norms of different parameters are then at the same read.
            slot = next(other for other in self._sharded if other.player == slot.player)
            what = f"taking the norm of the gradient of {slot.name}"
        self._reads.ask(what, (slot.bit.bit_length() - 1, order, edits), is_training=order is not None)
        self._serve(slot, order)

    def _prepare_to_serve(self, key: tuple[int, float | None, int]) -> Callable[[], None] | None:
        """Return the function that serves another rank's read, unless this rank has changed the gradients since."""
        index, order, edits = key
        slot = self._slots[index]
        if self._is_adding or edits != self._edits[slot.player] or (order is None and not pending_storage(slot)):
            return None
        return functools.partial(self._serve, slot, order)

    def _serve(self, slot: Slot, order: float | None) -> None:
        slots, what = self._pending_of_same_player(slot), f"reading the gradient of {slot.name}"
        pieces = self._collect(slots, what, functools.partial(self.group.agree, what, key=hash(mask_of(slots))))
        assert pieces is not None
        self._finish_read(slot, order, pieces)

    def _finish_read(self, slot: Slot, order: float | None, pieces: Pieces) -> None:
        if order is not None:
            norms = self.clipper(pieces).each_norm(order).unbind() if pieces else ()
            self._norms = {(other, order): norm for other, norm in zip(pieces, norms, strict=True)}
            return
        is_fp16 = slot.param.dtype == torch.float16  # It keeps its sum, or reading it would lose its small elements.
        piece = torch.empty(0, device=self.device) if (found := pieces[slot]) is None else found
        with torch.inference_mode(False):
            piece = piece.to(torch.float32 if is_fp16 else slot.param.dtype)
            total = collectives.gather_uneven(self.group.shards, piece, slot.start, slot.shape, self.device)
        whole = self._show(slot, total)
        self._averaged[slot] = weakref.ref(whole), version_of(whole)

    def _show(self, slot: Slot, total: Tensor) -> Tensor:
        """Put these values in `p.grad` as a plain tensor, in place of a `PendingGradient`, and return that tensor."""
        with torch.inference_mode(False):
            if (whole := total.to(slot.param.dtype)) is not total:
                fp32_sums.attach(whole, total)
        storage_of(slot.param.grad).whole = slot.param.grad = whole
        return whole
