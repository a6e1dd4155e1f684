"""What the format needs of a place that keeps checkpoints. `disk` and `object_store` provide it.

Looking at a path takes no interface: `Path` and `Url` both have `is_file`, `exists`, `stat` and `glob`.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

from gan_zero.checkpoint.manifest import Manifest
from gan_zero.checkpoint.paths import Location
from gan_zero.checkpoint.shards import ChecksummedFile, Create

Item = TypeVar("Item")
Result = TypeVar("Result")


class Files(Protocol):
    """The files of one shard directory, which never change once they are written."""

    @property
    def chunks_to_cache(self) -> int:
        """The most chunks that a reader keeps in memory."""

    @property
    def chunks_to_read_ahead(self) -> int:
        """The most chunks that a reader fetches at once before it needs them."""

    def size(self, name: str) -> int:
        """Return a file's size in bytes. Raise `FileNotFoundError` if it is missing."""

    def read(self, name: str, indices: range) -> Iterator[bytearray]:
        """Yield these chunks of a file. The next one may overwrite each."""


class Save(Protocol):
    """One rank's view of a save that is under way. Rank 0 commits or abandons it."""

    @property
    def path(self) -> Location: ...

    @property
    def shards(self) -> Location: ...

    @property
    def file_bytes(self) -> int:
        """The most tensor data for one file."""

    def is_visible(self) -> bool:
        """Whether this rank sees what rank 0 made at the start."""

    def require_pending(self) -> None:
        """Raise if another job has cancelled this save."""

    def creating(self) -> contextlib.AbstractContextManager[Create]:
        """Return a context that gives a function to make files in `shards`. They are durable when it ends."""

    def commit(self, manifest: Manifest) -> None:
        """Make the checkpoint current in one step, then delete what it replaces."""

    def abandon(self) -> None:
        """Delete what a failed save wrote, unless it may have become the checkpoint."""


@contextlib.contextmanager
def noticing_other_jobs(save: Save) -> Iterator[None]:
    """Report an `OSError` as a cancellation if the save was cancelled, since its files have then vanished."""
    try:
        yield
    except OSError:
        save.require_pending()
        raise


class Storage(Protocol):
    """The operations on checkpoints in one kind of place. Each path is of that kind: a `Path` or a `Url`."""

    def is_checkpoint(self, path: Any) -> bool:
        """Return whether a save was committed to `path`."""

    def raise_if_lost(self, path: Any) -> None:
        """Raise if there is nothing at `path`, but there are signs that there should be."""

    def resolve(self, path: Any) -> Location:
        """Return the path with its links followed."""

    def files(self, shards: Any, chunk_bytes: int, world_size: int) -> Files:
        """Return a reader of the files in a shard directory."""

    def begin(self, path: Any) -> Save:
        """Start a save to `path`. Call it on rank 0."""

    def join(self, path: Any, shards: Any) -> Save:
        """Return another rank's view of the save that rank 0 has begun."""

    def atomic_file(self, path: Any, overwrite: bool) -> contextlib.AbstractContextManager[ChecksummedFile]:
        """Return a context that writes one ordinary file, which appears whole or not at all."""

    def remove(self, path: Any) -> None:
        """Delete a checkpoint, a file or a link, if it exists."""

    def link(self, target: Any, path: Any) -> None:
        """Make `path` a link to the checkpoint at `target`."""

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Apply a function that waits for the storage to each item, several at once if the storage allows."""
