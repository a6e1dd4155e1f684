"""The frame of a report's picture: panels with a place for each rank, and a legend."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from gan_zero.text import printable

_NAME_CHARACTERS = 32  # More would leave the bars no room.


def panels_by_rank(title: str, count: int, world_size: int, *, unit: str) -> tuple[Figure, list[Any]]:
    """Return a figure and its panels. They lie side by side, or for many ranks one above the other."""
    if world_size > 16:
        figure = Figure(figsize=(12, 1 + 2.6 * count), layout="constrained")
        axes = list(figure.subplots(count, 1, squeeze=False).flat)
    else:
        figure = Figure(figsize=(3 + count * (2.8 + 0.1 * world_size), 4.4), layout="constrained")
        axes = list(figure.subplots(1, count, squeeze=False).flat)
    figure.suptitle(title, fontweight="bold", parse_math=False)
    for axis in axes:
        axis.set(xlabel="rank", xlim=(-0.6, world_size - 0.4))
        axis.xaxis.set_major_locator(MaxNLocator(16, integer=True, min_n_ticks=1, steps=[1, 2, 4, 8]))
        axis.yaxis.set_major_formatter(EngFormatter(unit))
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def shown(name: str) -> str:
    """Return a name of the user's as a label."""
    return printable(name, _NAME_CHARACTERS)


def add_legend(owner: Any, entries: list[tuple[str, Any]], **options: Any) -> None:
    """Add the legend.

    The labels go in afterwards: matplotlib reads `$...$` as a formula, and may drop a label that starts with `_`.
    """
    legend = owner.legend([handle for _, handle in entries], ["label"] * len(entries), frameon=False, **options)
    for text, (label, _) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=label, parse_math=False, usetex=False)
