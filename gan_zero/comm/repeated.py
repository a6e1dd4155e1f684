"""Collectives that each pass repeats: gathers and reductions. See `trace` for when they need no agreement."""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from gan_zero.comm.calls import Call
from gan_zero.comm.errors import CollectiveError, is_lost_connection, is_timeout
from gan_zero.comm.group import Group
from gan_zero.comm.reads import Reads
from gan_zero.comm.trace import TRACED, TracedCollective

_FOR_SOME = "gathering weights for some of the ranks"
RUNNING = 1  # The bit of a mask for `negotiating` which says that this rank's backward has not ended.


class Repeated:
    """One owner's collectives of one kind."""

    def __init__(self, group: Group, replay: Callable[[Any], None]) -> None:
        """`replay` is a method that runs the collectives of a given key, and discards their results.

        A rank calls it to take part in collectives that only other ranks need.
        """
        method = weakref.WeakMethod(replay)
        self._group = group
        self._replay: Callable[[Any], None] = lambda key: None if (found := method()) is None else found(key)
        self._trace = group.connect().main.trace if group.size > 1 else None
        if self._trace is not None:
            self._trace.resume()

    @contextlib.contextmanager
    def waiting(self, what: str) -> Iterator[None]:
        """A context around the wait for one of these collectives. It names a lost rank, which gloo reports there."""
        if self._group.size == 1:
            yield
            return
        agreement = self._group.connect().main
        agreement.trace.is_waiting = True
        try:
            yield
        except RuntimeError as error:
            if isinstance(error, CollectiveError) or not (is_lost_connection(error) or is_timeout(error)):
                raise
            raise agreement.lost(error, Call(what), TRACED) from error
        finally:
            agreement.trace.is_waiting = False


class Gathers(Repeated):
    """Gathers, which some ranks may also make without the others. See `reads`."""

    def __init__(self, group: Group, replay: Callable[[Any], None], reconcile: Callable[[], None]) -> None:
        super().__init__(group, replay)
        self.reads = Reads(group, self._prepare, reconcile)

    @property
    def is_confirmed(self) -> bool:
        """Whether an agreement has shown that all ranks have started the gathers that this one has."""
        return self._trace is None or self._trace.confirmed == self._trace.traced

    def common_pass(self, key: Hashable) -> contextlib.AbstractContextManager[None]:
        """Return `Trace.common_pass`. What follows it is another pass, which one rank may make alone."""
        return contextlib.nullcontext() if self._trace is None else self._trace.common_pass(key)

    @contextlib.contextmanager
    def announcing(self, what: str, key: Hashable, *, is_training: bool) -> Iterator[None]:
        """A context for starting the gather of this key, once all ranks are known to take part."""
        if self._group.size == 1:
            yield
            return
        agreement = self._group.connect().main
        collective = agreement.follow(lambda each: each.replay is self._replay and each.key == key)
        if collective is None:
            is_shared = self.reads.ask(what, key, is_training=is_training)
            collective = self._commit(what if is_shared else _FOR_SOME, key)
        with agreement.trace.starting(collective):
            yield

    def _commit(self, what: str, key: Hashable) -> TracedCollective:
        trace = self._group.connect().main.trace
        trace.commit(found := TracedCollective(self._replay, what, key, trace.others_since_last()))
        return found

    def _prepare(self, key: Hashable) -> Callable[[], None]:
        def serve() -> None:
            collective = self._commit(_FOR_SOME, key)
            with self._group.connect().main.trace.starting(collective), self.waiting(_FOR_SOME):
                self._replay(key)

        return serve


class Reductions(Repeated):
    """Reductions during backward, of whatever any rank has ready."""

    @contextlib.contextmanager
    def negotiating(self, what: str, mask: int, agree: Callable[[], int]) -> Iterator[tuple[int, bool]]:
        """A context for starting the collectives that any rank asks for. Yields a mask, and whether it was agreed.

        The mask is the union of all ranks' masks, or else the one that the trace expects. The last of a backward, in
        which no rank has set `RUNNING`, is never taken from the trace. Call `end_backward` after that one.
        `agree` makes an agreement on the mask within the pass.
        """
        if self._group.size == 1:
            yield mask, True
            return
        agreement = self._group.connect().main
        collective = followed = agreement.follow(lambda each: each.replay is self._replay)
        if collective is None:
            if not (union := agree()) & RUNNING:
                yield union, True
                return
            others = agreement.trace.others_since_last()
            collective = TracedCollective(self._replay, what, union, others, is_reduction=True)
            agreement.trace.commit(collective)
        assert isinstance(collective.key, int)
        with agreement.trace.starting(collective):
            yield collective.key, followed is None

    def end_backward(self, *, was_mispredicted: bool) -> None:
        """End the pass, on every rank. If it `was_mispredicted`, the next that begins like it is negotiated afresh."""
        if self._group.size > 1:
            self._group.connect().main.trace.end_backward(was_mispredicted=was_mispredicted)
