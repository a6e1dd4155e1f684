"""Names, sizes and tables for people to read."""

import unicodedata
from collections.abc import Sequence

_WIDEST_COLUMN = 200  # A longer cell sticks out, instead of widening every row.


def readable_size(count: float) -> str:
    """Return a number of bytes as text, such as "1.5 GB"."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale * 0.99995:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def readable_time(seconds: float) -> str:
    """Return a duration as text, such as "12.5 ms"."""
    return f"{seconds:.2f} s" if seconds >= 0.99995 else f"{1000 * seconds:.1f} ms"


def printable(text: str, limit: int | None = None) -> str:
    """One line, in which what a terminal would obey or hide is written as an escape. It is cut after `limit`."""
    if limit is not None and len(text) > limit:
        text = f"{text[:limit]}..."
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def listed(names: Sequence[str], most: int = 20) -> str:
    """Join the first `most` names with commas, and count the rest."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def align(rows: Sequence[Sequence[str]], left: int | None = None) -> list[str]:
    """Lines in which the first `left` columns, or all, are flush left, and the others flush right."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(_width(row[i]) for row in rows if i < len(row)) for i in range(max(map(len, rows)))]

    def pad(cell: str, column: int) -> str:
        room = " " * (min(widths[column], _WIDEST_COLUMN) - _width(cell))
        return cell + room if left is None or column < left else room + cell

    return ["  ".join(pad(cell, column) for column, cell in enumerate(row)).rstrip() for row in rows]


def _width(text: str) -> int:
    """Return how many columns of a terminal the text takes."""
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)
