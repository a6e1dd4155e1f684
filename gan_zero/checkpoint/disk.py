"""The storage for a local or shared file system. `leftovers` has the rule that lets several jobs share a path."""

import contextlib
import dataclasses
import errno
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from gan_zero.checkpoint import directory, leftovers, shards
from gan_zero.checkpoint.directory import is_checkpoint, is_real_directory, swap_in
from gan_zero.checkpoint.errors import CheckpointError, as_checkpoint_error, cancelled_save, foreign_manifest
from gan_zero.checkpoint.interface import Item, Result, noticing_other_jobs
from gan_zero.checkpoint.manifest import MANIFEST, Manifest, current_shards, damaged
from gan_zero.checkpoint.paths import refuse_flattened_url, require_absent, revalidate, sync_directory
from gan_zero.checkpoint.shards import ChecksummedFile, Create, create_file

CACHE_BYTES = 32 * 2**20


@dataclasses.dataclass(frozen=True)
class DiskFiles:
    """The files of a shard directory on a disk."""

    shards: Path
    chunk_bytes: int
    chunks_to_read_ahead = 0  # The kernel does that.

    @property
    def chunks_to_cache(self) -> int:
        return max(CACHE_BYTES // self.chunk_bytes, 1)

    def size(self, name: str) -> int:
        found = (self.shards / name).stat()
        if not stat.S_ISREG(found.st_mode):  # Opening a pipe would wait for ever.
            raise damaged(self.shards / name, "it is not a regular file")
        return found.st_size

    def read(self, name: str, indices: range) -> Iterator[bytearray]:
        with (self.shards / name).open("rb") as file:
            file.seek(indices.start * self.chunk_bytes)
            chunk = bytearray(self.chunk_bytes if indices else 0)
            for _ in indices:
                size = file.readinto(chunk)
                yield chunk if size == len(chunk) else chunk[:size]


@dataclasses.dataclass
class DiskSave:
    """One save to a disk. Rank 0 creates it, and commits or abandons it.

    A directory that exists gets a fresh shard directory and then a new manifest. Anything else is built under a
    temporary name and renamed, so that `path` never names half a checkpoint.

    A commit cancels the saves to `path` that began earlier. So a killed job's files go, wherever it ran, and a stalled
    job can't wake up later and overwrite newer work.
    """

    path: Path
    shards: Path
    _earlier_temporaries: list[Path] = dataclasses.field(default_factory=list)
    _earlier_shards: set[Path] = dataclasses.field(default_factory=set)
    _commit_started: bool = False

    @classmethod
    def create(cls, path: Path) -> "DiskSave":
        """Make the new shard directory, after deleting what killed saves have left at `path`."""
        with as_checkpoint_error("create", path):
            refuse_flattened_url(path)
            revalidate(path / MANIFEST)
            _refuse_foreign(path)
            _make_directories(path.parent)
            temporaries, earlier = leftovers.sweep_temporaries(path), set()
            if not is_real_directory(root := path):
                (root := leftovers.temporary_beside(path)).mkdir()
            with _as_cancelled(path, errno.ENOENT, errno.ESTALE):
                if root == path:
                    found, current = leftovers.find_shards(path), current_shards(path)
                    earlier = {each for each in found if each.name != current}
                    # Before writing more: a killed save's shards may be what filled the disk.
                    leftovers.discard_shards(path, [each for each in earlier if not leftovers.is_being_written(each)])
                return cls(path, leftovers.create_shards(root), temporaries, earlier)

    @property
    def file_bytes(self) -> int:
        return shards.FILE_BYTES

    def is_visible(self) -> bool:
        return os.path.exists(self.shards)

    def require_pending(self) -> None:
        revalidate(pending := leftovers.pending_manifest(self.shards))
        if not os.path.exists(pending):
            raise cancelled_save(self.path)

    def creating(self) -> contextlib.AbstractContextManager[Create]:
        return contextlib.nullcontext(lambda name: create_file(self.shards / name))

    def commit(self, manifest: Manifest) -> None:
        """Make the checkpoint current, once every rank's files are on the disk, then delete what it replaces."""
        root, pending = self.shards.parent, leftovers.pending_manifest(self.shards)
        with noticing_other_jobs(self), as_checkpoint_error("commit", self.path):
            with create_file(pending, existing=True) as file:
                file.write(manifest.encode())
            sync_directory(self.shards)
            sync_directory(root)
            self._commit_started = True
            os.replace(pending, root / MANIFEST)
        with as_checkpoint_error("commit", self.path):
            if root == self.path:
                with contextlib.suppress(FileNotFoundError):  # Another job has removed it already.
                    sync_directory(root)
            else:
                self._move_into_place(root)
        self._clean_up()

    def abandon(self) -> None:
        """Delete what a failed save wrote, unless it did become the checkpoint."""
        if self.shards.parent != self.path:
            leftovers.delete(self.shards.parent)
            return
        leftovers.discard_shards(self.path, [self.shards])
        if not self._commit_started:
            leftovers.delete(self.shards)

    def _move_into_place(self, root: Path) -> None:
        with _as_cancelled(self.path, errno.ENOENT, errno.ESTALE, errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
            sync_directory(root)
            revalidate(self.path)
            if os.path.lexists(self.path) and not is_real_directory(self.path):
                swap_in(root, self.path)
            else:
                os.rename(root, self.path)  # Fails if there is a directory with anything in it.
                sync_directory(self.path.parent)

    def _clean_up(self) -> None:
        """Delete the replaced shards and those of earlier saves, but not those of a save that began later."""
        for temporary in self._earlier_temporaries:
            leftovers.discard_temporary(temporary, self.path)
        with contextlib.suppress(OSError):
            found = leftovers.find_shards(self.path) - {self.path / self.shards.name}
            later = set(filter(leftovers.is_being_written, found - self._earlier_shards))
            leftovers.discard_shards(self.path, found - later)


class Disk:
    """The `Storage` for a `Path`."""

    is_checkpoint = staticmethod(directory.is_checkpoint)
    raise_if_lost = staticmethod(directory.raise_if_lost)
    remove = staticmethod(directory.remove)
    link = staticmethod(directory.link)

    def resolve(self, path: Path) -> Path:
        return Path(os.path.realpath(path))

    def files(self, shards: Path, chunk_bytes: int, world_size: int) -> DiskFiles:
        return DiskFiles(shards, chunk_bytes)

    def begin(self, path: Path) -> DiskSave:
        return DiskSave.create(path)

    def join(self, path: Path, shards: Path) -> DiskSave:
        return DiskSave(path, shards)

    @contextlib.contextmanager
    def atomic_file(self, path: Path, overwrite: bool) -> Iterator[ChecksummedFile]:
        temporary = leftovers.temporary_beside(path)
        with as_checkpoint_error("write", path):
            path.parent.mkdir(parents=True, exist_ok=True)
            leftovers.sweep_temporaries(path)
            try:
                with create_file(temporary, shown_as=path) as file:
                    yield file
                if overwrite:
                    os.replace(temporary, path)
                else:
                    try:
                        os.link(temporary, path)  # Unlike a rename, this fails if the name was taken meanwhile.
                    except OSError:  # It was, or the file system has no hard links.
                        require_absent(path)
                        os.replace(temporary, path)
                sync_directory(path.parent)
            finally:
                temporary.unlink(missing_ok=True)

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        return map(function, items)


@contextlib.contextmanager
def _as_cancelled(path: Path, *numbers: int) -> Iterator[None]:
    """Report these error numbers as a save that another job has cancelled."""
    try:
        yield
    except OSError as error:
        if error.errno in numbers:
            raise cancelled_save(path) from error
        raise


def _refuse_foreign(path: Path) -> None:
    """Raise if a save to `path` would replace something that is neither a checkpoint nor a plain file."""
    try:
        mode = path.stat().st_mode
    except OSError:
        return
    if stat.S_ISREG(mode):
        return
    if not stat.S_ISDIR(mode):
        raise CheckpointError(f"{path} is neither a file nor a directory. Save to another path.")
    if path.is_symlink() and not is_checkpoint(path) and path.is_dir():
        raise CheckpointError(
            f"{path} is a link to a directory that is not a checkpoint, and saving would replace the link. "
            f"Save to a name inside it, or to {path.resolve()}."
        )
    # Twice, since another job may just be committing a checkpoint, or removing one.
    if all(os.path.lexists(path / MANIFEST) and not is_checkpoint(path) for _ in range(2)):
        raise foreign_manifest(path / MANIFEST)


def _make_directories(path: Path) -> None:
    if not path.is_dir():
        _make_directories(path.parent)
        path.mkdir(exist_ok=True)
        sync_directory(path.parent)
