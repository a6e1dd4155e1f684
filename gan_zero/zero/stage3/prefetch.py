"""Stage 3: deciding what to gather ahead, from the order in which the weights were used before.

One order of use lasts from a step or the end of a backward to the next. A GAN has several, so several are kept, and the
coming one is guessed from those that came before it. A wrong guess costs traffic and nothing else.
"""

import dataclasses
from collections.abc import Hashable, Sequence

from gan_zero.zero.layout import parts_at_stage_3

Request = tuple[int, ...]  # The indices of parameters that are needed together.

_SMALL_WINDOW, _LARGEST_WINDOW = 2**16, 5 * 10**7
_ORDERS_KEPT = 32
_LONGEST_ORDER = 100_000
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


def plan(order: Sequence[Request], sizes: Sequence[int], budget: Budget) -> list[frozenset[int]]:
    """Return, for each request, the parameters that should be whole or on their way.

    The order is cut into windows. The current one and the next are live, so each gather overlaps with one window's
    computation.
    """
    windows: list[set[int]] = []
    window_of = []
    held = 0
    for request in order:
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
class _UseOrder:
    """The requests between two calls of `Prefetcher.end_order`, and their `plan`."""

    requests: list[Request]
    live: list[frozenset[int]]


class Prefetcher:
    """Records each order of use, and predicts the rest of the current one from those before it."""

    def __init__(self, sizes: Sequence[int], budget: Budget) -> None:
        self._sizes, self._budget = sizes, budget
        self.forget()

    def forget(self) -> None:
        """Drop all that was recorded."""
        self._orders: list[_UseOrder] = []  # The most recently used comes last.
        self._predictions: dict[Hashable, _UseOrder] = {}
        self._history: tuple[_UseOrder | None, _UseOrder | None] = (None, None)
        self._requests: list[Request] = []
        self._predicted: _UseOrder | None = None
        self._label: str | None = None

    def restart(self) -> None:
        """Drop the order that is being recorded, and record the rest of it as a new one."""
        self._requests, self._predicted = [], None

    def announce(self, label: str) -> None:
        """Name the coming order. A name predicts it better than the orders before it do."""
        self._label = label

    def request(self, request: Request) -> frozenset[int]:
        """Record a use, and return what should be live now. The set stays the same object until it changes."""
        position = len(self._requests)
        if position >= _LONGEST_ORDER:
            return _NOTHING
        self._requests.append(request)
        if position == 0:
            self._predicted = self._predictions.get(self._context)
        elif self._predicted is None:
            return _NOTHING
        if self._predicted is None or self._predicted.requests[position : position + 1] != [request]:
            matches = (order for order in reversed(self._orders) if order.requests[: position + 1] == self._requests)
            self._predicted = next(matches, None)
        return self._predicted.live[position] if self._predicted else _NOTHING

    def end_order(self) -> None:
        """Keep the order that has been recorded, and begin the next."""
        if not (requests := self._requests):
            return
        order = next((order for order in self._orders if order.requests == requests), None)
        if order is None:
            order = _UseOrder(requests, plan(requests, self._sizes, self._budget))
        self._orders = [*(other for other in self._orders if other is not order), order][-_ORDERS_KEPT:]
        if len(self._predictions) > _ORDERS_KEPT**2:
            self._predictions.clear()
        self._predictions[self._context] = order
        self._history = self._history[1], order
        self._requests, self._predicted, self._label = [], None, None

    @property
    def _context(self) -> Hashable:
        return self._label or self._history
