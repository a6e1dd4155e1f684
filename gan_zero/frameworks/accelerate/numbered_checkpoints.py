"""The folders of accelerate's `automatic_checkpoint_naming`, on a disk or an object store."""

import os
import re
import shutil

from accelerate.utils import RNG_STATE_NAME

from gan_zero.checkpoint import CheckpointError, is_checkpoint, remove
from gan_zero.checkpoint.manifest import SHARD_DIRECTORY
from gan_zero.checkpoint.paths import Location, PathLike, locate, revalidate
from gan_zero.checkpoint.url import Url


class NumberedCheckpoints:
    """Lists and prunes the folders `checkpoint_0`, `checkpoint_1` and so on.

    A folder counts only once its save is complete: a hook's files come first, and a job may be killed after them.
    """

    def __init__(self, project_dir: PathLike | None) -> None:
        if project_dir is None:
            raise ValueError("`automatic_checkpoint_naming` needs a folder. Pass `project_dir`.")
        self._root = os.path.join(project_dir, "checkpoints")

    def path(self, number: int) -> str:
        return os.path.join(self._root, f"checkpoint_{number}")

    @staticmethod
    def number_of(path: PathLike) -> int | None:
        """Return the number in a folder's name, or `None` if it has another kind of name."""
        found = re.fullmatch(r"checkpoint_(0|[1-9]\d*)", os.path.basename(path))
        return None if found is None else int(found[1])

    def is_complete(self, number: int) -> bool:
        """Whether that save finished. Those of accelerate itself have no manifest, and end with the random states."""
        folder = locate(self.path(number))
        return is_checkpoint(folder) or (folder / f"{RNG_STATE_NAME}_0.pkl").exists()

    def newest(self) -> str:
        if (number := next(filter(self.is_complete, reversed(self._numbers())), None)) is None:
            raise CheckpointError(f"{self._root} has no complete checkpoint. Start without `load_state`.")
        return self.path(number)

    def prune(self, limit: int, saved: int) -> None:
        """Keep the newest `limit` complete ones, and the one that has just been saved or is being saved."""
        numbers = self._numbers()
        kept = [number for number in numbers if self.is_complete(number)][-max(limit, 1) :]
        for folder in (locate(self.path(number)) for number in numbers if kept and saved != number < kept[0]):
            if is_checkpoint(folder) or any(folder.glob("shards-*/*")):
                remove(folder)
            _delete(folder, spare_shards=True)

    def _numbers(self) -> list[int]:
        revalidate((root := locate(self._root)) / "checkpoint_0")
        numbers = (self.number_of(folder.name) for folder in root.glob("checkpoint_*"))
        return sorted(number for number in numbers if number is not None)


def _delete(path: Location, *, spare_shards: bool = False) -> None:
    """Delete what the hooks have written. On a store, shards that `remove` has left may still be committed."""
    if not isinstance(path, Url):
        if path.is_dir():
            shutil.rmtree(path)
    elif path.is_file():
        path.unlink()
    else:
        for entry in path.glob("*"):
            if not (spare_shards and SHARD_DIRECTORY.fullmatch(entry.name)):
                _delete(entry)
        path.rmdir()
