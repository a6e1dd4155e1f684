"""Reading and editing a sharded `p.grad` before its step. One rank may read its norm or its whole values alone.

Scripts loop over their gradients. So the first read or edit after a backward reduces all of the player's, and the rest
of the loop does no work for the others.
"""

import collections
import functools
import weakref
import zlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gan_zero.comm import collectives
from gan_zero.comm.calls import Priority
from gan_zero.comm.group import Group
from gan_zero.comm.reads import Reads
from gan_zero.torch_private import in_backward, version_of
from gan_zero.zero.gradients import fp32_sums
from gan_zero.zero.gradients.all_reduce import Gradients, Pieces
from gan_zero.zero.gradients.bare_backward import Backward, BareBackwards
from gan_zero.zero.gradients.storage import Parts, pending_storage
from gan_zero.zero.layout import Bucket, Slot, mask_of
from gan_zero.zero.streams import record_use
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
        self._buckets = buckets
        self._sharded = [slot for bucket in buckets for slot in bucket.slots]
        self._norms: dict[Slot, dict[float, Tensor]] = {}  # By their order.
        self._reads = Reads(group, self._prepare_to_serve)
        # By player: the edits since the last backward that each rank has made to its own parts, with no agreement.
        self._edits: collections.Counter[str | None] = collections.Counter()
        # By player: a checksum of the edits since its last step that the ranks must have made alike.
        self._histories: dict[str | None, int] = {}
        # The players whose gradients have been read since the last backward, and those whose edits were agreed on.
        self._read_players: set[str | None] = set()
        self._edited_players: set[str | None] = set()
        self._is_adding = False  # Whether a backward is adding to the gradients.

    def backward(self, run: Callable[[], None], backward: Backward) -> None:
        outer, self._is_adding = self._is_adding, True
        try:
            super().backward(run, backward)
        finally:
            self._is_adding = outer
            if not backward.is_lone:
                self.forget_norms()

    def discard(self) -> None:
        self.forget_norms()
        self._edits.clear()
        self._histories.clear()
        super().discard()

    def describe_edits(self, player: str) -> list[str]:
        """Return what the user has done to a player's gradients since the last call, as lines that ranks must share."""
        history = self._histories.pop(player, None)
        return [] if history is None else [f"edits of `p.grad` with the checksum {history}"]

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
        if order not in self._norms.get(slot, ()):
            self._read_player(slot, f"taking the norm of the gradient of {slot.name}", order)
        if (norm := self._norms.get(slot, {}).get(order)) is None:  # Another rank has had it made whole meanwhile.
            return torch.linalg.vector_norm(slot.param.grad, order)
        record_use([norm], self.device)
        return norm

    def is_unsynced(self, slot: Slot) -> bool:
        return bool(slot.bit & self.no_sync.unsynced)

    def prepare_edit(self, slot: Slot, call: str, *, is_collective: bool) -> bool:
        """Reduce the gradients of a slot's player for an edit, and return whether all ranks are making it.

        The ranks agree on the first edit after a backward, and on each that `is_collective`. The step compares the
        others. It returns `False` only if the gradient has become whole meanwhile, for a rank that reads alone.
        """
        self._require_readable(slot)
        what = f'calling `{call}` on the gradients of "{slot.player}"'
        if not in_backward():
            if slot.player in self._edited_players and not is_collective and not _is_unreduced(self._parts(slot)):
                return True
            has_work = any(_is_unreduced(self._parts(other)) for other in self._pending_of_same_player(slot))
            if (union := self.group.try_agree(what, has_work)) is None:
                if not pending_storage(slot):
                    return False
                union = self.group.agree(what, has_work)
            if not is_collective:
                self._edited_players.add(slot.player)
            if not union:
                return True
        self.collect(self._pending_of_same_player(slot), what)
        return True

    def pieces_to_edit(self, slots: list[Slot], call: str) -> list[Tensor]:
        """Return this rank's elements of one player's gradients, after `prepare_edit`, and note the call."""
        for slot in slots:
            self._histories[slot.player] = zlib.crc32(
                f"{call}{slot.name}".encode(), self._histories.get(slot.player, 0)
            )
        return [piece for slot in slots if (piece := self._piece(slot)) is not None]

    def share_flag(self, flag: Tensor) -> None:
        """Set a flag on every rank if it is set on any. Collective, after `prepare_edit`."""
        collectives.all_reduce(self.group, flag, collectives.MAX)

    def forget_norms(self) -> None:
        """Forget all that is known of the gradients, as others have taken their place."""
        self._norms.clear()
        self._read_players.clear()
        self._edited_players.clear()

    def note_edit(self, slot: Slot) -> None:
        self._norms.pop(slot, None)
        self._edits[slot.player] += 1

    # What the subclass provides.

    def _collect(self, slots: Sequence[Slot], what: str, agree: Callable[[int], int | None]) -> Pieces | None:
        """Do `collect`, with this function to make its agreement. Returns `None` if that does."""
        raise NotImplementedError

    def _parts(self, slot: Slot) -> Parts:
        raise NotImplementedError

    def _piece(self, slot: Slot) -> Tensor | None:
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
            if (pieces := self._collect_to_read(self._needed_for(slot, order), what, agree)) is not None:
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
        slots, what = self._needed_for(slot, order), f"reading the gradient of {slot.name}"
        pieces = self._collect_to_read(slots, what, functools.partial(self.group.agree, what, key=hash(mask_of(slots))))
        assert pieces is not None
        self._finish_read(slot, order, pieces)

    def _needed_for(self, slot: Slot, order: float | None) -> list[Slot]:
        """Return the gradients that a read collects."""
        is_enough = order is None and slot.player in self._read_players and not self._is_adding
        return [slot] if is_enough else self._pending_of_same_player(slot)

    def _collect_to_read(self, slots: list[Slot], what: str, agree: Callable[[int], int | None]) -> Pieces | None:
        """Do `_collect`, but keep the norms. It drops them, as its other callers go on to change the gradients."""
        norms, self._norms = self._norms, {}
        try:
            return self._collect(slots, what, agree)
        finally:
            self._norms = {} if self._is_adding else norms

    def _finish_read(self, slot: Slot, order: float | None, pieces: Pieces) -> None:
        self._read_players.add(slot.player)
        if order is not None:
            norms = self.clipper(pieces).each_norm(order).unbind() if pieces else ()
            for other, norm in zip(pieces, norms, strict=True):
                self._norms.setdefault(other, {})[order] = norm
            return
        self._norms.pop(slot, None)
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


def _is_unreduced(parts: Parts) -> bool:
    return parts.local is not None or parts.replicas_differ
