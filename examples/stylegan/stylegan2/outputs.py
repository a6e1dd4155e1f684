"""Checks on where a command is about to write."""

from collections.abc import Sequence
from pathlib import Path

from .errors import InputError, listing


def require_free(paths: Sequence[Path]) -> None:
    if taken := [str(path) for path in paths if path.exists()]:
        raise InputError(f"These files are already there:{listing(taken)}Choose another place, or add --overwrite.")


def make_folder(outdir: Path) -> None:
    try:
        outdir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Can't make {outdir}: {error.strerror}. Choose another --outdir.") from None
