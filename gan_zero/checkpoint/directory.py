"""Puts a checkpoint directory in place, and takes it away, so that a kill at any point leaves a whole one or none.

Only names that match this module's patterns are ever deleted; a name read from a manifest never is.
"""

import contextlib
import ctypes
import dataclasses
import errno
import os
import re
import secrets
import shutil
import socket
import time
from pathlib import Path

import xxhash

from gan_zero.checkpoint.errors import CheckpointError, naming
from gan_zero.checkpoint.manifest import FORMAT, MANIFEST, SHARD_DIRECTORY, Manifest
from gan_zero.checkpoint.shards import write_bytes

PathLike = str | os.PathLike[str]

REPLACED_SUFFIX = ".replaced-"
ABANDONED_SECONDS = 3600  # Without a write, after which another machine's temporary is taken for a leftover.

# Lightning resumes from names such as last*.ckpt and *hpc_ckpt_*, so a temporary holds only a hash of the real name.
_TEMPORARY = re.compile(r"\.gan-zero-(?P<target>[0-9a-f]{8})-(?P<host>[0-9a-f]{8})-(?P<pid>\d{1,9})-[0-9a-f]{16}\.tmp")


def local_path(path: PathLike) -> Path:
    """An absolute path with links resolved, except in its last component."""
    text = os.fspath(path).removeprefix("file://")
    if not text or re.match(r"[A-Za-z][\w+.-]*://", text):
        raise CheckpointError(
            f'"{text}" is not a local path. Use a directory on a file system that every rank has mounted, '
            "and copy checkpoints to and from remote storage separately."
        )
    whole = Path(text).expanduser().absolute()
    return Path(os.path.realpath(whole)) if whole.name == ".." else Path(os.path.realpath(whole.parent), whole.name)


def is_checkpoint(path: PathLike) -> bool:
    """Whether `path` is a directory that a save was committed to. It may have been damaged since."""
    try:
        folder = local_path(path)
        with (folder / MANIFEST).open("rb") as file:
            return re.search(rf'"format":\s*"{FORMAT}"'.encode(), file.read(256)) is not None or bool(_shards(folder))
    except OSError:
        return False


def remove(path: PathLike) -> None:
    """Delete a checkpoint, a plain file or a link, if it exists. Call it on one rank.

    Other files in a checkpoint's directory are kept, and so is what a link points to.
    """
    path = local_path(path)
    with naming("remove", path):
        if path.is_symlink() or not path.is_dir():
            path.unlink(missing_ok=True)
            return
        ours = _shards(path) + ([path / MANIFEST] if is_checkpoint(path) else [])
        if set(path.iterdir()) == set(ours) and not os.path.ismount(path):
            trash = temporary_beside(path)
            os.rename(path, trash)
            sync_directory(path.parent)
            _delete(trash)
        elif ours:
            (path / MANIFEST).unlink(missing_ok=True)
            sync_directory(path)
            for shards in _shards(path):
                _delete(shards)
        else:
            raise CheckpointError(f"{path} is not a checkpoint, so it was not removed. Delete it yourself if need be.")


def link(target: Path, path: Path) -> None:
    """Point `path` at `target`, so that it never names nothing. It may be a link, a file or a checkpoint now."""
    if target == path:
        return
    with naming("link", path):
        is_directory = path.is_dir() and not path.is_symlink()
        if is_directory and set(path.iterdir()) != {path / MANIFEST, *_shards(path)}:
            raise CheckpointError(f"{path} holds more than a checkpoint, and a link would replace it. Move it away.")
        new = temporary_beside(path)
        try:
            os.symlink(os.path.relpath(target, path.parent), new)
        except OSError as error:
            raise CheckpointError(
                f"Could not link {path}: {error.strerror}. If the file system has no links, use `save_last=True`."
            ) from error
        if is_directory:
            _swap_in(new, path)
        else:
            os.replace(new, path)
            sync_directory(path.parent)


@dataclasses.dataclass
class Destination:
    """Where one save goes, managed by rank 0.

    A directory that exists gets a fresh shard directory and then a new manifest. Anything else is built under a
    temporary name and renamed, so that `path` never names half a checkpoint.
    """

    path: Path
    root: Path
    shards: Path
    _commit_started: bool = False

    @classmethod
    def create(cls, path: Path) -> "Destination":
        with naming("create", path):
            _refuse_foreign(path)
            _make_directories(path.parent)
            sweep_temporaries(path)
            in_place = path.is_dir() and not path.is_symlink()
            root = path if in_place else temporary_beside(path)
            if in_place:
                _sweep_uncommitted(path)
            shards = root / f"shards-{secrets.token_hex(8)}"
            shards.mkdir(parents=True)
        return cls(path, root, shards)

    def commit(self, manifest: Manifest) -> None:
        """Make the checkpoint current, once every rank's files are on the disk, then delete what it replaces."""
        pending = self.shards / f"{MANIFEST}.tmp"
        write_bytes(pending, manifest.encode())
        with naming("commit", self.path):
            sync_directory(self.shards)
            sync_directory(self.root)
            self._commit_started = True
            os.replace(pending, self.root / MANIFEST)
            sync_directory(self.root)
            if self.root != self.path:
                _move_into_place(self.root, self.path)
            for shards in _shards(self.path):
                if shards.name != self.shards.name:
                    _delete(shards)

    def abandon(self) -> None:
        """Delete what a failed save wrote, unless it did become the checkpoint."""
        if self.root != self.path:
            _delete(self.root)
        elif not self._commit_started:
            _delete(self.shards)
        else:
            _sweep_uncommitted(self.path)


