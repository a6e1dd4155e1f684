"""Collectives that each pass repeats: gathers and reductions. See `trace` for when they need no agreement."""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from gan_zero.comm.calls import Call
from gan_zero.comm.errors import CollectiveError, is_lost_connection, is_timeout
from gan_zero.comm.group import Group
from gan_zero.comm.trace import STEPS, Step


class Repeated:
    """One owner's collectives of one kind. Start them inside `announcing` or `negotiating`, which are collective."""

    def __init__(self, group: Group, stand_in: Callable[[Any], None]) -> None:
        """`stand_in` is a method. Given a key, it starts and ends the same collectives, and changes nothing here."""
        method = weakref.WeakMethod(stand_in)
        self._group = group
        self._stand_in: Callable[[Any], None] = lambda key: None if (found := method()) is None else found(key)

    @contextlib.contextmanager
    def announcing(self, what: str, key: Hashable) -> Iterator[None]:
        """All ranks must be about to do the same. `key` holds only integers."""
        if self._group.size == 1:
            yield
            return
        agreement = self._group.connect().main
        step = agreement.follow(lambda step: step.stand_in is self._stand_in and step.key == key)
        if step is None:
            self._group.agree(what, key=hash(key), in_pass=True)
            agreement.trace.commit(step := Step(self._stand_in, what, key, agreement.trace.foreign_since_last()))
        with agreement.trace.starting(step):
            yield

    @contextlib.contextmanager
    def negotiating(self, what: str, mask: int) -> Iterator[tuple[int, bool]]:
        """Yields what all ranks will do, and whether that was agreed: the union of their masks, or an earlier pass's.

        A union that lacks bit 0 is always an agreed one. Call `end_backward` after it.
        """
        if self._group.size == 1:
            yield mask, True
            return
        agreement = self._group.connect().main
        step = followed = agreement.follow(lambda step: step.stand_in is self._stand_in)
        if step is None:
            if not (union := self._group.agree(what, mask, in_pass=True)) & 1:
                yield union, True
                return
            step = Step(self._stand_in, what, union, agreement.trace.foreign_since_last(), is_predictable=False)
            agreement.trace.commit(step)
        assert isinstance(step.key, int)
        with agreement.trace.starting(step):
            yield step.key, followed is None

    def end_backward(self, *, was_mispredicted: bool) -> None:
        """On every rank. After one that `was_mispredicted`, the next that begins like it is negotiated afresh."""
        if self._group.size > 1:
            self._group.connect().main.trace.end_backward(was_mispredicted=was_mispredicted)

    @contextlib.contextmanager
    def waiting(self, what: str) -> Iterator[None]:
        """Around the wait for one, which is where a lost rank shows under gloo."""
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
            raise agreement.lost(error, Call(what), STEPS) from error
        finally:
            agreement.trace.is_waiting = False
