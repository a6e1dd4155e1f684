"""Marks the saves that are under way on a store, and deletes the shards that no save can commit any more.

A store has no rename and no lock, but it lists what has been written. A save puts a `pending` marker beside its path
before any shard. To commit, it puts a `publishing` marker, checks that the pending one is still there, and only then
writes the manifest. To cancel a save, another job deletes its pending marker, and only then looks for markers. So one
of the two always sees the other, and shards are deleted only when they have no marker and the manifest names others.

A job may be suspended for any time after its check, and no other job can tell it from a killed one. So age never
removes a publishing marker: it stays until its manifest has arrived, or its own save knows that it never will.

Only names that match this module's patterns are ever deleted; a name read from a manifest never is.
"""

import contextlib
import json
import re
import secrets
from collections.abc import Iterable
from typing import NamedTuple

from gan_zero.checkpoint import leftovers
from gan_zero.checkpoint.manifest import MANIFEST, SHARD_DIRECTORY, current_shards
from gan_zero.checkpoint.transfers import concurrently
from gan_zero.checkpoint.url import Url

PENDING, PUBLISHING = "pending", "publishing"  # A listing comes to them in this order, as a commit needs.
# Lightning resumes from names such as *hpc_ckpt_*, so a marker's name has only a hash of the path's. It holds the rest.
_MARKER = re.compile(rf"\.gan-zero-([0-9a-f]{{8}})-({SHARD_DIRECTORY.pattern})\.({PENDING}|{PUBLISHING})")
_MARKER_BYTES = 2**13


class Marker(NamedTuple):
    """A small file beside a checkpoint, which says that the save of one shard directory is under way."""

    target: str  # The hash of the checkpoint's name.
    shards: str
    state: str

    @classmethod
    def of(cls, path: Url, shards: str, state: str = PENDING) -> "Marker":
        return cls(leftovers.short_hash(path.name), shards, state)

    def beside(self, path: Url) -> Url:
        """Return the marker's own path, in the directory of `path`."""
        return path.parent / f".gan-zero-{self.target}-{self.shards}.{self.state}"

    def is_for(self, path: Url) -> bool:
        return self.target == leftovers.short_hash(path.name)

    def put(self, path: Url) -> "Marker":
        """Write the marker, and return it."""
        self.beside(path).write_bytes(json.dumps(path.name).encode())
        return self


def mark(path: Url) -> Marker:
    """Write a new pending marker.

    It comes before any change to `path`, so that a later save finds what a kill leaves.
    """
    return Marker.of(path, f"shards-{secrets.token_hex(8)}").put(path)


def find_markers(path: Url) -> list[Marker]:
    """Return the markers of all checkpoints in the directory of `path`."""
    return [Marker(*match.groups()) for match in map(_MARKER.fullmatch, path.parent.sizes()) if match]


def find_shards(path: Url) -> set[str]:
    """Return the names of the shard directories in `path`."""
    return set(filter(SHARD_DIRECTORY.fullmatch, path.sizes()))


def cancel(path: Url, markers: Iterable[Marker]) -> None:
    """Delete the pending markers of `path`. Those saves that are not publishing yet will never commit."""
    for marker in markers:
        if marker.is_for(path) and marker.state == PENDING:
            marker.beside(path).unlink()


def clean_up(path: Url, own: Marker) -> None:
    """Delete the shards that no save can commit, and then the caller's marker, whose own save is over."""
    # In this order: shards that had no marker after they were listed can't be committed after the manifest is read.
    unused = find_shards(path) - {marker.shards for marker in find_markers(path) if marker != own}
    if unused and (path / MANIFEST).is_file():
        if (current := current_shards(path)) is None:  # There is no telling which shards matter.
            return
        unused.discard(current)
    for shards in unused:
        delete_shards(path / shards)
    path.rmdir()
    own.beside(path).unlink()


def delete_shards(shards: Url) -> None:
    """Delete a shard directory file by file, since fsspec's `rm` would read a name such as "run[1]" as a pattern."""
    list(concurrently(shards, Url.unlink, (shards / name for name in shards.sizes())))
    shards.rmdir()


def sweep(path: Url, markers: Iterable[Marker], own: Marker) -> None:
    """Clean up after the saves and removals in this directory that are over, or silent for long. Errors are ignored."""
    for marker in markers:
        with contextlib.suppress(OSError, ValueError):
            name = json.loads(marker.beside(path).read(0, _MARKER_BYTES))
            if not isinstance(name, str) or "/" in name or not marker.is_for(other := path.parent / name):
                continue
            if marker.state == PUBLISHING:
                is_over = current_shards(other) == marker.shards
            else:
                is_over = _is_abandoned(other, marker, now=own.beside(path))
            if is_over:
                sweeper = mark(other)
                marker.beside(path).unlink()
                clean_up(other, sweeper)


def _is_abandoned(path: Url, marker: Marker, now: Url) -> bool:
    """Return whether a save has written nothing for long. `now` is a file just written, to read the store's clock."""
    limit = now.modified().timestamp() - leftovers.ABANDONED_SECONDS
    if marker.beside(path).modified().timestamp() > limit:
        return False
    files = (path / marker.shards).glob("*")
    return all(time.timestamp() <= limit for time in concurrently(path, Url.modified, files))
