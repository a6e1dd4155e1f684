"""Gradients that every rank holds whole, in `p.grad`, as under plain data parallelism.

That is stage 0, any stage on one rank, and at every stage the parameters that are in no optimizer.
"""

import functools
import weakref
import zlib
from collections.abc import Callable, Container, Iterable, Sequence

import torch
from torch import Tensor

from gan_zero.comm import collectives
from gan_zero.comm.calls import Priority
from gan_zero.comm.errors import CollectiveError
from gan_zero.comm.group import Group
from gan_zero.comm.subgroups import Ranks
from gan_zero.torch_private import version_of
from gan_zero.zero.gradients import fp32_sums
from gan_zero.zero.gradients.bare_backward import Backward
from gan_zero.zero.gradients.clipping import Clipper
from gan_zero.zero.gradients.in_flight import GradientInFlight, is_in_flight
from gan_zero.zero.gradients.lone import ALONE, SCALED, LoneGradients
from gan_zero.zero.gradients.no_sync import NoSync
from gan_zero.zero.gradients.overlapped import Overlap
from gan_zero.zero.gradients.packing import pack_flat, unpack_flat
from gan_zero.zero.gradients.prediction import BackwardCount, DueGradients
from gan_zero.zero.gradients.scaling import apply_scale, unscale
from gan_zero.zero.gradients.storage import ConsumedGradient, GradientStorage, is_consumed
from gan_zero.zero.layout import HALF, Bucket, Slot, mask_of
from gan_zero.zero.observer import Observer
from gan_zero.zero.streams import BackwardStream, record_use
from gan_zero.zero.tensor import ShardedTensor, storage_of

# The gradients that a step or a clip works on: for each parameter that has one, this rank's elements, if it has any.
Pieces = dict[Slot, Tensor | None]
_TORCH_CLIPPING = Priority.TRAINING + 4  # Above that of any backward.


