"""Finds checkpoints on an object store, in Lightning's place.

Lightning drops the scheme from the names that it lists, so it never finds a `last.ckpt` there. It trusts fsspec's
cached listings. And it would take the shards of a save that was killed for a checkpoint.
"""

import glob
import os
import re
from collections.abc import Iterable
from typing import Any

from gan_zero.checkpoint import is_checkpoint
from gan_zero.checkpoint.errors import as_checkpoint_error
from gan_zero.checkpoint.manifest import MANIFEST
from gan_zero.checkpoint.paths import locate
from gan_zero.checkpoint.url import Url, is_url

_SLURM_NAME = re.compile(r"hpc_ckpt_(\d+)\.ckpt")


def is_taken(path: Any) -> bool:
    """Whether a path is in use: on a store by a finished save or a file, and on a disk by anything."""
    if not is_url(path):
        return os.path.lexists(path)
    with as_checkpoint_error("read", path):
        return is_checkpoint(path) or locate(path).is_file()


def is_file(path: Any) -> bool:
    with as_checkpoint_error("read", path):
        return locate(path).is_file()


def matching(folder: str, pattern: str) -> list[str]:
    with as_checkpoint_error("read", folder):
        return [str(path) for path in locate(folder).glob(pattern)]


def named_last(saver: Any, folder: str) -> list[str]:
    """Return the paths that are named like the saver's `last` checkpoint, finished or not."""
    return matching(folder, f"{glob.escape(saver.CHECKPOINT_NAME_LAST)}*{glob.escape(saver.FILE_EXTENSION)}")


def last_paths(saver: Any, folder: str) -> set[str]:
    """Return the saver's finished `last` checkpoints."""
    return set(filter(is_taken, named_last(saver, folder)))


def newest(paths: Iterable[str]) -> str | None:
    """Return the path that was saved last, if there is any."""

    def saved_at(path: str) -> float:
        with as_checkpoint_error("read", path):
            file = locate(path) / MANIFEST if is_checkpoint(path) else locate(path)
            return file.modified().timestamp() if isinstance(file, Url) else file.stat().st_mtime

    # A store's times have whole seconds. Of two from the same second, last-v1.ckpt is later than last.ckpt.
    return max(paths, key=lambda path: (saved_at(path), len(path), path), default=None)


def newest_slurm_path(folder: str) -> str | None:
    """Return the finished `hpc_ckpt` with the highest number, if there is any."""
    matches = {path: _SLURM_NAME.fullmatch(os.path.basename(path)) for path in matching(folder, "hpc_ckpt_*")}
    numbered = sorted(((int(match[1]), path) for path, match in matches.items() if match), reverse=True)
    return next((path for _, path in numbered if is_taken(path)), None)
