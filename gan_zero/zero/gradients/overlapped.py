"""Reducing each bucket as soon as backward has filled it.

Stages 2 and 3 do so in every backward, so whole gradients never pile up. All other traffic waits until a gradient is
*due*, as it is in the last backward before its update: that of stages 0 and 1, and that between replicas.

Before each reduction the ranks exchange which buckets they want reduced, and all reduce the union. A rank that has
finished goes on answering until all have. So ranks may reach different parameters, in any order, and a parameter may
receive its gradient several times, as it does under reentrant checkpointing.

At stages 0 and 1 the ranks first compare which parameters they will reach, and a bucket in which they differ is not
due. Then all exchange at the same places, whatever collectives of the user's lie between, and no sum is split in two.

A backward that repeats an earlier one makes that one's reductions instead, with no exchange. Each rank sends what it
has. The closing exchange then says which parameters any rank has reached, and which buckets are still to be reduced.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from gan_zero import torch_private
from gan_zero.comm.group import Group
from gan_zero.comm.repeated import RUNNING, Reductions
from gan_zero.uncompiled import uncompiled
from gan_zero.zero.gradients.bare_backward import Backward, has_users_hook
from gan_zero.zero.gradients.no_sync import NoSync
from gan_zero.zero.gradients.storage import is_consumed
from gan_zero.zero.layout import Bucket, Slot, mask_of
from gan_zero.zero.streams import BackwardStream

_WHAT = "reducing gradients in backward"
# The flags beside `RUNNING`. One says that the trace foresaw other reductions than needed. The other says that a user's
# hook may look at the gradients, which must then stay where they are, if the stage allows.
_MISPREDICTED, _HOOKED, _FLAGS = 2, 4, 3


class Reducer(Protocol):
    """What `Overlap` asks of the `Gradients` that own it."""

    group: Group
    stream: BackwardStream
    no_sync: NoSync

    def agree(self, backward: Backward, what: str, mask: int, *, in_pass: bool = False) -> int: ...

    def has_unsent(self, slot: Slot) -> bool: ...

    def send(self, bucket: Bucket, own: int, provisional: int, *, is_due: bool, scale: float) -> int: ...

    def accept_provisional_sums(self, contributed: int) -> None: ...

    def finish_reductions(self) -> None: ...


class _Message(NamedTuple):
    """What a rank says before a reduction. The first two masks have a bit for each bucket, the others for each slot."""

    flags: int
    buckets: int  # Those that it wants reduced.
    due: int  # Those of them that are due.
    unreduced: int  # The gradients that it has yet to send.
    contributed: int = 0  # At the end: those that it has sent to a traced reduction.
    unaveraged: int = 0  # At the end: those that the backward must average, whether or not they are due.
    expected: int = 0  # At the start: the due gradients that its backward will produce,
    unexpected: int = 0  # and the other due ones.


class Overlap:
    """Decides when each of these buckets is reduced. With `always`, a bucket need not be due."""

    def __init__(self, reducer: Reducer, slots: Sequence[Slot], buckets: list[Bucket], *, always: bool) -> None:
        self._reducer: Reducer = weakref.proxy(reducer)
        self._buckets, self.always = buckets, always
        self._places = {slot.bit: (slot, index) for index, bucket in enumerate(buckets) for slot in bucket.slots}
        self._widths = (_FLAGS, len(buckets), len(buckets), *[len(slots)] * 5)  # Of a message's parts.
        self._reductions = Reductions(reducer.group, self._replay)
        self._accumulators: dict[Slot, Any] = {}
        self._refilled: set[int] = set()  # The buckets that any backward has filled more than once.
        # A bucket that filled last in an earlier backward is not reduced as soon as it fills. It waits for the message
        # that closes the backward, which would come right after its own anyway.
        self._last_buckets: set[int] = set()
        self.backward: Backward | None = None  # The one that is being reduced.
        self._begin(0)

    def _begin(self, due: int) -> None:
        self._due = due
        self._unreduced = 0  # The mask of the gradients that have arrived, and have not been sent.
        self.contributed = 0  # The mask of those that this rank has sent to a traced reduction.
        self._awaited: dict[int, int] = {}  # By a bucket's index: the mask of the gradients that it still lacks.
        self._filled: set[int] = set()
        self._latest: int | None = None
        self._flags = 0
        self._task: int | None = None  # Autograd's id of the outermost backward.
        self._is_nested = False  # Whether a backward inside that has filled a gradient, and so may again.

    @contextlib.contextmanager
    def watching(self, backward: Backward, due: int) -> Iterator[None]:
        """A context around a backward, in which the gradients in this mask are due. Call `close` before it ends."""
        self._begin(due)
        self.backward, handle = backward, None
        if backward.is_bare and self.always:
            reached = (slot for slot, _ in self._places.values() if slot.bit & backward.reached)
            self._unreduced = mask_of(filter(self._reducer.has_unsent, reached))
        elif due or self.always:
            backward.on_arrival = self._arrive
        if due and not self.always and any(has_users_hook(s) for s, _ in self._places.values() if s.bit & due):
            self._flags = _HOOKED
        if due and backward.loss is not None and backward.loss.requires_grad:
            handle = backward.loss.register_hook(self._open)
        try:
            yield
        finally:
            self.backward = backward.on_arrival = None
            if handle is not None:
                handle.remove()

    def close(self, unaveraged: Callable[[], int]) -> int:
        """Reduce what is left. Returns the union of the ranks' `unaveraged` masks, less what it sends. Collective."""
        if self._latest is not None:
            self._last_buckets = self._last_buckets - self._filled | {self._latest}
        while True:
            left = [index for index, bucket in enumerate(self._buckets) if bucket.mask & self._unreduced]
            if (rest := self._negotiate(self._message(left, unaveraged))) is not None:
                self._reducer.finish_reductions()
                return rest

    def waiting(self) -> contextlib.AbstractContextManager[None]:
        """Return the context for a wait for any of these reductions."""
        return self._reductions.waiting(_WHAT)

    def drop_accumulators(self) -> None:
        self._accumulators.clear()

    @uncompiled
    def _open(self, _: Tensor) -> None:
        """Note that autograd has started, and at stages 0 and 1 compare the ranks' graphs."""
        if self._task is not None:
            return
        self._task = torch_private.current_backward()
        if not self.always:
            with contextlib.suppress(RuntimeError):  # Torch refuses to tell in `autograd.grad`, which fills nothing.
                self._awaited = {i: self._expected(i) for i, each in enumerate(self._buckets) if each.mask & self._due}
            expected = sum(self._awaited.values())
            self._negotiate(_Message(self._flags | RUNNING, 0, 0, 0, 0, 0, expected, self._due & ~expected))

    def _arrive(self, bit: int) -> None:
        """Note that autograd has filled a parameter's gradient, and reduce its bucket if that is now complete."""
        if not (self.always or bit & self._due) or bit not in self._places:
            return
        slot, index = self._places[bit]
        if is_consumed(slot.param.grad):
            return
        self._unreduced |= bit
        self._reducer.stream.note_writer()
        if self._due and torch_private.current_backward() != self._task:
            self._is_nested = True
        if self._is_nested and not self.always:
            return
        if index not in self._awaited:
            if index in self._filled:
                self._refilled.add(index)
            self._awaited[index] = self._expected(index)
        self._awaited[index] &= ~bit
        if not self._awaited[index]:
            del self._awaited[index]
            self._filled.add(index)
            self._latest = index
            if index not in self._last_buckets:
                with self._reducer.stream.entered(wait=False):
                    self._negotiate(self._message([index], None))

    def _expected(self, index: int) -> int:
        return mask_of(slot for slot in self._buckets[index].slots if self._is_expected(slot, index))

    def _is_expected(self, slot: Slot, index: int) -> bool:
        """Return whether the running backward may yet give this parameter a gradient."""
        if not slot.param.requires_grad or is_consumed(slot.param.grad):
            return False
        if index in self._refilled:  # It is filled by nested backwards, which can't be asked ahead.
            return True
        if slot not in self._accumulators:
            with torch_private.without_subclasses():
                self._accumulators[slot] = get_gradient_edge(slot.param).node
        return torch_private.will_engine_execute_node(self._accumulators[slot])

    def _negotiate(self, own: _Message) -> int | None:
        """Reduce the buckets that any rank asks for. Returns what `close` does once all have ended, or else `None`."""
        backward, reducer = self.backward, self._reducer
        assert backward is not None
        if backward.is_lone:
            return 0
        packed = self._pack(own)
        agree = functools.partial(reducer.agree, backward, _WHAT, packed, in_pass=True)
        with self._reductions.negotiating(_WHAT, packed, agree) as (found, is_agreed):
            union = self._unpack(found)
            if is_last := not union.flags & RUNNING:
                reducer.accept_provisional_sums(union.contributed)
            chosen = sent = 0
            for bucket, is_due in self._chosen(union):
                mask = bucket.mask & union.unreduced
                given = mask if is_agreed else mask & self._unreduced
                given = reducer.send(bucket, given, mask & ~given, is_due=is_due, scale=backward.scale)
                self.contributed |= 0 if is_agreed else given
                chosen, sent = chosen | bucket.mask, sent | mask
        self._unreduced &= ~sent
        if union.flags & _HOOKED:
            self._due = self._unreduced = 0
        if differing := union.expected & union.unexpected:
            self._due &= ~sum(bucket.mask for bucket in self._buckets if bucket.mask & differing)
        if not is_agreed and (union.buckets != own.buckets or union.due != own.due or chosen & self._unreduced):
            self._flags |= _MISPREDICTED
        if not is_last:
            return None
        if not backward.is_lone:
            self._reductions.end_backward(was_mispredicted=bool(union.flags & _MISPREDICTED))
        return union.unaveraged & ~sent

    def _message(self, indices: list[int], unaveraged: Callable[[], int] | None) -> _Message:
        """Ask for these buckets. One that is due takes along what earlier backwards have left in it.

        A rank whose backward has ended gives `unaveraged`.
        """
        assert self.backward is not None
        due, reached = 0, self.backward.reached
        for index in indices if unaveraged or not self._is_nested else ():
            if (bucket := self._buckets[index]).mask & self._due:
                due |= 1 << index
                others = bucket.mask & self._due & ~self._unreduced & ~self._reducer.no_sync.still_unsynced(reached)
                trainable = (slot for slot in bucket.slots if slot.bit & others and slot.param.requires_grad)
                self._unreduced |= mask_of(filter(self._reducer.has_unsent, trainable))
        buckets = sum(1 << index for index in indices)
        if unaveraged is None:
            return _Message(self._flags | RUNNING, buckets, due, self._unreduced)
        return _Message(self._flags, buckets, due, self._unreduced, self.contributed, unaveraged())

    def _pack(self, message: _Message) -> int:
        packed = 0
        for part, width in zip(reversed(message), reversed(self._widths), strict=True):
            packed = packed << width | part
        return packed

    def _unpack(self, packed: int) -> _Message:
        parts = []
        for width in self._widths:
            parts.append(packed & (1 << width) - 1)
            packed >>= width
        return _Message(*parts)

    def _chosen(self, union: _Message) -> list[tuple[Bucket, bool]]:
        """Return the buckets that are to be reduced, each with whether it is due."""
        indices = () if union.flags & _HOOKED else reversed(range(union.buckets.bit_length()))
        return [(self._buckets[index], bool(union.due >> index & 1)) for index in indices if union.buckets >> index & 1]

    def _replay(self, packed: int) -> None:
        """Send zeros to reductions that the other ranks have started."""
        for bucket, is_due in self._chosen(self._unpack(packed)):
            self._reducer.send(bucket, 0, 0, is_due=is_due, scale=1.0)
        self._reducer.finish_reductions()
