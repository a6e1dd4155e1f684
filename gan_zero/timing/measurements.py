"""What a time report knows."""

import collections
import dataclasses
import statistics
import typing
from collections.abc import Mapping
from typing import Any

from gan_zero.activity import BACKWARD, FORWARD, STEP, Wait
from gan_zero.reports.common import require_one_of
from gan_zero.timing.clocks import GraphEvents, Run
from gan_zero.timing.timeline import BETWEEN, History

WAITING = "waiting"
KINDS = (FORWARD, BACKWARD, STEP, WAITING)
WAITS: tuple[str, ...] = typing.get_args(Wait)


@dataclasses.dataclass(frozen=True)
class PhaseTimes:
    """The means over one rank's latest runs of one phase."""

    runs: int = 0
    seconds: Mapping[str, float] = dataclasses.field(default_factory=dict)  # By kind, by `Wait`, and `BETWEEN`.
    waiting_variance: float = 0  # Of the mean.
    sent: float = 0
    backwards: float = 0
    steps: float = 0
    is_warm: bool = False
    has_known_start: bool = True
    has_undivided_graph: bool = False


def summarize(history: History) -> PhaseTimes:
    """Return the means of a phase's runs after its warm-up, or else its latest run."""
    if not (runs := list(history.typical) or list(history.untypical)[-1:]):
        return PhaseTimes()
    stepping = [index for index, run in enumerate(runs) if run.steps]
    if 1 < len(stepping) < len(runs):  # The phase accumulates, so take whole sums.
        runs = runs[stepping[0] + 1 : stepping[-1] + 1]
    each = [_seconds_of(run) for run in runs]
    waiting = [seconds[WAITING] for seconds in each]
    graphs = {account for run in runs for account in run.seconds if isinstance(account, GraphEvents)}
    return PhaseTimes(
        runs=len(runs),
        seconds={key: statistics.fmean(seconds[key] for seconds in each) for key in (*KINDS, *WAITS, BETWEEN)},
        waiting_variance=statistics.variance(waiting) / len(runs) if runs[1:] else 0,
        sent=statistics.fmean(run.sent for run in runs),
        backwards=statistics.fmean(run.backwards for run in runs),
        steps=statistics.fmean(run.steps for run in runs),
        is_warm=bool(history.typical),
        has_known_start=all(run.has_known_start for run in runs),
        has_undivided_graph=any(graph.backward_share() is None for graph in graphs),
    )


def _seconds_of(run: Run) -> Mapping[Any, float]:
    found: dict[Any, float] = collections.defaultdict(float)
    for account, seconds in run.seconds.items():
        if isinstance(account, GraphEvents):
            share = account.backward_share() or 0
            found[FORWARD] += (1 - share) * seconds
            found[BACKWARD] += share * seconds
        else:
            found[FORWARD if account == BETWEEN and not run.has_known_start else account] += seconds
    found[WAITING] = sum(found[wait] for wait in WAITS)
    return found


@dataclasses.dataclass(frozen=True, repr=False)
class Measurements:
    """The time of each phase on every rank."""

    _times: Mapping[str, tuple[PhaseTimes, ...]]  # By phase and rank.
    _frequencies: Mapping[str, float]  # Each phase's share of the recent runs.
    _settings: Any  # It has the attributes of `SHOWN_SETTINGS`.
    _shard_size: int | None
    _nodes: int
    world_size: int

    @property
    def phases(self) -> tuple[str, ...]:
        """The phases that have run, in the order of their first runs."""
        return tuple(self._times)

    def seconds(self, phase: str | None = None, kind: str | None = None) -> list[float]:
        """Each rank's mean seconds in a recent run of a phase, or their sum over the phases.

        Args:
            kind: "forward", "backward", "step" or "waiting". They don't overlap, and by default they are added up.
        """
        require_one_of("kind", kind, [None, *KINDS])
        kinds = KINDS if kind is None else [kind]
        return [sum((each.seconds.get(key, 0) for each in rank for key in kinds), 0.0) for rank in self._by_rank(phase)]

    def bytes_sent(self, phase: str | None = None) -> list[int]:
        """Each rank's mean bytes sent in a recent run of a phase, or their sum over the phases."""
        return [round(sum(each.sent for each in rank)) for rank in self._by_rank(phase)]

    def _by_rank(self, phase: str | None) -> list[list[PhaseTimes]]:
        require_one_of("phase", phase, [None, *self.phases])
        chosen = [times for name, times in self._times.items() if phase in (None, name)]
        return [[times[rank] for times in chosen] for rank in range(self.world_size)]
