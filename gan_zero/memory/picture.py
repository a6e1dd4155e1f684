"""A memory report as a picture: a bar for each rank, a colour for each player, a shade for each kind."""

import itertools
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure

from gan_zero.memory.accounting import KINDS, NO_PLAYER
from gan_zero.memory.measurements import Measurements
from gan_zero.memory.table import places_of, title_of
from gan_zero.reports.drawing import add_legend, panels_by_rank, shown

_PALETTES = ("Blues", "Oranges", "Greens", "Purples", "RdPu", "YlOrBr")
_SHADES = {"weights": 0.9, "optimizer": 0.62, "ema": 0.4, "buffers": 0.25, "gradients": 0.15}
_MARKERS = "os^Dv<>"


def draw(report: Measurements) -> Figure:
    """Return the report as a matplotlib figure."""
    places = places_of(report)
    panels = len(places) + bool(report.peaks)
    figure, axes = panels_by_rank(title_of(report), panels, report.world_size, unit="B")
    legend: dict[tuple[str, str], Any] = {}
    for axis, (place, heading) in zip(axes, places.items(), strict=False):
        axis.set_title(f"Model state: {heading}", fontsize=10)
        legend |= _draw_state(axis, report, place)
    if report.peaks:
        _draw_peaks(axes[-1], report)
    entries = [(f"{shown(player)}: {kind}", bar) for (player, kind), bar in reversed(legend.items())]
    add_legend(figure, entries, loc="outside right center")
    return figure


def _draw_state(axis: Any, report: Measurements, place: str) -> dict[tuple[str, str], Any]:
    """Draw each rank's model state as a stacked bar. Gradients go on top and hatched, as players hold them in turn."""
    palettes = dict(zip(report.players, itertools.cycle(_PALETTES))) | {NO_PLAYER: "Greys"}
    lasting = [(player, kind) for player in report.players for kind in KINDS if kind != "gradients"]
    ranks, bottoms, bars = range(report.world_size), [0] * report.world_size, {}
    for player, kind in lasting:
        if any(counts := report.bytes(player=player, kind=kind, place=place)):
            colour = colormaps[palettes[player]](_SHADES[kind])
            bars[player, kind] = axis.bar(ranks, counts, 0.8, bottoms, color=colour)
            bottoms = [bottom + count for bottom, count in zip(bottoms, counts, strict=True)]
    gradients = {player: report.bytes(player=player, kind="gradients", place=place) for player in report.players}
    gradients = {player: counts for player, counts in gradients.items() if any(counts)}
    for index, (player, counts) in enumerate(gradients.items()):
        width, palette = 0.8 / len(gradients), colormaps[palettes[player]]
        centres = [rank - 0.4 + (index + 0.5) * width for rank in ranks]
        style = {"color": palette(_SHADES["gradients"]), "edgecolor": palette(0.7), "hatch": "////", "linewidth": 0}
        bars[player, "gradients"] = axis.bar(centres, counts, width, bottoms, **style)
    axis.use_sticky_edges = False
    axis.set_ylim(0, None)
    return bars


def _draw_peaks(axis: Any, report: Measurements) -> None:
    axis.set_title(f"Peak of each phase{'' if report._on_gpu else ' (whole heap)'}", fontsize=10)
    lines = []
    for (phase, counts), marker in zip(report.peaks.items(), itertools.cycle(_MARKERS)):
        [line] = axis.plot(counts, marker=marker, markersize=5, color="0.25", fillstyle="none", linewidth=0.6)
        lines.append((shown(phase), line))
    axis.set_ylim(0, 1.1 * max(map(max, report.peaks.values())))
    add_legend(axis, lines, loc="lower right", fontsize=9)
