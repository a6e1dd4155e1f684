"""Paths, and the calls that keep a directory's entries the same on every node and on the disk."""

import contextlib
import errno
import os
from pathlib import Path

from gan_zero.checkpoint.errors import CheckpointError
from gan_zero.checkpoint.url import Url, is_scheme, is_url

PathLike = str | os.PathLike[str]
Location = Path | Url


def locate(path: PathLike | Url) -> Location:
    """Return a `Url` for a store's URL, and an absolute `Path` for anything else."""
    if isinstance(path, Url):
        return path
    return Url.parse(os.fspath(path)) if is_url(path) else local_path(path)


def local_path(path: PathLike) -> Path:
    """An absolute path with links resolved, except in its last component."""
    text = os.fspath(path).removeprefix("file://")
    if not text or is_url(text):
        raise CheckpointError(f'"{text}" is not a local path. Use a path on a file system that this node has mounted.')
    whole = Path(os.path.expanduser(text)).absolute()
    return Path(os.path.realpath(whole)) if whole.name == ".." else Path(os.path.realpath(whole.parent), whole.name)


def refuse_flattened_url(path: PathLike) -> None:
    """Raise for a URL that `pathlib` has made a local path, where a checkpoint would be lost with the node."""
    for part in Path(path).parts:
        if part.endswith(":") and is_scheme(part[:-1]):
            raise CheckpointError(
                f'{path} is on this node\'s disk, because `pathlib.Path` turns "{part}//" into "{part}/". Give a URL '
                "as a string, or save to a local folder of another name."
            )


def require_absent(path: Location) -> None:
    """Raise if there is anything at `path`."""
    if path.exists() if isinstance(path, Url) else os.path.lexists(path):
        raise CheckpointError(f"{path} exists. Choose another name, or pass `--force` to overwrite it.")


def revalidate(path: Location) -> None:
    """Drop what this node has cached of the names that lead to `path`, which another node may just have written.

    NFS remembers for up to a minute what a name was, or that there was none. Opening a directory makes it ask again.
    """
    if isinstance(path, Url):
        path.refresh()
        return
    for folder in reversed(path.parents):
        with contextlib.suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


def sync_directory(path: Path) -> None:
    """Put a directory's entries on the disk, where the file system can."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # Writable but not readable.
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
