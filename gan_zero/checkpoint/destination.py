"""One save to a disk, and its commit. Other jobs may be saving to the same path; `leftovers` has the rule for that."""

import contextlib
import dataclasses
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from gan_zero.checkpoint import leftovers, shards
from gan_zero.checkpoint.directory import is_checkpoint, is_real_directory, swap_in
from gan_zero.checkpoint.errors import CheckpointError, as_checkpoint_error, cancelled_save, foreign_manifest
from gan_zero.checkpoint.interface import noticing_other_jobs
from gan_zero.checkpoint.manifest import MANIFEST, Manifest
from gan_zero.checkpoint.paths import refuse_flattened_url, revalidate, sync_directory
from gan_zero.checkpoint.shards import Create, create_file


@dataclasses.dataclass
class Destination:
    """Rank 0 creates it, and commits or abandons it.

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
    def create(cls, path: Path) -> "Destination":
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
                    earlier = leftovers.find_shards(path) - {leftovers.current_shards(path)}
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
        self._clear_up()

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

    def _clear_up(self) -> None:
        for temporary in self._earlier_temporaries:
            leftovers.discard_temporary(temporary, self.path)
        with contextlib.suppress(OSError):
            found = leftovers.find_shards(self.path) - {self.path / self.shards.name}
            later = set(filter(leftovers.is_being_written, found - self._earlier_shards))
            leftovers.discard_shards(self.path, found - later)


@contextlib.contextmanager
def _as_cancelled(path: Path, *numbers: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in numbers:
            raise cancelled_save(path) from error
        raise


def _refuse_foreign(path: Path) -> None:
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
