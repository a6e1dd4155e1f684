"""What a time report's figures mean: which ranks hold the others up, and which setting would shorten the waiting.

A slow rank is the one that waits least, wherever it loses its time. The waiting that even that rank does is the cost
of the collectives themselves, and only a setting can lower it.
"""

import math

from gan_zero.activity import BACKWARD, FORWARD, STEP
from gan_zero.comm.errors import name_ranks
from gan_zero.text import printable, readable_time
from gan_zero.timing.measurements import KINDS, WAITING, WAITS, Measurements, PhaseTimes
from gan_zero.timing.timeline import BETWEEN

_NOTABLE_DELAY = 0.1  # Of all the time.
_STANDARD_ERRORS = 2  # A delay must exceed so many, so that one slow run names no rank.
_NOTABLE_WAITING = 0.3  # Of the time in the phases.


def slow_ranks(report: Measurements) -> list[int]:
    """Return the ranks that the others keep waiting for."""
    waiting, variances = _weighted(report, WAITING), _waiting_variances(report)
    least, most = waiting.index(min(waiting)), waiting.index(max(waiting))
    delay = waiting[most] - waiting[least]
    noise = _STANDARD_ERRORS * math.sqrt(variances[least] + variances[most])
    if delay <= max(_NOTABLE_DELAY * _weighted(report, *KINDS, BETWEEN)[most], noise):
        return []
    return [rank for rank, seconds in enumerate(waiting) if seconds < waiting[least] + delay / 3]


def findings(report: Measurements) -> list[str]:
    """Return a sentence or two on any slow ranks, and on the setting to try if the waiting is long on all ranks."""
    found = []
    if slow := slow_ranks(report):
        found.append(_describe_delay(report, slow))
    waiting = _weighted(report, WAITING)
    rank = waiting.index(min(waiting))
    if waiting[rank] > _NOTABLE_WAITING * (total := _weighted(report, *KINDS)[rank]):
        found.append(f"Every rank waits for {waiting[rank] / total:.0%} of its time or more. {_advise(report, rank)}")
    return found


def _describe_delay(report: Measurements, slow: list[int]) -> str:
    """Say where the slowest rank takes longer than the one that waits most."""
    waiting = _weighted(report, WAITING)
    slowest, fastest = waiting.index(min(waiting)), waiting.index(max(waiting))
    excess = {
        (phase, kind): times[slowest].seconds[kind] - times[fastest].seconds[kind]
        for phase, times in _warm_phases(report).items()
        for kind in (FORWARD, BACKWARD, STEP, BETWEEN)
    }
    phase, kind = max(excess, key=lambda key: excess[key] * report._frequencies[key[0]])
    name = f'"{printable(phase)}"'
    if kind == BETWEEN:
        place, fix = f"before {name} begins", "Look at its data loader, and at what it alone logs."
    else:
        place, fix = f"in the {kind} of {name}", "Look for larger inputs, or a device that is slower or shared."
    subject = "It" if len(slow) == 1 else f"Rank {slowest}"
    return (
        f"{name_ranks(slow).capitalize()} hold{'s' * (len(slow) == 1)} the others up. {subject} takes "
        f"{readable_time(excess[phase, kind])} longer than rank {fastest} {place}. {fix}"
    )


def _advise(report: Measurements, rank: int) -> str:
    """Name the setting that shortens this rank's longest kind of wait."""
    stage, phases = report._settings.stage, [times[rank] for times in report._times.values()]
    longest = max(WAITS, key=lambda wait: _weighted(report, wait)[rank])
    if longest != "agree" and stage >= 2 and report._nodes > 1 and report._shard_size is None:
        return 'Try `shard_size="node"`, which keeps most of the traffic within each node.'
    if stage == 3:
        return (
            "If memory allows, try `stage=2`, which gathers each weight once for each update. Or name the smaller "
            "network in `keep_whole`, or raise `stage3_prefetch_bucket_size`."
        )
    if stage == 2 and any(each.backwards > 1.5 * each.steps > 0 for each in phases):
        return "Try `stage=1`, which reduces the gradients once for each update, and not in every backward."
    larger = "a larger batch on each rank, or `accumulate` in the schedule"
    if longest == "reduce" and stage < 2:
        return f"Try `stage=2`, which reduces the gradients while backward runs. Or try {larger}."
    if longest == "gather":
        return f"If memory allows, try `stage=0`, which gathers no weights. Or try {larger}."
    return f"Try {larger}, for more work between the collectives."


def _weighted(report: Measurements, *keys: str) -> list[float]:
    """Return each rank's seconds of these kinds in an average run, with the phases weighted by how often they run."""
    phases = _warm_phases(report).items()
    return [
        sum(report._frequencies[phase] * times[rank].seconds[key] for phase, times in phases for key in keys)
        for rank in range(report.world_size)
    ]


def _waiting_variances(report: Measurements) -> list[float]:
    phases = _warm_phases(report).items()
    return [
        sum(report._frequencies[phase] ** 2 * times[rank].waiting_variance for phase, times in phases)
        for rank in range(report.world_size)
    ]


def _warm_phases(report: Measurements) -> dict[str, tuple[PhaseTimes, ...]]:
    """Return the times of the phases that all ranks have timed twice since their warm-up."""
    return {phase: times for phase, times in report._times.items() if all(each.runs > 1 for each in times)}
