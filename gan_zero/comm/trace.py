"""The order in which earlier passes gathered and reduced, which spares a pass that repeats one its agreements.

A pass is a run of gathers and reductions, up to the next agreement on anything else. All ranks have started the same
ones so far, so all expect the same one next. A rank starts the expected one with no message, and any other only after
an agreement. So no two ranks ever start different collectives: one that departs from the trace waits in an agreement,
where the others meet it at the end of the pass, or their watchers do if they are stuck before that.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from gan_zero.comm.errors import CollectiveError

TRACED = "traced"  # The key of their count in a heartbeat, which also counts the rounds of agreement.
_ENTRIES_KEPT = 2**16


@dataclasses.dataclass(frozen=True)
class TracedCollective:
    """One gather or reduction of a pass."""

    replay: Callable[[Any], None]  # See `Repeated`. It also tells one kind of collective from another.
    what: str
    key: Hashable
    # How many untraced collectives, such as the user's, were queued since the previous traced one. Only NCCL counts.
    others: int = 0
    # The previous collective is enough to predict a gather. For a reduction, the whole pass so far must match.
    is_reduction: bool = False


class Trace:
    """Records the collectives of each pass, and predicts the next. All ranks hold the same record.

    Only `follow` and `request_resync` may run on different threads at once, and the agreement's lock keeps those apart.
    """

    def __init__(self, counts: dict[str, int], count_others: Callable[[], int | None]) -> None:
        """`count_others` counts the untraced collectives. It gives `None` if a stray one would block."""
        self._counts, self.count_others = counts, count_others
        counts[TRACED] = 0
        self._next: dict[Hashable, TracedCollective] = {}
        self._path = self._earlier_path = 0  # Hashes of the collectives of this pass, and of the pass before.
        self._last: TracedCollective | None = None
        self._learnt: list[Hashable] = []  # The contexts under which this backward has recorded reductions.
        self._others_at_last = 0
        self._has_failed = False  # Whether this pass was cut short, so the next collective needs an agreement.
        self.failed_backwards: list[str] = []  # Their errors, since the last agreement.
        self.is_waiting = False  # For a traced collective.
        self.last_reduction = 0  # The value of `traced` after the latest.
        self.confirmed = 0  # Its value at the latest agreement that all ranks have made.
        self._is_reducing = False  # Whether all ranks are known to be in this backward.
        self.history = 0  # A hash of the changes that `Reads.note` was given. Every agreement compares it.
        self._suspended_for = 0  # How many backwards must end before the trace is followed again.
        self._resync: tuple[int, CollectiveError | None] | None = None

    @property
    def traced(self) -> int:
        """How many traced collectives this rank has started, in all passes."""
        return self._counts[TRACED]

    @property
    def is_open(self) -> bool:
        """Whether a pass is under way."""
        return self._last is not None

    def others_since_last(self) -> int:
        """Return how many untraced collectives have been queued since the last traced one of this pass."""
        return 0 if self._last is None else (self.count_others() or 0) - self._others_at_last

    def expected(self) -> TracedCollective | None:
        """The collective that the other ranks may start with no agreement."""
        return (
            next(filter(None, map(self._next.get, self._contexts())), None) if self._path or self._has_failed else None
        )

    def follow(self, accepts: Callable[[TracedCollective], bool]) -> TracedCollective | None:
        """Commit this rank to the expected collective, if it accepts that."""
        if self._resync or self._has_failed or self._suspended_for or (collective := self.expected()) is None:
            return None
        # A rank that is reading alone can't take part in a reduction, so the first of a backward needs an agreement.
        if collective.is_reduction and not self._is_reducing:
            return None
        if collective.others != self.others_since_last() or not accepts(collective):
            return None
        self.commit(collective)
        return collective

    def commit(self, collective: TracedCollective) -> None:
        """Count and record a collective that was expected, or agreed on. `starting` must follow."""
        if len(self._next) > _ENTRIES_KEPT:
            self._next, self._learnt = {}, []
        for context in self._contexts()[: 2 if collective.is_reduction else 3]:
            self._next[context] = collective
        self._others_at_last = self.count_others() or 0
        self._counts[TRACED] += 1
        if collective.is_reduction:
            self._learnt += self._contexts()[:2]
            self.last_reduction, self._is_reducing = self.traced, True

    @contextlib.contextmanager
    def starting(self, collective: TracedCollective) -> Iterator[None]:
        """A context around the start of a collective. If that raises, it counts as not started."""
        try:
            yield
        except BaseException:
            self._counts[TRACED] -= 1
            self._has_failed = True
            raise
        self._path, self._last = hash((self._path, collective)), collective

    @contextlib.contextmanager
    def common_pass(self, key: Hashable) -> Iterator[None]:
        """A context for a pass that all ranks are known to make, which therefore opens with no agreement."""
        self._end_pass()
        self._path = hash((key,))
        yield
        self._end_pass()

    def note(self, change: int | tuple[int, ...]) -> None:
        """Add a change to the `history`."""
        self.history = hash((self.history, change))

    def suspend(self, backwards: int) -> None:
        """Have every collective wait for an agreement, until that many backwards have ended."""
        self._suspended_for = max(self._suspended_for, backwards)

    def resume(self) -> None:
        """Undo `suspend`, for a new model."""
        self._suspended_for = 0

    def fail_backward(self, error: str) -> None:
        """Count a backward that has raised, and follow the trace no further until the ranks have compared counts."""
        self.failed_backwards.append(error)
        self._has_failed = True

    def confirm(self, *, ends_pass: bool) -> None:
        """Note that an agreement has found all ranks at the same place, after equally many failed backwards."""
        self.failed_backwards, self.confirmed = [], self.traced
        if ends_pass or self._has_failed:
            self._end_pass()

    def end_backward(self, *, was_mispredicted: bool) -> None:
        """End the pass. If it needed other reductions than the expected ones, forget those."""
        for context in self._learnt if was_mispredicted else ():
            self._next.pop(context, None)
        self._learnt, self._suspended_for = [], max(self._suspended_for - 1, 0)
        self._end_pass()

    def request_resync(self, traced: int, error: CollectiveError | None) -> None:
        """Have the next `resync` catch up with the furthest rank, which has started `traced`, and raise any error."""
        self._resync = traced, error

    def resync(self) -> None:
        """If that was requested, replay the collectives that other ranks are waiting in, which keeps the group usable.

        Only the thread that trains may call this.
        """
        if self._resync is None:
            return
        (traced, error), self._resync = self._resync, None
        while self.traced < traced:
            collective = self.expected()
            assert collective is not None
            self.commit(collective)
            with self.starting(collective):
                collective.replay(collective.key)
        self._end_pass()
        if error is not None:
            self.failed_backwards = []
            raise error

    def _end_pass(self) -> None:
        self._earlier_path = self._path or self._earlier_path
        self._path, self._last, self._has_failed, self._is_reducing = 0, None, False, False

    def _contexts(self) -> tuple[Hashable, ...]:
        """The keys that predict what comes next, the most specific first. The last predicts a loop within one pass."""
        return (self._earlier_path, self._path), self._path, self._last
