"""Recognises, links and removes checkpoint directories, so that a kill at any point leaves a whole one or none."""

import contextlib
import ctypes
import glob
import logging
import os
import secrets
import stat
from pathlib import Path

from gan_zero.checkpoint import leftovers
from gan_zero.checkpoint.errors import CheckpointError, as_checkpoint_error, not_removed
from gan_zero.checkpoint.manifest import MANIFEST, names_the_format
from gan_zero.checkpoint.paths import PathLike, local_path, revalidate, sync_directory

REPLACED_SUFFIX = ".replaced-"

_log = logging.getLogger(__name__)


def is_checkpoint(path: PathLike) -> bool:
    """Whether `path` is a directory that a save was committed to. It may have been damaged since."""
    try:
        manifest = local_path(path) / MANIFEST
        if not manifest.is_file():  # Opening a pipe would wait for ever.
            return False
        return names_the_format(manifest) or bool(leftovers.find_shards(manifest.parent))
    except OSError:
        return False


def is_real_directory(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def raise_if_lost(path: PathLike) -> None:
    """Raise if there is nothing at `path`, but there are signs that there should be."""
    path = Path(path).absolute()
    revalidate(path)
    if os.path.exists(path):
        return
    for step in (path, *path.parents):
        if os.path.islink(step) and not os.path.exists(step):
            raise CheckpointError(
                f"{step} is a link to {os.readlink(step)}, which can't be found. Restore or mount that, or resume "
                "from another checkpoint by its path. To start from step 0, delete the link."
            )
    if aside := next(path.parent.glob(f"{glob.escape(path.name)}{REPLACED_SUFFIX}*"), None):
        raise CheckpointError(f"A save was killed while it replaced {path}. Rename {aside} back to that name.")


def remove(path: PathLike) -> None:
    """Delete a checkpoint, a file or a link. Other files in a checkpoint's directory are kept."""
    path = local_path(path)
    # Another job may be removing it too.
    with as_checkpoint_error("remove", path), contextlib.suppress(FileNotFoundError):
        revalidate(path / MANIFEST)
        if not stat.S_ISDIR(path.lstat().st_mode):
            path.unlink()
        elif _holds_only_a_checkpoint(path) and not os.path.ismount(path):
            os.rename(path, trash := leftovers.temporary_beside(path))
            sync_directory(path.parent)
            leftovers.delete(trash)
        elif (found := leftovers.find_shards(path)) or is_checkpoint(path):
            for shards in found:
                leftovers.revoke(shards)
            (path / MANIFEST).unlink(missing_ok=True)
            sync_directory(path)
            for shards in found:
                leftovers.delete(shards)
        else:
            raise not_removed(path)


def link(target: Path, path: Path) -> None:
    """Point `path` at `target`, so that it never names nothing. It may be a link, a file or a checkpoint now."""
    if target == path:
        return
    with as_checkpoint_error("link", path):
        revalidate(target)
        if not target.exists():
            _log.warning("Something has removed %s, so %s was not linked to it.", target, path)
            return
        is_directory = is_real_directory(path)
        if is_directory and not _holds_only_a_checkpoint(path):
            raise CheckpointError(f"{path} holds more than a checkpoint, and a link would replace it. Move it away.")
        leftovers.sweep_temporaries(path)
        new = leftovers.temporary_beside(path)
        try:
            os.symlink(os.path.relpath(target, path.parent), new)
        except OSError as error:
            raise CheckpointError(
                f"Could not link {path}: {error.strerror}. If the file system has no links, use `save_last=True`."
            ) from error
        if is_directory:
            swap_in(new, path)
        else:
            os.replace(new, path)
            sync_directory(path.parent)


def swap_in(new: Path, path: Path) -> None:
    """Rename `new` to `path`, and delete what was there. `rename` can't put a directory over a file or a link."""
    if _exchange(new, path):
        sync_directory(path.parent)
        leftovers.delete(new)
        return
    new.lstat()  # The exchange also fails if another job has taken it away, and then the path must stay as it is.
    # No later save clears this name, since for a moment it is the only way to the old checkpoint.
    old = path.with_name(f"{path.name}{REPLACED_SUFFIX}{secrets.token_hex(4)}")
    os.rename(path, old)
    try:
        os.rename(new, path)
    finally:
        if os.path.lexists(path):  # If this rename failed, another job's succeeded.
            sync_directory(path.parent)
            leftovers.delete(old)
        else:
            os.rename(old, path)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names atomically. Linux can on local file systems, but not on NFS."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    cwd, exchange = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
    return renameat2 is not None and renameat2(cwd, os.fsencode(first), cwd, os.fsencode(second), exchange) == 0


def _holds_only_a_checkpoint(path: Path) -> bool:
    others = [name for name in os.listdir(path) if not leftovers.belongs_to_shards(name)]
    return not others or (others == [MANIFEST] and is_checkpoint(path))
