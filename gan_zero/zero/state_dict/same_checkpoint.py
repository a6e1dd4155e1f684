"""Checking that all ranks load the same checkpoint. Paths say nothing: each node may have a copy of its own."""

import os
import zipfile
from collections.abc import Mapping
from typing import Any

from gan_zero.checkpoint import CheckpointError, pickles
from gan_zero.comm.errors import by_rank
from gan_zero.comm.group import Group
from gan_zero.zero.state_dict.contents import fingerprint

_COMPARED = ("state_dict", "optimizer_states", "global_step", "epoch")


def require_all_or_none(group: Group, path: Any) -> None:
    """Raise if only some ranks have a `path` to load. Collective."""
    paths = group.collect("choosing a checkpoint to load", os.fspath(path) if path else None)
    if any(paths) and not all(paths):
        raise CheckpointError(
            f"Only some ranks have a checkpoint to load ({by_rank([each or 'none' for each in paths])}). Pass the "
            "same `ckpt_path` on every rank, and check that every node can see it."
        )


def require_same(group: Group, path: Any, contents: str) -> None:
    """Raise unless all ranks have the same fingerprint of their checkpoint's `contents`. Collective."""
    found = group.collect("comparing the ranks' checkpoints", (contents, os.fspath(path)))
    if len({each for each, _ in found}) > 1:
        described = by_rank([f"{path}, with contents {each[:8]}" for each, path in found])
        raise CheckpointError(
            f"The ranks would load different checkpoints ({described}). Nothing was loaded. Choose the checkpoint on "
            "rank 0 and broadcast its path, and check that any copies on the nodes are up to date."
        )


def load_file(path: Any, *, weights_only: bool) -> tuple[Any, str]:
    """Return an ordinary checkpoint and its fingerprint. It is mapped into memory, and read only where it is used."""
    records = _records(path)
    checkpoint = pickles.load(path, mmap=records is not None, weights_only=weights_only)
    if records != _records(path):
        raise CheckpointError(f"A newer save replaced {path} while it was being read. Open it again.")
    if records is None or not all(checksum for name, _, checksum in records if name == "data.pkl"):
        return checkpoint, fingerprint_of_dict(checkpoint)  # Torch can be told to write no checksums.
    return checkpoint, fingerprint(records)


def fingerprint_of_dict(checkpoint: Mapping[str, Any]) -> str:
    """Return the fingerprint of a checkpoint that has no checksums. It reads every weight."""
    return fingerprint([checkpoint.get(key) for key in _COMPARED])


def _records(path: Any) -> list[tuple[str, int, int]] | None:
    """Return the name, size and checksum of each record in the archive, or `None` for torch's oldest format."""
    if not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        # Each name begins with that of the file when it was saved.
        records = [(each.filename.partition("/")[2], each.file_size, each.CRC) for each in archive.infolist()]
    return sorted(record for record in records if record[0] != ".data/serialization_id")
