"""Stage 3: choosing the weights that are whole, from the order in which they were used before.

The prefetcher records one sequence: the order of use in each pass, and the steps between the passes. It predicts the
rest from the earlier stretch that matches best. One rule then serves every weight, trained or frozen: the current and
the next window are whole, and what is left of the budget goes to the weights that are needed again soonest, unless a
step overwrites them first. A wrong guess costs traffic and nothing else.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import NamedTuple

from gan_zero.zero.layout import parts_at_stage_3
from gan_zero.zero.settings import Settings

EXACT = 0  # The precision of a weight's own values. Any other number stands for a dtype that they are rounded to.
Request = tuple[tuple[int, ...], int]  # The indices of parameters that are needed together, and their precision.
_Use = tuple[tuple[int, ...], int, int]  # A request, and the size of the recomputed block that it is for, or 0.
Update = frozenset[int]  # The indices of the parameters that a step overwrites.

_SMALL_WINDOW, _AMPLE_WINDOW, _LARGEST_WINDOW = 2**16, 2**21, 5 * 10**7
_MOST_WINDOWS = 64
_MOST_LIVE = 10**9
_ORDERS_KEPT = 32
_LONGEST_ORDER = 100_000
_HISTORY = 512  # Passes and steps.
_HORIZON = 512  # Windows and steps.


@dataclasses.dataclass(frozen=True)
class Budget:
    """Limits on the weights that are whole, in elements. The weights of one use are whole whatever their size."""

    window: int  # Gathered by one collective.
    live: int  # The current and the next window together. They are larger than `window` if single uses are.
    kept: int  # Those two windows, and the weights that stay whole for a later use or are gathered further ahead.
    reuse: int | None = None  # Passed over while a weight is kept for its next use.
    # Whether a recomputed block limits a window to its own size, and nothing is whole but that window and the next.
    follows_blocks: bool = False


def budget_for(model_elements: int, settings: Settings, ranks: int) -> Budget:
    """Return the budget of a model that is sharded among this many ranks.

    Beside the weights that always stay whole, a rank holds `max(kept, min(live, 2 * max(window, largest use)))`
    elements at most, or one use alone if that is more. A gather takes its size again while it is unpacked.
    """
    window, reuse, live = settings.prefetch_elements, settings.reuse_elements, settings.live_elements
    is_default = (window, reuse, live) == (None, None, None)
    if window is None:
        window = default_window(model_elements, ranks)
    if live is None and not reuse:
        # Two compiled networks are not to be whole at once, merely to gather one of them ahead.
        live, kept = min(max(model_elements // 2, 4 * window), _MOST_LIVE), min(3 * window, _MOST_LIVE)
    else:
        live = kept = _MOST_LIVE if live is None else live
    return Budget(window, live, 0 if reuse == 0 else kept, reuse, is_default)


def default_window(model_elements: int, ranks: int) -> int:
    """Return a window's size: a part of the model, and a smaller part once a gather's latency no longer matters."""
    least = min(_SMALL_WINDOW, model_elements // 3)
    most = min(max(model_elements // _MOST_WINDOWS, _AMPLE_WINDOW), _LARGEST_WINDOW)
    return min(max(model_elements // parts_at_stage_3(ranks), least), most)


@dataclasses.dataclass(eq=False)
class Window:
    """Weights that are used one after the other, and gathered together."""

    precisions: dict[int, int] = dataclasses.field(default_factory=dict)  # By each one's index.
    elements: int = 0
    block: int = 0  # The size of the smallest recomputed block that uses it, if any does.


class Plan(NamedTuple):
    """What should be whole or on its way until the next plan."""

    live: set[int]
    gathers: list[dict[int, int]]  # Those of them that each collective should bring, with their precisions.


def choose(
    current: Window, future: Iterable[Window | Update], held: Set[int], sizes: Sequence[int], budget: Budget
) -> Plan:
    """Apply the rule: choose among the weights that are `held` and those of the coming windows."""
    if current.block:
        budget = dataclasses.replace(budget, kept=0)
    live, total = set(current.precisions), current.elements
    undecided, overwritten = set(held - live), set[int]()
    ahead: list[dict[int, int]] = []  # The next two windows, without what is overwritten first.
    gathers, distance = [current.precisions], 0
    reuse = float("inf") if budget.reuse is None else budget.reuse

    def admit_all(window: dict[int, int], limit: int) -> None:
        nonlocal total
        if budget.window and (needed := total + sum(sizes[index] for index in window.keys() - live)) <= limit:
            total = needed
            live.update(window)
            gathers.append(window)

    def admit_each(indices: Set[int]) -> None:
        nonlocal total
        for index in sorted(indices - live):
            if total + sizes[index] <= budget.kept:
                total += sizes[index]
                live.add(index)

    passed = current.elements
    for event in itertools.islice(future, _HORIZON):
        if not isinstance(event, Window):
            overwritten |= event
            undecided -= event
            continue
        distance, passed = distance + passed, event.elements
        if ahead and (distance > reuse or total >= budget.kept or (len(ahead) == 2 and not undecided)):
            break
        if len(ahead) < 2:
            ahead.append({index: each for index, each in event.precisions.items() if index not in overwritten})
            if len(ahead) == 1:
                admit_all(ahead[0], budget.live)
        if reused := event.precisions.keys() & undecided:
            undecided -= reused
            admit_each(reused if distance <= reuse else set())
    if len(ahead) == 2:
        admit_all(ahead[1], budget.kept)
    if undecided and (budget.reuse is None or reuse >= sum(sizes)):  # Nothing is known of their next use.
        admit_each(undecided)
    return Plan(live, gathers)


class _Order:
    """The requests of one pass, cut into windows."""

    def __init__(self, requests: list[_Use], sizes: Sequence[int], window_elements: int) -> None:
        self.requests, self.windows, self.window_of = requests, list[Window](), list[int]()
        precisions: dict[int, int] = {}  # A weight that the pass needs in several is gathered as it is.
        for indices, precision, _ in requests:
            for index in indices:
                precisions[index] = precision if precisions.get(index, precision) == precision else EXACT
        window = Window()
        for indices, _, block in requests:
            added = sum(sizes[index] for index in indices if index not in window.precisions)
            room = min(size for size in (window_elements, window.block, block) if size) if window_elements else 0
            if not self.windows or (added and window.elements + added > room):
                self.windows.append(window := Window())
                added = sum(sizes[index] for index in indices)
            window.precisions.update((index, precisions[index]) for index in indices)
            window.elements += added
            window.block = min(window.block or block, block or window.block)
            self.window_of.append(len(self.windows) - 1)


class _History:
    """The latest passes and steps. Equal ones are the same object."""

    def __init__(self) -> None:
        self.events: collections.deque[_Order | Update] = collections.deque(maxlen=_HISTORY)  # The latest first.
        self._runs: list[int] = []  # For each period from 1: how many of the latest events have repeated with it.

    def add(self, event: _Order | Update) -> None:
        self._runs = self._runs_after(event)
        self.events.appendleft(event)

    def predict(self, after: _Order | None = None) -> list[_Order | Update]:
        """Return one period of what follows, or of what would follow if the order `after` came next."""
        runs = self._runs if after is None else self._runs_after(after)
        if not (longest := max(runs, default=0)):
            return []
        events = itertools.chain([] if after is None else [after], self.events)
        return list(itertools.islice(events, runs.index(longest) + 1))[::-1]

    def _runs_after(self, event: _Order | Update) -> list[int]:
        runs = itertools.chain(self._runs, [0])
        return [run + 1 if earlier is event else 0 for run, earlier in zip(runs, self.events, strict=False)]


class Prefetcher:
    """Records the uses and the steps, and plans from those that it expects next."""

    def __init__(self, sizes: Sequence[int], budget: Budget) -> None:
        self._sizes, self._budget = sizes, budget
        self.forget_history()

    def forget_history(self) -> None:
        """Drop the sequence of passes and steps, and the orders of use."""
        self._history = _History()
        self._orders: list[_Order] = []  # The most recently used comes first.
        self.digest = 0  # Of all that has been recorded, but for the current order.
        self.restart()

    def restart(self) -> None:
        """Drop the order that is being recorded, and record the rest of it as a new one."""
        self._requests: list[_Use] = []
        self._order: _Order | None = None  # The one that those requests seem to begin.
        self._window: Window | None = None
        self._period = self._history.predict()  # What follows that order, or between two orders the latest event.

    def request(self, request: Request, held: Set[int], block: int = 0) -> bool:
        """Record a use, and return whether it is time for a new `plan`, given what the last one has whole.

        `block` is the size of the recomputed block that it is for, if any.
        """
        use = indices, precision, block = *request, block if self._budget.follows_blocks else 0
        position, order = len(self._requests), self._order
        if position < _LONGEST_ORDER:
            self._requests.append(use)
        if not position or (order is not None and order.requests[position : position + 1] != [use]):
            order = self._order = self._find_order() if position < _LONGEST_ORDER else None
            self._period = [] if order is None else self._history.predict(order)
        if order is None:
            elements = sum(self._sizes[index] for index in indices)
            self._window = Window(dict.fromkeys(indices, precision), elements, block)
            return not all(index in held for index in indices)
        before, self._window = self._window, order.windows[order.window_of[position]]
        return self._window is not before

    def end_order(self) -> bool:
        """Keep the order that has been recorded, and begin the next. Returns whether there was any."""
        if not (requests := self._requests):
            return False
        order = next((order for order in self._orders if order.requests == requests), None)
        order = order or _Order(requests, self._sizes, self._budget.window)
        self._orders = [order, *(other for other in self._orders if other is not order)][:_ORDERS_KEPT]
        self._add(order, hash(tuple(requests)))
        return True

    def note_update(self, update: Update) -> None:
        """Record a step, between two orders."""
        self._add(next((event for event in self._history.events if event == update), update), hash(update))

    def plan(self, held: Set[int]) -> Plan:
        """Return what should be whole now, given what is."""
        return choose(self._window or Window(), self._future(), held, self._sizes, self._budget)

    def _add(self, event: _Order | Update, digest: int) -> None:
        self._history.add(event)
        self.digest = hash((self.digest, digest))
        self.restart()

    def _find_order(self) -> _Order | None:
        """Return an order that begins with the requests so far, if possible the one that was expected."""
        count = len(self._requests)
        expected = [event for event in self._history.predict() if isinstance(event, _Order)][:1]
        return next((order for order in expected + self._orders if order.requests[:count] == self._requests), None)

    def _future(self) -> Iterator[Window | Update]:
        if (order := self._order) is not None:
            yield from itertools.islice(order.windows, order.window_of[len(self._requests) - 1] + 1, None)
        for event in self._period * 2:  # The next window may be followed by itself.
            yield from event.windows if isinstance(event, _Order) else [event]