class Gradients:
    """Averages whole gradients over the ranks, by an all-reduce for each bucket."""

    def __init__(
        self,
        slots: Sequence[Slot],
        whole_buckets: list[Bucket],
        group: Group,
        device: torch.device,
        *,
        overlaps: bool = True,
    ) -> None:
        self._slots, self.group, self.device, self.observer = slots, group, device, Observer()
        self._whole_buckets = whole_buckets
        self.backwards = 0  # How many have begun.
        self.no_sync, self.lone = NoSync(), LoneGradients()
        self.stream = BackwardStream(device)
        self._whole = [slot for bucket in whole_buckets for slot in bucket.slots]
        self._summed = {slot: None for slot in self._whole if slot.player is not None and slot.param.dtype in HALF}
        self._has_fp16 = any(slot.player is not None and slot.param.dtype == torch.float16 for slot in slots)
        self._consumed: dict[Slot, ShardedTensor] = {}
        self._averaged: dict[Slot, tuple[weakref.ref[Tensor], int]] = {}
        # While autograd runs: the loss scale that `p.grad` carries, and the gradients that are set aside.
        self._scale: float | None = None
        self._earlier: dict[Slot, Tensor] = {}
        self._sent: list[tuple[Slot, GradientInFlight]] = []
        # The means that traced reductions gave for gradients that this rank did not send. See `send`.
        self._provisional_means: dict[Slot, GradientInFlight] = {}
        self._overlap = Overlap(self, slots, whole_buckets, always=False)
        self._due = DueGradients(whole_buckets if overlaps and group.size > 1 else [])

    @property
    def backward_counts(self) -> dict[str, BackwardCount]:
        return self._due.counts

    def backward(self, run: Callable[[], None], backward: Backward) -> None:
        """Run a backward, and average. Afterwards gradients are in true units again. Collective.

        If the other ranks turn out not to make it, its gradients stay on this rank, which must clear them.
        """
        overlap = self._overlap
        if overlap.backward is not None:  # It is part of one that is running.
            run()
            return
        self.backwards += 1
        self.lone.forget_cleared(except_for=backward.reached)
        self._prepare()
        is_last = True if self._is_sent_at_end(backward) else backward.is_last
        due, guessed = self._due.find(backward, is_last, self.no_sync)
        unaveraged = 0
        try:
            with overlap.watching(backward, due):
                self._run(run, backward.scale)
                self.no_sync.note_backward(backward.reached)
                averages = self._averages(backward)
                if averages or due or overlap.always:
                    unaveraged = overlap.close(self._unaveraged if averages else lambda: 0)
            self._end_backward(backward, unaveraged)
        except Exception as error:
            for _, storage in self._sent:
                storage.is_mean = False
            if self._averages(backward) or due or overlap.always:
                self.group.count_failed_backward(error)
            raise
        if backward.is_lone and not (averages or overlap.always):
            backward.is_lone = None  # It only tried to send early, and the step will do that.
        for count in () if backward.is_lone else guessed:
            count.since_update += 1
        self._note_end(backward)

    def finish_bare(self, backward: Backward) -> None:
        """Finish a backward that we did not run. Collective."""
        if backward.scale == 1:
            self.backward(lambda: None, backward)
        else:
            self.lone.forget_cleared(except_for=backward.reached)
            self.lone.add(self._slots_in(backward.reached), SCALED)

    def is_lone(self, backward: Backward) -> bool:
        """Return whether this rank has made a bare backward alone. Collective, and nothing is averaged."""
        self.agree(backward, "", 0)
        return bool(backward.is_lone)

    def collect(self, slots: Sequence[Slot], what: str, options: Sequence[str] = ()) -> Pieces:
        """Finish averaging these gradients, and return this rank's pieces. Collective.

        If the gradients are sharded, the ranks also check that they have the same `options`.
        """
        gradients = self._fresh(slots, what)
        self.lone.forget_cleared()
        union = int(self.lone.note_use())
        if self.group.size > 1:
            union = self.group.agree(what, union | mask_of(filter(self._is_unaveraged, slots)) << 1)
        if union & 1:
            self.lone.raise_on_all_ranks(self.group)
        if union:
            self._all_reduce(union >> 1)
            gradients = {slot: slot.param.grad for slot in slots}
        record_use(gradients.values(), self.device)  # The step frees them.
        return {slot: gradient for slot, gradient in gradients.items() if gradient is not None}

    def average_assigned(self, listed: Container[int]) -> None:
        """Average the gradients with these ids that the user has assigned or edited, before torch clips them.

        Collective, if there are any. A rank that calls it alone keeps its own.
        """
        found = (slot for slot in self._slots if id(slot.param.grad) in listed)
        present = {slot for slot in found if not slot.bit & self.no_sync.unsynced}
        if not (changed := mask_of(filter(self._is_unaveraged, present))):
            return
        width = len(self._slots)
        absent = (1 << width) - 1 - mask_of(present)
        union = self.group.try_agree("clipping assigned gradients", absent << width | changed, priority=_TORCH_CLIPPING)
        if union is None:
            return
        if slot := next((slot for slot in self._slots if slot.bit & union & union >> width), None):
            raise CollectiveError(
                f"Only some ranks have assigned a gradient to {slot.name}, so torch's clipping can't see its mean. "
                "Assign zeros on the others, or call `optimizer.clip_grad_norm_`."
            )
        self._all_reduce(union % (1 << width), self._all_buckets())

    def precise(self, pieces: Pieces) -> Pieces:
        """Return them with fp32 sums in place of half gradients. If you change those and don't step, call `edited`."""
        return pieces | {slot: fp32_sums.precise(g) for slot in self._summed if (g := pieces.get(slot)) is not None}

    def clipper(self, pieces: Pieces) -> Clipper:
        return Clipper([slot.param for slot in pieces], pieces.values(), self.device)

    def edited(self, pieces: Pieces) -> None:
        """Take in edits that all ranks have made alike, so that these gradients are not averaged again."""
        for slot, piece in pieces.items():
            if (gradient := slot.param.grad) is None or piece is None:
                continue
            if slot in self._summed and piece is not gradient:
                fp32_sums.assign(gradient, piece)
            if slot in self._averaged:
                self._averaged[slot] = weakref.ref(gradient), version_of(gradient)

    def consume(self, slots: Sequence[Slot], measured: Sequence[Slot], norms: Tensor | None) -> None:
        """Free these gradients after their step, and keep the `norms` of the `measured` ones for `p.grad.norm()`."""
        self.no_sync.note_step(slots)
        if slots:
            self._due.note_update(slots[0].player)
        places = {slot: place for place, slot in enumerate(measured)}
        for slot in slots:
            slot.param.grad = gradient = self.consumed(slot)
            storage = storage_of(gradient)
            storage.norms, storage.place = norms if slot in places else None, places.get(slot, 0)

    def consumed(self, slot: Slot, *, anew: bool = False) -> ShardedTensor:
        """Return what a step leaves in `p.grad`. It is made once, or `anew` for a parameter that was converted."""
        if anew or slot not in self._consumed:
            self._consumed[slot] = ConsumedGradient(slot, self).tensor(slot)
        return self._consumed[slot]

    def unconsumed(self, slots: Iterable[Slot]) -> list[Slot]:
        return [slot for slot in slots if not is_consumed(slot.param.grad)]

    def set_to_zero(self, slot: Slot) -> None:
        slot.param.grad = torch.zeros_like(slot.param)

    def discard(self) -> None:
        """Clear all gradients, after backwards that may have been cut short."""
        with self.stream.entered():
            self.finish_reductions()
        self.lone.forget_all()
        self._due.forget_backwards()
        for slot in self._slots:
            slot.param.grad = None

    def drop_accumulators(self) -> None:
        """Let go of any `AccumulateGrad` nodes that are kept between backwards."""
        self._overlap.drop_accumulators()

    def take_over(self, earlier: "Gradients") -> None:
        """Become the owner of the sharded gradients that are in `p.grad`."""
        earlier.drop_accumulators()
        self.no_sync, self.lone, self._due.counts = earlier.no_sync, earlier.lone, earlier.backward_counts
        for slot in self._slots:
            if isinstance(storage := storage_of(slot.param.grad), GradientStorage):
                storage.owner = weakref.ref(self)

    def close(self) -> None:
        self.drop_accumulators()
        self._sent.clear()
        self.lone.forget_all()
        for slot in self._slots:
            if isinstance(slot.param.grad, ShardedTensor):
                slot.param.grad = None
        self._consumed.clear()

    # The methods of `Reducer`, which the `Overlap` calls.

    def agree(self, backward: Backward, what: str, mask: int, *, in_pass: bool = False) -> int:
        """Make one of a backward's agreements. The first finds out whether it is lone, and all then return 0."""
        if backward.is_lone is not None:
            return 0 if backward.is_lone else self.group.agree(what, mask, in_pass=in_pass)
        # A backward looks more like training if it is in a phase, and then if it is ours.
        priority = Priority.TRAINING + 2 * bool(backward.players) + (not backward.is_bare)
        what = "ending a bare backward" if backward.is_bare else what
        key = zlib.crc32(repr((backward.key, backward.players)).encode())
        union = self.group.try_agree(what, mask, key=key, priority=priority, in_pass=in_pass)
        backward.is_lone = union is None
        return union or 0

    def has_unsent(self, slot: Slot) -> bool:
        """Return whether this rank has something for a reduction of this gradient."""
        return slot in self._earlier or self._local(slot) is not None

    def send(self, bucket: Bucket, own: int, provisional: int, *, is_due: bool, scale: float) -> int:
        """Begin to reduce a bucket. Returns the mask of the gradients that this rank has contributed.

        It sends the gradients in the mask `own`. It keeps the results for `provisional` apart: the trace expects those,
        but they count only if another rank contributes.
        """
        slots = [slot for slot in bucket.slots if slot.bit & own]
        for slot in slots:
            if is_in_flight(gradient := slot.param.grad):
                self.receive(slot, storage_of(gradient))
        if self._scale is not None:
            self._unscale_locals(slots, self._scale)
            self._add_earlier(slots)
        # The order of a sum depends on the place in the buffer, which must not depend on what the trace has learnt.
        gradients = {}
        for slot in bucket.slots:
            if slot.bit & own:
                gradients[slot] = _dense_gradient(slot)
            elif slot.bit & provisional and slot in self._provisional_means:
                gradients[slot] = self._provisional_means[slot].result()
            else:
                gradients[slot] = torch.zeros_like(slot.param)
        wait = self._start_all_reduce(self.group.shards, gradients, bucket.sent_as)
        for slot, gradient in gradients.items():
            self._sent.append((slot, storage := GradientInFlight(slot, self, gradient, wait)))
            if slot.bit & own:
                slot.param.grad = ShardedTensor.of(storage, gradient)
            elif slot.bit & provisional:
                self._provisional_means[slot] = storage
        return own

    def accept_provisional_sums(self, contributed: int) -> None:
        """Turn provisional results into gradients, for the parameters in this mask, to which some rank contributed."""
        if accepted := [slot for slot in self._provisional_means if slot.bit & contributed]:
            self.finish_reductions()
        for slot in accepted:
            mean = self._provisional_means[slot].result()
            if self._local(slot) is None:
                slot.param.grad, self._averaged[slot] = mean, (weakref.ref(mean), version_of(mean))
            else:
                fp32_sums.add_back(slot, mean)
        self._provisional_means.clear()

    def finish_reductions(self) -> None:
        """Wait for all that `send` has begun."""
        if self._sent:
            sent, self._sent = self._sent, []
            with self._overlap.waiting():
                for slot, storage in sent:
                    self._put_back(slot, storage)

    def receive(self, slot: Slot, storage: GradientInFlight) -> None:
        """Wait for one gradient that is needed before its backward has ended, and put it back in `p.grad`."""
        with self.stream.entered(), self._overlap.waiting():
            self._put_back(slot, storage)
        record_use([storage.whole], self.device)

    def _put_back(self, slot: Slot, storage: GradientInFlight) -> None:
        mean = storage.result()
        if storage_of(slot.param.grad) is storage:
            slot.param.grad = mean
            if self._scale is None and storage.is_mean:
                self._averaged[slot] = weakref.ref(mean), version_of(mean)
            else:  # It is this rank's contribution again, whatever autograd or a hook does with it.
                self._averaged.pop(slot, None)
                self._scale_locals([slot], self._scale or 1)

    # Backward.

    def _prepare(self) -> None:
        """Get the gradients so far ready for a backward that adds to them."""
        self._provisional_means.clear()
        if self._due.players:
            self.stream.begin()

    def _is_sent_at_end(self, backward: Backward) -> bool:
        """Return whether the players' gradients travel when this backward ends, even if another follows."""
        return backward.average_now

    def _run(self, run: Callable[[], None], scale: float) -> None:
        """Run autograd on gradients that carry the loss scale. Afterwards the whole ones are in true units."""
        self._earlier, self._scale = fp32_sums.set_aside(self._summed), scale
        try:
            self._scale_locals(self._slots, scale)
            run()
            self._unscale_locals(self._whole, scale)
        finally:
            self._scale = None
            self._add_earlier(list(self._earlier))

    def _add_earlier(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            if slot in self._earlier:
                fp32_sums.add_back(slot, self._earlier.pop(slot))

    def _averages(self, backward: Backward) -> bool:
        """Return whether `p.grad` must show the mean over the ranks after this backward."""
        return backward.average_now and self.group.size > 1 and not self.no_sync.covers(self._slots, backward.reached)

    def _unaveraged(self) -> int:
        """Return the mask of the gradients that a backward must average at its end."""
        mixed = (slot for slot in self._provisional_means if self.has_unsent(slot) or is_in_flight(slot.param.grad))
        return (mask_of(filter(self._is_unaveraged, self._whole)) | mask_of(mixed)) & ~self.no_sync.unsynced

    def _end_backward(self, backward: Backward, unaveraged: int) -> None:
        """Make `p.grad` show the mean over the ranks, for the gradients in a mask that they agreed on. Collective."""
        self._all_reduce(unaveraged)

    def _note_end(self, backward: Backward) -> None:
        """Keep track of the gradients that must be cleared, after a backward."""
        if backward.is_lone:
            self.lone.add(self._slots_in(backward.reached), ALONE)
        else:
            self.lone.note_use()

    def _slots_in(self, mask: int) -> list[Slot]:
        return [slot for slot in self._slots if slot.bit & mask]

    def _all_buckets(self) -> list[Bucket]:
        return self._whole_buckets

    def _local(self, slot: Slot) -> Tensor | None:
        """Return this rank's own gradient, if it has one that has not been reduced."""
        return None if is_consumed(gradient := slot.param.grad) or is_in_flight(gradient) else gradient

    def _locals(self, slots: Iterable[Slot]) -> dict[Slot, Tensor]:
        """Return the tensors that a backward may add to."""
        found = ((slot, self._local(slot)) for slot in slots if slot.param.requires_grad)
        return {slot: gradient for slot, gradient in found if gradient is not None}

    def _scale_locals(self, slots: Iterable[Slot], scale: float) -> None:
        if scale != 1:
            apply_scale(self._locals(slots).values(), scale)

    def _unscale_locals(self, slots: Iterable[Slot], scale: float) -> None:
        """Divide by the loss scale. An fp16 gradient is widened first, or its small elements would underflow."""
        if scale == 1 and not self._has_fp16:
            return
        with torch.no_grad():
            found = self._locals(slots)
            totals = {s: g.float() for s, g in found.items() if s in self._summed and g.dtype == torch.float16}
            unscale([gradient.detach() for gradient in (found | totals).values()], scale)
            for slot, total in totals.items():
                require_dense(slot, total)
                fp32_sums.assign(found[slot], total)

    def _fresh(self, slots: Sequence[Slot], what: str) -> Pieces:
        """Return `p.grad` of each, or raise if a step has consumed one."""
        gradients: Pieces = {slot: slot.param.grad for slot in slots}
        for slot, gradient in gradients.items():
            if is_consumed(gradient):
                raise RuntimeError(
                    f"While {what}: the gradient of {slot.name} was consumed by the last step and has not been cleared "
                    "since, so it can't be added to or applied again. Call `optimizer.zero_grad()` between steps."
                )
        return gradients

    def _is_unaveraged(self, slot: Slot) -> bool:
        gradient = slot.param.grad
        if gradient is None or is_consumed(gradient):
            return False
        if is_in_flight(gradient):
            return not storage_of(gradient).is_mean
        reference, version = self._averaged.get(slot, (None, None))
        return reference is None or reference() is not gradient or version != version_of(gradient)

    def _all_reduce(self, mask: int, buckets: list[Bucket] | None = None) -> None:
        """Average these gradients in `p.grad`. A parameter that one rank has reached gets a gradient on all."""
        if self._sent:  # A backward has failed.
            self.finish_reductions()
        started = []
        for bucket in self._whole_buckets if buckets is None else buckets:
            if bucket.mask & mask:
                gradients = {slot: _dense_gradient(slot) for slot in bucket.slots if slot.bit & mask}
                started.append((self._start_all_reduce(self.group, gradients, bucket.sent_as), gradients))
        for wait, gradients in started:
            wait()
            for slot, gradient in gradients.items():
                self._averaged[slot] = weakref.ref(gradient), version_of(gradient)

    def _start_all_reduce(self, ranks: Ranks, gradients: dict[Slot, Tensor], dtype: torch.dtype) -> Callable[[], None]:
        """Begin to average these gradients in place. The returned function waits for that."""
        flat = pack_flat(gradients, summed := self._summed, dtype, self.device).div_(self.group.size)
        work = collectives.start_all_reduce(ranks, flat)

        @functools.cache
        def wait() -> None:
            work.wait()
            unpack_flat(gradients, summed, flat)

        return wait


def _dense_gradient(slot: Slot) -> Tensor:
    gradient = slot.param.grad
    if gradient is None or is_consumed(gradient):
        gradient = slot.param.grad = torch.zeros_like(slot.param)
    require_dense(slot, gradient)
    return gradient


def require_dense(slot: Slot, gradient: Tensor) -> None:
    if gradient.layout != torch.strided:
        raise RuntimeError(f"{slot.name} has a sparse gradient, which can't be sharded. Build it with `sparse=False`.")
