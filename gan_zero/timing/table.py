"""A time report as text."""

import statistics
from collections.abc import Callable, Sequence

from gan_zero.reports.common import MOST_RANKS_LISTED, describe_setup
from gan_zero.text import align, printable, readable_size, readable_time
from gan_zero.timing.diagnosis import findings
from gan_zero.timing.measurements import KINDS, Measurements, PhaseTimes
from gan_zero.timing.timeline import BETWEEN


def title_of(report: Measurements) -> str:
    """Return the heading, with the number of ranks and the settings."""
    return f"Time on {describe_setup(report.world_size, report._settings, report._shard_size)}"


def format_report(report: Measurements) -> str:
    """Return the report as a table, with its notes and findings."""
    if not report.phases:
        return f"{title_of(report)}\n\nNo phase has run yet."
    listed = report.world_size <= MOST_RANKS_LISTED
    columns = [f"rank {rank}" for rank in range(report.world_size)]
    if not listed:
        columns = ["least", "on rank", "median", "most", "on rank"]

    def cells(values: Sequence[float], readable: Callable[[float], str] = readable_time) -> list[str]:
        if listed:
            return list(map(readable, values))
        least, median, most = (readable(choose(values)) for choose in (min, statistics.median, max))
        ranks = ["all" if least == most else str(values.index(choose(values))) for choose in (min, max)]
        return [least, ranks[0], median, most, ranks[1]]

    rows: list[list[str]] = []
    for phase, times in report._times.items():
        runs = min(each.runs for each in times)
        rows += [[], [f"{phase} ({runs} run{'s' * (runs != 1)})", *columns]]
        rows += [[f"  {kind}", *cells(report.seconds(phase, kind))] for kind in KINDS]
        rows.append(["  total", *cells(report.seconds(phase))])
        if any(before := [each.seconds.get(BETWEEN, 0) for each in times]):
            rows.append(["  before the phase", *cells(before)])
        if report.world_size > 1:
            rows.append(["  sent", *cells(report.bytes_sent(phase), readable_size)])
    return "\n".join([title_of(report), *align(rows, left=1), "", *_notes(report), *findings(report)])


def _notes(report: Measurements) -> list[str]:
    notes = ["Each figure is the mean of a phase's latest runs."]
    tests: dict[str, Callable[[PhaseTimes], bool]] = {
        "The GPU has not finished a run yet": lambda times: not times.runs,
        "Still warming up, so later runs may be faster": lambda times: bool(times.runs) and not times.is_warm,
        "Forward is all since the last step, loading data too": lambda times: not times.has_known_start,
        "Forward includes any bare `loss.backward()`": lambda times: bool(times.steps) and not times.backwards,
        "Forward includes the CUDA graph's backward": lambda times: times.has_undivided_graph,
    }
    for note, applies in tests.items():
        if phases := [phase for phase, times in report._times.items() if any(map(applies, times))]:
            notes.append(f"{note}: {printable(', '.join(phases))}.")
    return notes
