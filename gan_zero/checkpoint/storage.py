"""Chooses the storage for a path."""

from contextlib import AbstractContextManager
from pathlib import Path

from gan_zero.checkpoint.disk import Disk
from gan_zero.checkpoint.errors import CheckpointError
from gan_zero.checkpoint.interface import Storage
from gan_zero.checkpoint.object_store import ObjectStore
from gan_zero.checkpoint.paths import Location, PathLike, locate
from gan_zero.checkpoint.shards import ChecksummedFile
from gan_zero.checkpoint.url import Url, is_url


def storage_of(path: Location) -> Storage:
    return ObjectStore(path) if isinstance(path, Url) else Disk()


def is_checkpoint(path: PathLike | Url) -> bool:
    """Whether a save was committed to `path`. It may have been damaged since. Raises if a store doesn't answer."""
    try:
        path = locate(path)
    except CheckpointError:
        return False
    return storage_of(path).is_checkpoint(path)


def raise_if_lost(path: PathLike) -> None:
    """Raise if there is nothing at `path`, but there are signs that there should be."""
    storage_of(location := locate(path) if is_url(path) else Path(path)).raise_if_lost(location)


def remove(path: PathLike | Url) -> None:
    """Delete a checkpoint, a plain file or a link, if it exists. Call it on one rank.

    Other files in a checkpoint's directory are kept, and so is what a link points to.
    """
    storage_of(path := locate(path)).remove(path)


def atomic_file(path: Location, overwrite: bool) -> AbstractContextManager[ChecksummedFile]:
    """Return a context that writes one ordinary file, which appears whole or not at all."""
    return storage_of(path).atomic_file(path, overwrite)


def link(target: Location, path: Location) -> None:
    """Make `path` a link to the checkpoint at `target`."""
    storage_of(path).link(target, path)
