"""A memory report as text."""

from gan_zero.memory.accounting import KINDS
from gan_zero.memory.measurements import Measurements
from gan_zero.reports.common import MOST_RANKS_LISTED, describe_setup
from gan_zero.text import align, printable, readable_size


def title_of(report: Measurements) -> str:
    """Return the heading, with the number of ranks and the settings."""
    return f"Memory on {describe_setup(report.world_size, report._settings, report._shard_size)}"


def places_of(report: Measurements) -> dict[str, str]:
    """The places worth showing, with their headings. Without offload, the host has only the optimizers' step counts."""
    places = {"device": "GPU" if report._on_gpu else "device (CPU)"}
    if 100 * max(report.bytes(place="host")) > max(report.bytes()):
        places["host"] = "host (offloaded)"
    return places


def format_report(report: Measurements) -> str:
    """Return the report as a table with its notes."""
    listed = report.world_size <= MOST_RANKS_LISTED
    columns = [f"rank {rank}" for rank in range(report.world_size)] if listed else ["least", "most", "on rank"]
    columns += ["all ranks"] * (report.world_size > 1)

    def cells(counts: list[int], summed: bool = True) -> list[str]:
        texts = [readable_size(count) for count in (counts if listed else (min(counts), max(counts)))]
        if not listed:
            texts.append("all" if texts[0] == texts[1] else str(counts.index(max(counts))))
        return texts + [readable_size(sum(counts)) if summed else ""] * (report.world_size > 1)

    rows: list[list[str]] = []
    for place, heading in places_of(report).items():
        rows += [[], [heading, "", *columns]]
        for player in report.players:
            label = f"  {player}"
            for kind in KINDS:
                if any(counts := report.bytes(player=player, kind=kind, place=place)):
                    rows.append([label, kind, *cells(counts)])
                    label = ""
        rows.append(["  model state", "", *cells(report.bytes(place=place))])
    if report.peaks:
        rows += [[], ["peak of phase", "", *columns[: len(columns) - (report.world_size > 1)]]]
        rows += [[f"  {phase}", "", *cells(counts, summed=False)] for phase, counts in report.peaks.items()]

    notes = ["Model state counts the most gradients that were held at the same time."]
    if report.peaks:
        notes.append(f"Peaks include activations{'' if report._on_gpu else ', and on the CPU the rest of the heap'}.")
    if report._waiting:
        notes.append(f"Not stepped yet, so more is to come: {printable(', '.join(report._waiting))}.")
    return "\n".join([title_of(report), *align(rows, left=2), "", *notes])
