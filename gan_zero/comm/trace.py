"""The order in which earlier passes gathered and reduced, which spares a pass that repeats one its agreements.

A pass is a run of steps, each a gather or a reduction, up to the next agreement on anything else. All ranks have taken
the same steps so far, so all expect the same one next. A rank takes the expected step without a word, and any other
only after an agreement. So no two ranks ever start different collectives: one that departs from the trace waits in an
agreement, where the others meet it at the end of the pass, or their watchers do if they are stuck before that.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from gan_zero.comm.errors import CollectiveError

STEPS = "steps"  # Their count, beside those of the rounds of agreement.
_ENTRIES_KEPT = 2**16


@dataclasses.dataclass(frozen=True)
class Step:
    stand_in: Callable[[Any], None]  # Given the key, it does a rank's part for the others. It also tells the kind.
    what: str
    key: Hashable
    foreign: int = 0  # How many other collectives were queued since the step before, where those don't block.
    is_predictable: bool = True  # From the step before it alone. Otherwise only from the whole pass so far.


class Trace:
    """Only `follow` and `call_off` may race, and the agreement's lock keeps those apart."""

    def __init__(self, counts: dict[str, int], count_foreign: Callable[[], int | None]) -> None:
        """`count_foreign` counts the collectives that are not steps, where a stray one would not block."""
        self._counts, self.count_foreign = counts, count_foreign
        counts[STEPS] = 0
        self._next: dict[Hashable, Step] = {}
        self._path = self._earlier_path = 0  # Hashes of the steps of this pass, and of the pass before.
        self._last: Step | None = None
        self._learnt: list[Hashable] = []
        self._foreign_at_last = 0
        self._has_failed = False
        self.is_waiting = False  # For a step's collective.
        self.listeners: list[weakref.WeakMethod[Callable[[], None]]] = []  # Told when the ranks have parted.
        self._called_off: tuple[int, CollectiveError | None] | None = None

    @property
    def steps(self) -> int:
        return self._counts[STEPS]

    @property
    def is_open(self) -> bool:
        return self._last is not None

    def foreign_since_last(self) -> int:
        return 0 if self._last is None else (self.count_foreign() or 0) - self._foreign_at_last

    def expected(self) -> Step | None:
        """The step that the other ranks may take without a word."""
        return next(filter(None, map(self._next.get, self._clues())), None) if self._path or self._has_failed else None

    def follow(self, accepts: Callable[[Step], bool]) -> Step | None:
        """Commit this rank to the expected step, if it accepts that."""
        if self._called_off or self._has_failed or (step := self.expected()) is None:
            return None
        if step.foreign != self.foreign_since_last() or not accepts(step):
            return None
        self.commit(step)
        return step

    def commit(self, step: Step) -> None:
        """To a step that was expected, or agreed on. `starting` must follow."""
        if len(self._next) > _ENTRIES_KEPT:
            self._next, self._learnt = {}, []
        for clue in self._clues()[: 3 if step.is_predictable else 2]:
            self._next[clue] = step
        if not step.is_predictable:
            self._learnt += self._clues()[:2]
        self._foreign_at_last = self.count_foreign() or 0
        self._counts[STEPS] += 1

    @contextlib.contextmanager
    def starting(self, step: Step) -> Iterator[None]:
        """Around the start of its collectives. If that fails, for lack of memory say, the step was not taken."""
        try:
            yield
        except BaseException:
            self._counts[STEPS] -= 1
            self._has_failed = True
            raise
        self._path, self._last = hash((self._path, step)), step

    def agreed(self, *, ends_pass: bool) -> None:
        if ends_pass or self._has_failed:
            self._earlier_path = self._path or self._earlier_path
            self._path, self._last, self._has_failed = 0, None, False

    def end_backward(self, *, was_mispredicted: bool) -> None:
        """On every rank. `was_mispredicted` if the reductions that were expected were not the ones that it needed."""
        for clue in self._learnt if was_mispredicted else ():
            self._next.pop(clue, None)
        self._learnt = []
        self.agreed(ends_pass=True)

    def call_off(self, steps: int, error: CollectiveError | None) -> None:
        """The ranks have parted, and the furthest has taken this many steps. `settle` must follow."""
        self._called_off = steps, error

    def settle(self) -> None:
        """On the thread that trains: take the steps that other ranks are waiting in, which keeps the group usable."""
        if self._called_off is None:
            return
        (steps, error), self._called_off = self._called_off, None
        while self.steps < steps:
            step = self.expected()
            assert step is not None
            self.commit(step)
            with self.starting(step):
                step.stand_in(step.key)
        self.agreed(ends_pass=True)
        for listener in self.listeners if error is not None else ():
            if (method := listener()) is not None:
                method()
        if error is not None:
            raise error

    def _clues(self) -> tuple[Hashable, ...]:
        """The most telling first. The last one foresees a loop, as in sampling, within a single pass."""
        return (self._earlier_path, self._path), self._path, self._last
