"""Names what a save has not committed yet, and deletes such things safely although their owner may still be running.

There are no locks: NFS and Lustre are often mounted without them, and a killed job could not release one. Instead, a
save commits by renaming something that it made at its start, and whoever wants to delete the save's files first takes
that thing away. The file system lets only one of the two succeed. Clocks and process ids decide when to try this, so
a wrong guess gets a save refused, but can't damage a checkpoint.

Only names that match this module's patterns are ever deleted; a name read from a manifest never is.
"""

import contextlib
import os
import re
import secrets
import shutil
import socket
import time
from collections.abc import Iterable
from pathlib import Path

import psutil
import xxhash

from gan_zero.checkpoint.manifest import SHARD_DIRECTORY, current_shards
from gan_zero.checkpoint.paths import sync_directory

# Without a write for so long, a save is taken for killed: by a save to the same path, and by one to another name.
SUPERSEDED_SECONDS = 60
ABANDONED_SECONDS = 3600

_PENDING = ".pending"
_OWNER = re.compile(r"(?P<host>[0-9a-f]{8})-(?P<pid>\d{1,9})")
# Lightning resumes from names such as last*.ckpt and *hpc_ckpt_*, so a temporary holds only a hash of the real name.
_TEMPORARY = re.compile(rf"\.gan-zero-(?P<target>[0-9a-f]{{8}})-(?P<owner>{_OWNER.pattern})-[0-9a-f]{{16}}\.tmp")


# Temporaries, beside a path. Their owner commits by renaming the temporary itself.


def temporary_beside(path: Path) -> Path:
    """An unused name in the directory of `path`, which `sweep_temporaries` will clear if this process doesn't."""
    return path.with_name(f".gan-zero-{short_hash(path.name)}-{_this_process()}-{secrets.token_hex(8)}.tmp")


def sweep_temporaries(path: Path) -> list[Path]:
    """Clear what killed processes left beside `path`. Returns the temporaries of `path` that may still be in use."""
    in_use = []
    with contextlib.suppress(OSError):
        for match in filter(None, map(_TEMPORARY.fullmatch, os.listdir(path.parent))):
            temporary, same = path.parent / match[0], match["target"] == short_hash(path.name)
            if _is_abandoned(match["owner"], temporary, SUPERSEDED_SECONDS if same else ABANDONED_SECONDS):
                discard_temporary(temporary, path)
            elif same:
                in_use.append(temporary)
    return in_use


def discard_temporary(temporary: Path, path: Path) -> None:
    """Delete a temporary. It is renamed first, or its owner could commit it while it is half deleted."""
    with contextlib.suppress(OSError):
        os.rename(temporary, trash := temporary_beside(path))
        delete(trash)


# Shard directories, inside a checkpoint. Their owner commits by renaming their pending manifest.


def pending_manifest(shards: Path) -> Path:
    """Return the file that a save renames to the manifest, to commit these shards."""
    return shards.with_name(shards.name + _PENDING)


def create_shards(root: Path) -> Path:
    """Make a new shard directory in `root`.

    Its pending manifest comes first and is never made again, so shards without one can't be committed.
    """
    shards = root / f"shards-{secrets.token_hex(8)}"
    pending_manifest(shards).write_text(_this_process())
    shards.mkdir()
    return shards


def belongs_to_shards(name: str) -> bool:
    """Return whether this is the name of a shard directory or of its pending manifest."""
    return SHARD_DIRECTORY.fullmatch(name.removesuffix(_PENDING)) is not None


def find_shards(root: Path) -> set[Path]:
    """The shard directories in `root`, and those that a save is about to make."""
    return {root / name.removesuffix(_PENDING) for name in os.listdir(root) if belongs_to_shards(name)}


def is_being_written(shards: Path) -> bool:
    """Return whether these shards can still be committed, by a process that seems to be running."""
    pending = pending_manifest(shards)
    try:
        with pending.open(errors="replace") as file:
            owner = file.read(32)
    except OSError:
        return False
    return not _is_abandoned(owner, shards if shards.exists() else pending, SUPERSEDED_SECONDS)


def revoke(shards: Path) -> bool:
    """Keep these shards from being committed. False if it is too late: they have been committed, or revoked."""
    try:
        pending_manifest(shards).unlink()
    except FileNotFoundError:
        return False
    return True


def discard_shards(root: Path, candidates: Iterable[Path]) -> None:
    """Cancel the saves of these shard directories, and delete all but the checkpoint's own. Errors are ignored."""
    with contextlib.suppress(OSError):
        finished = []
        for shards in candidates:
            if revoke(shards):
                delete(shards)
            else:
                finished.append(shards)
        # Only now can the manifest be trusted: none of them can be committed after it has been read.
        # If it is lost or damaged, there is no telling which shards matter.
        if finished and (current := current_shards(root)) is not None and (root / current).is_dir():
            sync_directory(root)
            for shards in set(finished) - {root / current}:
                delete(shards)


def delete(path: Path) -> None:
    """Delete a file or a directory. Errors are ignored: what stays is harmless, and a later save tries again."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            path.unlink()


def _this_process() -> str:
    return f"{short_hash(socket.gethostname())}-{os.getpid()}"


def _is_abandoned(owner: str, path: Path, seconds: float) -> bool:
    """Return whether the owner was a process of this host that has ended, or has not written for `seconds`."""
    match = _OWNER.fullmatch(owner)
    if match and match["host"] == short_hash(socket.gethostname()) and not psutil.pid_exists(int(match["pid"])):
        return True
    try:
        latest = max(entry.lstat().st_mtime for entry in [path, *path.rglob("*")])
    except OSError:
        return False
    return time.time() - latest > seconds


def short_hash(text: str) -> str:
    """Return eight hexadecimal digits that stand for a name in the name of a file."""
    return xxhash.xxh32_hexdigest(os.fsencode(text))
