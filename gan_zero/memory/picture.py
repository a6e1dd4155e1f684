"""A memory report as a picture: a bar for each rank, a colour for each player, a shade for each kind."""

import itertools
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from gan_zero.memory.census import KINDS, NO_PLAYER
from gan_zero.memory.measurements import Measurements
from gan_zero.memory.table import places_of, title_of

_PALETTES = ("Blues", "Oranges", "Greens", "Purples", "RdPu", "YlOrBr")
_SHADES = {"weights": 0.9, "optimizer": 0.62, "ema": 0.4, "buffers": 0.25, "gradients": 0.15}
_MARKERS = "os^Dv<>"


def draw(report: Measurements) -> Figure:
    places = places_of(report)
    panels = len(places) + bool(report.peaks)
    if report.world_size > 16:
        figure = Figure(figsize=(12, 1 + 2.6 * panels), layout="constrained")
        axes = list(figure.subplots(panels, 1, squeeze=False).flat)
    else:
        figure = Figure(figsize=(3 + panels * (2.8 + 0.1 * report.world_size), 4.4), layout="constrained")
        axes = list(figure.subplots(1, panels, squeeze=False).flat)
    figure.suptitle(title_of(report), fontweight="bold")
    legend: dict[str, Any] = {}
    for axis, (place, heading) in zip(axes, places.items(), strict=False):
        axis.set_title(f"Model state: {heading}", fontsize=10)
        legend |= _draw_state(axis, report, place)
    if report.peaks:
        _draw_peaks(axes[-1], report)
    for axis in axes:
        axis.set(xlabel="rank", xlim=(-0.6, report.world_size - 0.4))
        axis.xaxis.set_major_locator(MaxNLocator(16, integer=True, min_n_ticks=1, steps=[1, 2, 4, 8]))
        axis.yaxis.set_major_formatter(EngFormatter("B"))
        axis.spines[["top", "right"]].set_visible(False)
    figure.legend([*reversed(legend.values())], [*reversed(legend)], loc="outside right center", frameon=False)
    return figure


def _draw_state(axis: Any, report: Measurements, place: str) -> dict[str, Any]:
    """Gradients go on top and hatched, as players hold them in turn."""
    palettes = dict(zip(report.players, itertools.cycle(_PALETTES))) | {NO_PLAYER: "Greys"}
    lasting = [(player, kind) for player in report.players for kind in KINDS if kind != "gradients"]
    ranks, bottoms, bars = range(report.world_size), [0] * report.world_size, {}
    for player, kind in lasting:
        if any(counts := report.bytes(player=player, kind=kind, place=place)):
            colour = colormaps[palettes[player]](_SHADES[kind])
            bars[f"{player}: {kind}"] = axis.bar(ranks, counts, 0.8, bottoms, color=colour)
            bottoms = [bottom + count for bottom, count in zip(bottoms, counts, strict=True)]
    gradients = {player: report.bytes(player=player, kind="gradients", place=place) for player in report.players}
    gradients = {player: counts for player, counts in gradients.items() if any(counts)}
    for index, (player, counts) in enumerate(gradients.items()):
        width, palette = 0.8 / len(gradients), colormaps[palettes[player]]
        centres = [rank - 0.4 + (index + 0.5) * width for rank in ranks]
        style = {"color": palette(_SHADES["gradients"]), "edgecolor": palette(0.7), "hatch": "////", "linewidth": 0}
        bars[f"{player}: gradients"] = axis.bar(centres, counts, width, bottoms, **style)
    axis.use_sticky_edges = False
    axis.set_ylim(0, None)
    return bars


def _draw_peaks(axis: Any, report: Measurements) -> None:
    axis.set_title(f"Peak of each phase{'' if report._on_gpu else ' (whole heap)'}", fontsize=10)
    for (phase, counts), marker in zip(report.peaks.items(), itertools.cycle(_MARKERS)):
        axis.plot(counts, marker=marker, markersize=5, color="0.25", fillstyle="none", linewidth=0.6, label=phase)
    axis.set_ylim(0, 1.1 * max(map(max, report.peaks.values())))
    axis.legend(frameon=False, loc="lower right", fontsize=9)