def temporary_beside(path: Path) -> Path:
    """An unused name in the directory of `path`, which `sweep_temporaries` will clear if this process doesn't."""
    owner = f"{_short_hash(socket.gethostname())}-{os.getpid()}"
    return path.with_name(f".gan-zero-{_short_hash(path.name)}-{owner}-{secrets.token_hex(8)}.tmp")


def sweep_temporaries(path: Path) -> None:
    """Clear what killed processes left beside `path`. Another job may be saving other names in the same directory."""
    with contextlib.suppress(OSError):
        for name in os.listdir(path.parent):
            match = _TEMPORARY.fullmatch(name)
            if match and (match["target"] == _short_hash(path.name) or _is_abandoned(path.parent / name, match)):
                _delete(path.parent / name)


def revalidate(path: Path) -> None:
    """Drop what this node has cached of the names that lead to `path`, which another node may just have written.

    NFS remembers for up to a minute what a name was, or that there was none. Opening a directory makes it ask again.
    """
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


def _refuse_foreign(path: Path) -> None:
    if is_checkpoint(path) or not path.exists() or path.is_file():
        return
    if not path.is_dir():
        raise CheckpointError(f"{path} is neither a file nor a directory. Save to another path.")
    if path.is_symlink():
        raise CheckpointError(
            f"{path} is a link to a directory that is not a checkpoint, and saving would replace the link. "
            f"Save to a name inside it, or to {path.resolve()}."
        )
    if os.path.lexists(path / MANIFEST):
        raise CheckpointError(f"Saving would overwrite {path / MANIFEST}, which is not ours. Save to another path.")


def _make_directories(path: Path) -> None:
    if not path.is_dir():
        _make_directories(path.parent)
        path.mkdir(exist_ok=True)
        sync_directory(path.parent)


def _move_into_place(new: Path, path: Path) -> None:
    if not os.path.lexists(path):
        os.rename(new, path)
        sync_directory(path.parent)
        return
    if path.is_dir() and not path.is_symlink():
        raise CheckpointError(f"Something else created {path} during this save. Give each run its own directory.")
    _swap_in(new, path)


def _swap_in(new: Path, path: Path) -> None:
    """`rename` can't put a directory over a file or a link, nor the reverse."""
    old = new
    if not _exchange(new, path):
        # No later save clears this name, since for a moment it is the only way to the old checkpoint.
        old = path.with_name(f"{path.name}{REPLACED_SUFFIX}{secrets.token_hex(4)}")
        os.rename(path, old)
        try:
            os.rename(new, path)
        except BaseException:
            os.rename(old, path)
            raise
    sync_directory(path.parent)
    _delete(old)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names atomically. Linux can on local file systems, but not on NFS."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    cwd, exchange = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
    return renameat2 is not None and renameat2(cwd, os.fsencode(first), cwd, os.fsencode(second), exchange) == 0


def _shards(path: Path) -> list[Path]:
    return [entry for entry in path.iterdir() if SHARD_DIRECTORY.fullmatch(entry.name)]


def _sweep_uncommitted(path: Path) -> None:
    """Clear a killed save's shards before writing more: they may be what filled the disk."""
    with contextlib.suppress(OSError):  # With an unreadable manifest there is no telling which shards matter.
        found = _shards(path)
        if len(found) > 1:
            # Shards with no manifest are kept too: it may only have been lost in a copy.
            current = Manifest.read(path / MANIFEST).directory
            for shards in found:
                if shards.name != current:
                    _delete(shards)


def _is_abandoned(temporary: Path, match: re.Match[str]) -> bool:
    if match["host"] == _short_hash(socket.gethostname()):
        try:
            os.kill(int(match["pid"]), 0)
        except ProcessLookupError:
            return True
        except PermissionError:
            pass
    try:
        latest = max(entry.lstat().st_mtime for entry in [temporary, *temporary.rglob("*")])
    except OSError:
        return False
    return time.time() - latest > ABANDONED_SECONDS


def _delete(path: Path) -> None:
    """Best effort: what stays is harmless, and a later save tries again."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            path.unlink()


def _short_hash(text: str) -> str:
    return xxhash.xxh32_hexdigest(os.fsencode(text))
