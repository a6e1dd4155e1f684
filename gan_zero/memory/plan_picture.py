"""A plan as a picture: for each setting, a bar for the model state and one for each phase's peak."""

from collections.abc import Mapping

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from gan_zero.reports.drawing import add_legend, shown

Panel = Mapping[str, tuple[float, Mapping[str, float]]]  # By setting: the model state, and the peaks by phase.


def draw(title: str, panels: Mapping[str, Panel], room: float | None) -> Figure:
    """Return the plan as a matplotlib figure, with a panel for each number of GPUs. `room` is what a card can hold."""
    figure = Figure(figsize=(11, 0.8 + 3.2 * len(panels)), layout="constrained")
    figure.suptitle(title, fontweight="bold", parse_math=False)
    legend = {}
    for axis, (heading, rows) in zip(figure.subplots(len(panels), 1, squeeze=False).flat, panels.items(), strict=True):
        for place, (state, peaks) in enumerate(rows.values()):
            width = 0.8 / (len(peaks) + 1)
            legend["model state"] = axis.bar(place - 0.4, state, width, align="edge", color="0.7")
            for index, (phase, peak) in enumerate(peaks.items()):
                left = place - 0.4 + (index + 1) * width
                legend[f"peak of {shown(phase)}"] = axis.bar(left, peak, width, align="edge", color=f"C{index}")
        if room is not None:
            legend["usable memory"] = axis.axhline(max(room, 0), color="black", linestyle="--", linewidth=1)
        axis.set_title(f"Per GPU, on {heading}", fontsize=10)
        axis.set_xticks(
            range(len(rows)), [label.replace(" that", "\nthat").replace("offload ", "\noffload\n") for label in rows]
        )
        axis.yaxis.set_major_formatter(EngFormatter("B"))
        axis.spines[["top", "right"]].set_visible(False)
    add_legend(figure, list(legend.items()), loc="outside right center")
    return figure
