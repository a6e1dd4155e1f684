"""The storage for fsspec's URLs. `markers` has the rule that keeps a checkpoint whole, and `transfers` moves it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator

from gan_zero.checkpoint import markers, transfers
from gan_zero.checkpoint.errors import (
    CheckpointError,
    as_checkpoint_error,
    cancelled_save,
    foreign_manifest,
    not_removed,
)
from gan_zero.checkpoint.interface import Item, Result
from gan_zero.checkpoint.manifest import MANIFEST, Manifest, current_shards, names_the_format
from gan_zero.checkpoint.markers import PUBLISHING, Marker
from gan_zero.checkpoint.paths import Location, require_absent
from gan_zero.checkpoint.shards import ChecksummedFile, Create
from gan_zero.checkpoint.url import ChangedError, Url


@dataclasses.dataclass
class StoreSave:
    """One save to a store.

    It puts its files in a fresh shard directory, and then replaces the manifest in one request.

    As on a disk, a commit cancels the saves to `path` that began earlier.
    """

    path: Url
    shards: Url
    _earlier: list[Marker] = dataclasses.field(default_factory=list)
    _commit_started: bool = False

    @property
    def file_bytes(self) -> int:
        return transfers.FILE_BYTES

    @property
    def _pending(self) -> Marker:
        return Marker.of(self.path, self.shards.name)

    @property
    def _publishing(self) -> Marker:
        return Marker.of(self.path, self.shards.name, PUBLISHING)

    def is_visible(self) -> bool:
        with as_checkpoint_error("write", self.path):
            return self._pending.beside(self.path).is_file()

    def require_pending(self) -> None:
        if not self.is_visible():
            raise cancelled_save(self.path)

    def creating(self) -> contextlib.AbstractContextManager[Create]:
        return transfers.uploading(self.shards)

    def commit(self, manifest: Manifest) -> None:
        with as_checkpoint_error("commit", self.path):
            while not self._publish(manifest.encode()):
                self._commit_started = False
        with contextlib.suppress(OSError):  # What stays is harmless, and a later save tries again.
            self._publishing.beside(self.path).unlink()
            markers.clean_up(self.path, self._pending)

    def abandon(self) -> None:
        """Delete the shards. The pending marker stays, because a rank that is taken for lost may still be uploading."""
        if not self._commit_started:  # A request that failed may yet have been carried out.
            with contextlib.suppress(OSError):
                self._publishing.beside(self.path).unlink()
                markers.delete_shards(self.shards)

    def _publish(self, text: bytes) -> bool:
        """Upload the manifest. Returns False if another job's came in between, and the store refused this one.

        A later save cancels this one before it writes its manifest. So either the check or the upload fails after that.
        """
        manifest = (self.path / MANIFEST).if_unchanged()
        self._publishing.put(self.path)
        self.require_pending()
        markers.cancel(self.path, self._earlier)
        self._commit_started = True
        try:
            manifest.write_at_once(text, scratch=self.shards / MANIFEST)
        except ChangedError:  # Also by this very upload, if only its answer was lost.
            return current_shards(self.path) == self.shards.name
        return True


@dataclasses.dataclass(frozen=True)
class ObjectStore:
    """The `Storage` for a `Url`."""

    _store: Url  # Any path on it.

    def is_checkpoint(self, path: Url) -> bool:
        # Another job may be removing it.
        with as_checkpoint_error("read", path), contextlib.suppress(FileNotFoundError):
            return not path.is_file() and (path / MANIFEST).is_file() and _has_our_manifest(path)
        return False

    def raise_if_lost(self, path: Url) -> None:
        with as_checkpoint_error("read", path):
            path.require_bucket()
            # In this order, since a save has its marker from before its first shard until after its manifest.
            has_shards = any((path / shards).sizes() for shards in markers.find_shards(path))
            is_unmarked = has_shards and not any(marker.is_for(path) for marker in markers.find_markers(path))
            if is_unmarked and not (path / MANIFEST).is_file():
                raise CheckpointError(
                    f"{path} has shards but no {MANIFEST}, and no save was killed there. Finish copying it, or resume "
                    "from another checkpoint by its path. To start from step 0, delete it."
                )

    def resolve(self, path: Url) -> Url:
        return path

    def files(self, shards: Url, chunk_bytes: int, world_size: int) -> transfers.StoreFiles:
        return transfers.StoreFiles(shards, chunk_bytes, world_size)

    def begin(self, path: Url) -> StoreSave:
        with as_checkpoint_error("create", path):
            if path.is_bucket:
                raise CheckpointError(f"{path} is a bucket. Save to a name inside it, such as {path / 'last.ckpt'}.")
            path.require_whole_writes()
            if path.is_file():
                raise CheckpointError(
                    f"{path} is a file, and a store can't replace it with a directory in one step. Save to another "
                    "name, or delete the file."
                )
            with contextlib.suppress(FileNotFoundError):  # Another job may be removing the checkpoint.
                if (path / MANIFEST).is_file() and not _has_our_manifest(path):
                    raise foreign_manifest(path / MANIFEST)
            earlier = markers.find_markers(path)
            own = markers.mark(path)
            markers.sweep(path, earlier, own)
        return StoreSave(path, path / own.shards, earlier)

    def join(self, path: Url, shards: Url) -> StoreSave:
        return StoreSave(path, shards)

    @contextlib.contextmanager
    def atomic_file(self, path: Url, overwrite: bool) -> Iterator[ChecksummedFile]:
        with as_checkpoint_error("write", path):
            path.require_whole_writes()
            with path.streaming() as write:
                yield (file := ChecksummedFile(write))
                file.flush()
                if not overwrite:
                    require_absent(path)

    def remove(self, path: Url) -> None:
        with as_checkpoint_error("remove", path):
            if path.is_file():
                path.unlink()
            elif markers.find_shards(path) or self.is_checkpoint(path):
                markers.cancel(path, markers.find_markers(path))
                own = markers.mark(path)
                (path / MANIFEST).unlink()
                markers.clean_up(path, own)
            elif path.sizes():
                raise not_removed(path)
        path.refresh()

    def link(self, target: Location, path: Url) -> None:
        raise CheckpointError(f"Could not link {path}: a store has no links. Use `save_last=True`.")

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        return transfers.concurrently(self._store, function, items)


def _has_our_manifest(path: Url) -> bool:
    """Return whether the manifest in `path` is ours. A damaged one is known by the shards beside it."""
    return names_the_format(path / MANIFEST) or bool(markers.find_shards(path))
