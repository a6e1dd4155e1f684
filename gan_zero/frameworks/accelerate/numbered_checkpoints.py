"""The folders of accelerate's `automatic_checkpoint_naming`, on a disk or an object store."""

import os
import re

import fsspec
from accelerate.utils import RNG_STATE_NAME

from gan_zero.checkpoint import CheckpointError, is_checkpoint, remove


class NumberedCheckpoints:
    """A folder counts only once its save is complete: a hook's files come first, and a job may be killed after them."""

    def __init__(self, project_dir: str | os.PathLike[str] | None) -> None:
        if project_dir is None:
            raise ValueError("`automatic_checkpoint_naming` needs a folder. Pass `project_dir`.")
        self._root = os.path.join(project_dir, "checkpoints")
        self._files, self._place = fsspec.core.url_to_fs(self._root)

    def path(self, number: int) -> str:
        return os.path.join(self._root, f"checkpoint_{number}")

    def is_complete(self, number: int) -> bool:
        """Stock accelerate writes its random states last."""
        path = self.path(number)
        return is_checkpoint(path) or self._files.exists(os.path.join(path, f"{RNG_STATE_NAME}_0.pkl"))

    def newest(self) -> str:
        if (number := next(filter(self.is_complete, reversed(self._numbers())), None)) is None:
            raise CheckpointError(f"{self._root} has no complete checkpoint. Start without `load_state`.")
        return self.path(number)

    def prune(self, limit: int, saved: int) -> None:
        """Keep the newest `limit` complete ones, and the one that has just been saved or is being saved."""
        numbers = self._numbers()
        kept = [number for number in numbers if self.is_complete(number)][-max(limit, 1) :]
        for path in (self.path(number) for number in numbers if kept and number < kept[0] and number != saved):
            if is_checkpoint(path):
                remove(path)
            if self._files.exists(path):
                self._files.rm(path, recursive=True)

    def _numbers(self) -> list[int]:
        self._files.invalidate_cache()
        paths = self._files.ls(self._place, detail=False) if self._files.isdir(self._place) else []
        return sorted(int(found[1]) for path in paths if (found := re.search(r"/checkpoint_(\d+)/?$", path)))
