"""The results as Markdown tables and as a picture."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from zero.contenders import is_ours
from zero.results import Ratio, Row

_MIB = 2**20


def table(rows: Mapping[str, Row]) -> str:
    plain = rows["plain"]
    lines = [["Contender", "ms", "Range", "x plain", "Peak MiB", "Traffic MiB", "Calls", "Agreements", "Distance"]]
    for row in (row for row in rows.values() if row.failure is None):
        lines.append(
            [
                row.contender,
                f"{row.seconds * 1000:.1f}",
                f"{min(row.rounds_seconds) * 1000:.1f} to {max(row.rounds_seconds) * 1000:.1f}",
                "" if plain.failure else f"{row.seconds / plain.seconds:.2f}",
                f"{row.peak_bytes / _MIB:.1f}",
                f"{row.traffic_bytes / _MIB:.2f}",
                f"{row.collectives:.0f}",
                f"{row.agreements:.0f}",
                "" if row.distance is None else f"{row.distance:.1e}",
            ]
        )
    return "\n".join([markdown(lines), *failures(rows)])


def failures(rows: Mapping[str, Row]) -> list[str]:
    return [f"\n{row.contender} failed: {row.failure.splitlines()[0][:160]}" for row in rows.values() if row.failure]


def targets(ratios: Iterable[Ratio]) -> str:
    lines = [["Ratio", "Measured", "At most", "Target"]]
    for ratio in ratios:
        label = f"{ratio.quantity}, {ratio.contender} / {ratio.peer}"
        lines.append(
            [label, f"{ratio.value:.3f}", f"{ratio.target:g}", "met" if ratio.value <= ratio.target else "MISSED"]
        )
    return markdown(lines) if lines[1:] else ""


def markdown(lines: list[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    rule = ["-" * first, *("-" * (width - 1) + ":" for width in widths)]
    padded = ([line[0].ljust(first), *map(str.rjust, line[1:], widths)] for line in [lines[0], rule, *lines[1:]])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in padded)


def plot(models: Mapping[str, Mapping[str, Row]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    panels = (
        ("seconds", 1000, "ms per iteration", "{:.1f}"),
        ("peak_bytes", 1 / _MIB, "peak MiB per rank", "{:.1f}"),
        ("traffic_bytes", 1 / _MIB, "MiB in collectives per iteration", "{:.1f}"),
        ("distance", 1, "distance from the plain result", "{:.0e}"),
    )
    height = sum(1.0 + 0.22 * len(rows) for rows in models.values())
    figure = Figure(figsize=(14, height + 0.4), layout="constrained")
    figure.suptitle(title)
    grid = figure.subplots(len(models), len(panels), squeeze=False, sharey="row")
    for axes, (model, rows) in zip(grid, models.items(), strict=True):
        colors = ["tab:blue" if is_ours(name) else "darkgray" for name in rows]
        for axis, (field, unit, label, form) in zip(axes, panels, strict=True):
            values = [(getattr(row, field) or 0) * unit for row in rows.values()]
            texts = [
                " failed" if row.failure else form.format(v) if v else "0"
                for row, v in zip(rows.values(), values, strict=True)
            ]
            axis.bar_label(axis.barh(list(rows), values, color=colors), texts, padding=2, fontsize=8)
            axis.set_xlabel(label)
            axis.margins(x=0.15)
            axis.spines[["top", "right"]].set_visible(False)
        axes[-1].set_xscale("symlog", linthresh=1e-7)
        axes[-1].set_xticks([0, 1e-6, 1e-4, 1e-2, 1])
        axes[-1].set_xlim(0, 30)
        axes[0].set_ylabel(model, fontweight="bold")
        axes[0].invert_yaxis()
    figure.savefig(path, dpi=110)
