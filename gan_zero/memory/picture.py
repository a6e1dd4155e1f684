"""A memory report as a picture: a bar for each rank, a colour for each player, a shade for each kind."""

import itertools
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from gan_zero.memory.accounting import KINDS, NO_PLAYER
from gan_zero.memory.measurements import Measurements
from gan_zero.memory.table import places_of, title_of
from gan_zero.text import printable

_PALETTES = ("Blues", "Oranges", "Greens", "Purples", "RdPu", "YlOrBr")
_SHADES = {"weights": 0.9, "optimizer": 0.62, "ema": 0.4, "buffers": 0.25, "gradients": 0.15}
_MARKERS = "os^Dv<>"
_NAME_CHARACTERS = 32  # More would leave the bars no room.


def draw(report: Measurements) -> Figure:
    """Return the report as a matplotlib figure."""
    places = places_of(report)
    panels = len(places) + bool(report.peaks)
    if report.world_size > 16:
        figure = Figure(figsize=(12, 1 + 2.6 * panels), layout="constrained")
        axes = list(figure.subplots(panels, 1, squeeze=False).flat)
    else:
        figure = Figure(figsize=(3 + panels * (2.8 + 0.1 * report.world_size), 4.4), layout="constrained")
        axes = list(figure.subplots(1, panels, squeeze=False).flat)
    figure.suptitle(title_of(report), fontweight="bold")
    legend: dict[tuple[str, str], Any] = {}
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
    entries = [(f"{_shown(player)}: {kind}", bar) for (player, kind), bar in reversed(legend.items())]
    _add_legend(figure, entries, loc="outside right center")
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
        lines.append((_shown(phase), line))
    axis.set_ylim(0, 1.1 * max(map(max, report.peaks.values())))
    _add_legend(axis, lines, loc="lower right", fontsize=9)


def _shown(name: str) -> str:
    return printable(name, _NAME_CHARACTERS)


def _add_legend(owner: Any, entries: list[tuple[str, Any]], **options: Any) -> None:
    """Add the legend.

    The labels go in afterwards: matplotlib reads `$...$` as a formula, and may drop a label that starts with `_`.
    """
    legend = owner.legend([handle for _, handle in entries], ["label"] * len(entries), frameon=False, **options)
    for text, (label, _) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=label, parse_math=False, usetex=False)
