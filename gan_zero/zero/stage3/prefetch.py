"""Stage 3: deciding what to gather ahead, from the order in which earlier passes used the weights.

A pass is all that happens between two steps or backwards. A GAN has several kinds, so several traces are kept, and the
one to follow is guessed from the passes that came before. A wrong guess costs traffic and nothing else.
"""

import dataclasses
from collections.abc import Hashable, Sequence

from gan_zero.zero.layout import parts_at_stage_3

Request = tuple[int, ...]  # The indices of parameters that are needed together.

_SMALL_WINDOW, _LARGEST_WINDOW = 2**16, 5 * 10**7
_TRACES_KEPT = 32
_LONGEST_TRACE = 100_000
_NOTHING: frozenset[int] = frozenset()


@dataclasses.dataclass(frozen=True)
class Budget:
    """Limits on prefetching, in elements."""

    window: int  # Gathered by one collective.
    reuse: int  # Passed over while a weight is kept for its next use.
    live: int  # Whole at once.


def default_window(model_elements: int, ranks: int) -> int:
    """Return a window's size: a part of the model, but not so little that a gather's latency is all of its cost."""
    least = min(_SMALL_WINDOW, model_elements // 3)
    return min(max(model_elements // parts_at_stage_3(ranks), least), _LARGEST_WINDOW)


def plan(trace: Sequence[Request], sizes: Sequence[int], budget: Budget) -> list[frozenset[int]]:
    """Return, for each request, the parameters that should be whole or on their way.

    The trace is cut into windows. The current one and the next are live, so each gather overlaps with one window's
    computation.
    """
    windows: list[set[int]] = []
    window_of = []
    held = 0
    for request in trace:
        added = sum(sizes[index] for index in request if not windows or index not in windows[-1])
        if not windows or (added and held + added > budget.window):
            windows.append(set())
            held, added = 0, sum(sizes[index] for index in request)
        windows[-1].update(request)
        held += added
        window_of.append(len(windows) - 1)

    totals = [sum(sizes[index] for index in window) for window in windows]
    live: list[frozenset[int]] = []
    for position, window in enumerate(windows):
        wanted = set(window)
        if budget.window and sum(totals[position : position + 2]) <= budget.live:
            wanted.update(*windows[position + 1 : position + 2])
        room, distance = budget.live - sum(sizes[index] for index in wanted), 0
        for later in range(position + 1, len(windows)):
            if not live or (distance := distance + totals[later - 1]) > budget.reuse:
                break
            for index in sorted((windows[later] & live[-1]) - wanted):
                if sizes[index] <= room:
                    wanted.add(index)
                    room -= sizes[index]
        live.append(frozenset(wanted))
    return [live[window] for window in window_of]


@dataclasses.dataclass(eq=False)
class _Trace:
    """The requests of one pass, and their `plan`."""

    requests: list[Request]
    live: list[frozenset[int]]


class Prefetcher:
    """Records each pass, and predicts the rest of the current one from those before it."""

    def __init__(self, sizes: Sequence[int], budget: Budget) -> None:
        self._sizes, self._budget = sizes, budget
        self.forget()

    def forget(self) -> None:
        """Drop all that was recorded."""
        self._traces: list[_Trace] = []  # The most recently used comes last.
        self._followers: dict[Hashable, _Trace] = {}
        self._history: tuple[_Trace | None, _Trace | None] = (None, None)
        self._requests: list[Request] = []
        self._following: _Trace | None = None
        self._label: str | None = None

    def announce(self, label: str) -> None:
        """Name the coming pass, which predicts it better than the passes before it do."""
        self._label = label

    def request(self, request: Request) -> frozenset[int]:
        """Record a use, and return what should be live now. The set stays the same object until it changes."""
        position = len(self._requests)
        if position >= _LONGEST_TRACE:
            return _NOTHING
        self._requests.append(request)
        if position == 0:
            self._following = self._followers.get(self._context)
        elif self._following is None:
            return _NOTHING
        if self._following is None or self._following.requests[position : position + 1] != [request]:
            matches = (trace for trace in reversed(self._traces) if trace.requests[: position + 1] == self._requests)
            self._following = next(matches, None)
        return self._following.live[position] if self._following else _NOTHING

    def end_pass(self) -> None:
        """Keep the current pass as a trace, and begin the next."""
        if not (requests := self._requests):
            return
        trace = next((trace for trace in self._traces if trace.requests == requests), None)
        if trace is None:
            trace = _Trace(requests, plan(requests, self._sizes, self._budget))
        self._traces = [*(other for other in self._traces if other is not trace), trace][-_TRACES_KEPT:]
        if len(self._followers) > _TRACES_KEPT**2:
            self._followers.clear()
        self._followers[self._context] = trace
        self._history = self._history[1], trace
        self._requests, self._following, self._label = [], None, None

    @property
    def _context(self) -> Hashable:
        return self._label or self._history
