"""Sizes and tables for people to read."""

from collections.abc import Sequence


def readable_size(count: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale * 0.99995:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def align(rows: Sequence[Sequence[str]], left: int | None = None) -> list[str]:
    """Lines in which the first `left` columns, or all, are flush left, and the others flush right."""
    widths = [max(len(row[i]) for row in rows if i < len(row)) for i in range(max(map(len, rows)))]
    left = len(widths) if left is None else left
    return [
        "  ".join(cell.ljust(widths[i]) if i < left else cell.rjust(widths[i]) for i, cell in enumerate(row)).rstrip()
        for row in rows
    ]
