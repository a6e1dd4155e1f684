"""Clocks, which charge the time from one mark to the next to an account: the host's, and a GPU's."""

import collections
import contextlib
import dataclasses
import itertools
import time
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from gan_zero.activity import BACKWARD

_READ_FROM = 512  # So many unread events are read within a run, as far as the GPU has got.
_MOST_UNREAD = 4096


@dataclasses.dataclass(eq=False)
class Run:
    """One run of a phase on this rank, with the time since the run before it."""

    is_timed: bool = True
    seconds: dict[Hashable, float] = dataclasses.field(default_factory=lambda: collections.defaultdict(float))
    sent: float = 0
    backwards: int = 0
    steps: int = 0
    is_typical: bool = True  # False during the warm-up, and if a save or a measurement has slowed it down.
    has_known_start: bool = False  # Otherwise its forward is whatever came since the last step.
    unread: int = 0  # Its marks that a GPU has yet to pass.


class HostClock:
    """Times the host."""

    period = 1  # Once a phase has been timed for a while, one run in this many is.

    def __init__(self) -> None:
        self._since = time.perf_counter()

    def start(self) -> bool:
        """Make a mark, and charge the time before it to nothing. Returns whether that was possible."""
        self._since = time.perf_counter()
        return True

    def charge(self, run: Run, account: Hashable) -> None:
        """Make a mark, and charge the time since the last one."""
        since, self._since = self._since, time.perf_counter()
        run.seconds[account] += self._since - since

    def read(self) -> None:
        """Add to the runs whatever has become known, without waiting."""


class EventClock(HostClock):
    """Times a GPU, by events on the current stream, which are read once it has passed them.

    So a wait of the host's counts only as far as it leaves the GPU idle, and a collective only as far as the stream
    waits for it.
    """

    period = 8  # An event costs the host several microseconds.

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._unread: collections.deque[tuple[Any, Run | None, Hashable]] = collections.deque()
        self._last_read: Any = None
        self._spare: list[Any] = []

    def start(self) -> bool:
        return self._mark(None, None)

    def charge(self, run: Run, account: Hashable) -> None:
        if self._mark(run, account):
            run.unread += 1
        else:
            run.is_timed = False

    def read(self) -> None:
        if not self._unread or torch.cuda.is_current_stream_capturing():
            return
        while self._unread and self._unread[0][0].query():
            event, run, account = self._unread.popleft()
            seconds = 0.0 if self._last_read is None else self._last_read.elapsed_time(event) / 1000
            if run is not None:
                run.seconds[account] += max(seconds, 0)
                run.unread -= 1
            if seconds >= 0:  # Otherwise its stream was ahead of another, whose time has been counted.
                event, self._last_read = self._last_read, event
            if event is not None:
                self._spare.append(event)

    def _mark(self, run: Run | None, account: Hashable) -> bool:
        """Record an event, unless the user is capturing a graph, or the GPU is too far behind."""
        if len(self._unread) >= _READ_FROM:
            self.read()
        if len(self._unread) >= _MOST_UNREAD or torch.cuda.is_current_stream_capturing():
            return False
        event = self._spare.pop() if self._spare else torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        self._unread.append((event, run, account))
        return True


class GraphEvents:
    """Events inside a CUDA graph, which tell how a replay divides into forward and backward. It is their account."""

    def __init__(self) -> None:
        self._marks: list[tuple[Any, Hashable]] = []
        self._after_replay: Any = None
        self._backward_share: float | None = None

    def charge(self, account: Hashable) -> None:
        """During the capture, make a mark that ends some time of this account."""
        event = torch.cuda.Event(enable_timing=True, external=True)
        event.record()
        self._marks.append((event, account))

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """A context around a replay, which records the events anew."""
        if self._backward_share is None:
            self.backward_share()
        self._after_replay = None
        yield
        if self._backward_share is None:
            self._after_replay = torch.cuda.current_stream().record_event()

    def backward_share(self) -> float | None:
        """Return backward's share of a replay, or `None` until the GPU has once been seen idle between two replays."""
        if self._after_replay is not None and self._after_replay.query() and all(e.query() for e, _ in self._marks):
            parts = [(a.elapsed_time(b), account) for (a, _), (b, account) in itertools.pairwise(self._marks)]
            total = sum(part for part, _ in parts)
            self._backward_share = sum(part for part, account in parts if account == BACKWARD) / (total or 1)
            self._after_replay = None
        return self._backward_share
