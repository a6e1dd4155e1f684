"""`Timeline`: cuts this rank's training into runs of phases, and keeps the latest of each.

A run lasts from the end of the one before it. In a loop without phases it ends with a step, and is named for that
step's player. Every moment of it is charged to one account, so nothing is counted twice.
"""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor

from gan_zero import activity
from gan_zero.activity import BACKWARD, FORWARD, STEP, Replay, Span
from gan_zero.memory.peaks import Peaks
from gan_zero.timing.clocks import EventClock, GraphEvents, HostClock, Run
from gan_zero.zero.observer import Observer

BETWEEN = "between"  # The account of the time outside phases and training steps.
SHARED_FORWARD = "shared_forward"
WARM_UPS = 3  # The first runs of a phase, which make the optimizer's state, compile, and capture a graph.
KEPT_RUNS = 24  # Of each phase. It is a multiple of the usual counts of accumulation.
_ALL_TIMED_FOR = 128  # Runs, after a phase has first appeared.
_RECENT_RUNS = 512  # Of all phases: those that tell how often each one runs.
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2  # Its multiples choose runs evenly, and in step with no schedule.


@dataclasses.dataclass
class History:
    """The latest runs of a phase. The untypical ones are reported only while there are no others."""

    runs: int = 0
    updates: int = 0
    last: Run = dataclasses.field(default_factory=lambda: Run(is_timed=False))
    typical: collections.deque[Run] = dataclasses.field(default_factory=lambda: collections.deque(maxlen=KEPT_RUNS))
    untypical: collections.deque[Run] = dataclasses.field(default_factory=lambda: collections.deque(maxlen=WARM_UPS))
    unread: collections.deque[Run] = dataclasses.field(default_factory=collections.deque)

    def file_finished(self) -> None:
        """Move the runs that the device has finished to where they are kept."""
        while self.unread and not self.unread[0].unread:
            run = self.unread.popleft()
            (self.typical if run.is_typical else self.untypical).append(run)


class Timeline(Observer, activity.Stopwatch):
    """Times the phases of one `GANZero`, and names them for profilers."""

    _run: Run

    def __init__(self, device: torch.device, peaks: Peaks) -> None:
        self._peaks = peaks
        self._clock = EventClock(device) if device.type == "cuda" else HostClock()
        self._histories: dict[str, History] = {}
        self.recent: collections.deque[str] = collections.deque(maxlen=_RECENT_RUNS)
        self._account: Hashable = BETWEEN
        self._in_phase = self._in_batch = self._is_closed = False
        self._graph: GraphEvents | None = None  # During a capture.
        self._ended, self._all_timed_until = 0, _ALL_TIMED_FOR
        self._restart()

    @property
    def most_updates(self) -> int:
        """The most updates that any one phase has made. It is the same on all ranks."""
        return max((history.updates for history in self._histories.values()), default=0)

    def histories(self) -> dict[str, History]:
        """Return each phase's history, as far as the device has got."""
        self._clock.read()
        for history in self._histories.values():
            history.file_finished()
        return self._histories

    # The methods of `Stopwatch`.

    def switch(self, account: Hashable) -> Hashable:
        before, self._account = self._account, account
        if account != before:
            self._charge(before)
        return before

    def count_sent(self, count: float) -> None:
        self._run.sent += count

    @contextlib.contextmanager
    def capturing(self, replay: Replay) -> Iterator[Replay]:
        graph = GraphEvents()

        def timed_replay() -> None:
            with graph.replaying(), Span("replay", graph):
                replay()

        self._graph, self._run.is_typical = graph, False
        try:
            graph.charge(None)
            yield timed_replay
            graph.charge(self._account)
        finally:
            self._graph = None

    # The methods of `Observer`.

    @contextlib.contextmanager
    def watching(self, phase: str) -> Iterator[None]:
        with self._running(f"phase.{phase}"):
            yield
        if self._run.backwards or self._run.steps:
            self._end(phase)
        else:  # Its loss was None, and it says nothing about the other runs.
            self._restart()

    @contextlib.contextmanager
    def watching_late_update(self, phase: str) -> Iterator[None]:
        history = self._histories.setdefault(phase, History())
        self._run, steps = history.last, history.last.steps
        self._run.is_timed = self._run.is_timed and self._clock.start()
        try:
            with self._running(f"phase.{phase}"):
                yield
        finally:
            history.updates += self._run.steps - steps
            self._restart(after_mark=self._run.is_timed)

    @contextlib.contextmanager
    def watching_shared_forward(self) -> Iterator[None]:
        with self._running(SHARED_FORWARD):
            yield
        self._end(SHARED_FORWARD)

    @contextlib.contextmanager
    def watching_batch(self) -> Iterator[None]:
        self._activate()
        self._in_batch = self._run.has_known_start = True
        try:
            with Span("training_step", FORWARD):
                yield
        finally:
            self._in_batch = False

    def watching_backward(self, loss: Tensor) -> Span:
        self._activate()
        self._run.backwards += 1
        self.note_gradients()
        return Span("backward", BACKWARD)

    @contextlib.contextmanager
    def watching_step(self, player: str) -> Iterator[None]:
        self._activate()
        with Span(f"step.{player}", STEP):
            yield
        self._run.steps += 1
        if not self._in_phase:
            self._end(player)

    def note_gradients(self) -> None:
        self._run.is_typical &= not self._peaks.is_measuring

    def note_pause(self) -> None:
        if self._account == BETWEEN and not self._run.backwards:
            self._restart()
        else:
            self._run.is_typical = False

    def close(self) -> None:
        self._is_closed = True
        if activity.current.stopwatch is self:
            activity.current.stopwatch = activity.Stopwatch()

    def _activate(self) -> None:
        if not self._is_closed:
            activity.current.stopwatch = self

    @contextlib.contextmanager
    def _running(self, name: str) -> Iterator[None]:
        self._activate()
        self._in_phase = self._run.has_known_start = True
        try:
            with Span(name, FORWARD):
                yield
        except BaseException:
            self._run.is_timed = False
            raise
        finally:
            self._in_phase = False

    def _charge(self, account: Hashable) -> None:
        if self._graph is not None:
            self._graph.charge(account)
        elif self._run.is_timed:
            self._clock.charge(self._run, account)

    def _end(self, phase: str) -> None:
        """File the current run under this phase, and begin the next."""
        if (history := self._histories.get(phase)) is None:
            history = self._histories[phase] = History()
            self._all_timed_until = self._ended + _ALL_TIMED_FOR
        run = history.last = self._run
        history.runs += 1
        history.updates += run.steps
        self._ended += 1
        self.recent.append(phase)
        if run.is_timed:
            run.is_typical &= history.runs > WARM_UPS
            history.unread.append(run)
            self.histories()
        self._restart(after_mark=run.is_timed)

    def _restart(self, *, after_mark: bool = False) -> None:
        """Begin a run. With `after_mark`, it begins at the clock's last mark."""
        is_timed = self._ended < self._all_timed_until or self._ended * _GOLDEN_RATIO % 1 < 1 / self._clock.period
        is_timed = is_timed and not self._is_closed and (after_mark or self._clock.start())
        self._run = Run(is_timed, has_known_start=self._in_batch)
