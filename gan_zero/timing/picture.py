"""A time report as a picture: a panel for each phase, a bar for each rank, a colour for each kind."""

import textwrap
from typing import Any

from matplotlib.figure import Figure

from gan_zero.activity import BACKWARD, FORWARD, STEP
from gan_zero.reports.drawing import add_legend, panels_by_rank, shown
from gan_zero.text import readable_size
from gan_zero.timing.diagnosis import findings
from gan_zero.timing.measurements import WAITING, Measurements
from gan_zero.timing.table import title_of
from gan_zero.timing.timeline import BETWEEN

# From the bottom up. Waiting goes on top, so that the solid part of a slow rank's bar stands out.
_STYLES: dict[str, dict[str, Any]] = {
    BETWEEN: {"color": "0.8"},
    FORWARD: {"color": "#6baed6"},
    BACKWARD: {"color": "#08519c"},
    STEP: {"color": "#41ab5d"},
    WAITING: {"color": "#fee6ce", "edgecolor": "#f16913", "hatch": "////", "linewidth": 0},
}
_CHARACTERS_PER_INCH = 12


def draw(report: Measurements) -> Figure:
    """Return the report as a matplotlib figure."""
    figure, axes = panels_by_rank(title_of(report), len(report.phases) or 1, report.world_size, unit="s")
    legend: dict[str, Any] = {}
    tallest = 0.0
    for axis, (phase, times) in zip(axes, report._times.items(), strict=False):
        sent = f"\n{readable_size(max(report.bytes_sent(phase)))} sent by a rank" * (report.world_size > 1)
        axis.set_title(shown(phase) + sent, fontsize=10, parse_math=False)
        bottoms = [0.0] * report.world_size
        for kind, style in _STYLES.items():
            seconds = [each.seconds.get(kind, 0) for each in times]
            legend[kind] = axis.bar(range(report.world_size), seconds, 0.8, bottoms, **style)
            bottoms = [bottom + each for bottom, each in zip(bottoms, seconds, strict=True)]
        tallest = max(tallest, *bottoms)
    for axis in axes:
        axis.set_ylim(0, 1.05 * tallest or 1)
    entries = [("before the phase" if kind == BETWEEN else kind, bars) for kind, bars in reversed(legend.items())]
    if entries:
        add_legend(figure, entries, loc="outside right center")
    width = int(_CHARACTERS_PER_INCH * figure.get_figwidth())
    if lines := [line for finding in findings(report) for line in textwrap.wrap(finding.replace("`", ""), width)]:
        figure.supxlabel("\n".join(lines), fontsize=10, parse_math=False)
    return figure
