"""Checking the places where Lightning looks for a checkpoint by itself.

Lightning passes over a broken link or an unreachable folder, and starts from step 0. On an object store, it passes over
good checkpoints too. It looks before it calls any hook of a strategy or a callback, so the method is wrapped. The
wrapper acts only under `GANZeroStrategy`.
"""

import contextlib
import glob
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from gan_zero.checkpoint.directory import REPLACED_SUFFIX
from gan_zero.checkpoint.storage import raise_if_lost
from gan_zero.checkpoint.url import is_url
from gan_zero.frameworks.lightning import private
from gan_zero.frameworks.lightning.namespace import lightning
from gan_zero.frameworks.lightning.resume import on_stores
from gan_zero.frameworks.lightning.strategy.base import StrategyBase


def check_checkpoint_choice(package: str) -> None:
    """Wrap this package's resolving of `ckpt_path`."""
    private.wrap_checkpoint_choice(package, _choose)


def _choose(choose: Callable[[Any], Any], trainer: Any, request: Any) -> Any:
    """Resolve a `ckpt_path` by Lightning's `choose`, after checking the places that it will search."""
    if not isinstance(trainer.strategy, StrategyBase):
        return choose(request)
    trainer.strategy.requested_checkpoint = request
    root, slurm_path = trainer.default_root_dir, None
    on_slurm = request is None and lightning(trainer, "plugins.environments").SLURMEnvironment.detect()
    with contextlib.ExitStack() as stack:
        if on_slurm or request == "hpc":
            raise_if_lost(root)
            if is_url(root):
                slurm_path = on_stores.newest_slurm_path(root)
                stack.enter_context(private.with_newest_slurm_path(trainer, slurm_path))
        if request == "last" or (request is None and _on_exception(trainer) and trainer.state.fn == "fit"):
            for path in (places := list(_places_of_the_last(trainer))):
                raise_if_lost(path)
            if any(map(is_url, places)) and slurm_path is None:
                return _choose_last(trainer)
        return choose(request)


def _choose_last(trainer: Any) -> str | None:
    """Return the newest `last` checkpoint, where some may be on an object store."""
    paths = set(filter(on_stores.is_taken, _on_exception(trainer)))
    for saver, folder in _savers(trainer):
        paths |= on_stores.last_paths(saver, folder)
    if not paths and trainer.is_global_zero:
        warnings.warn(
            '`ckpt_path="last"` is set, but there is no last checkpoint yet, so none is loaded. To get one, set '
            "`ModelCheckpoint(..., save_last=True)`.",
            stacklevel=2,
        )
    return on_stores.newest(paths)


def _places_of_the_last(trainer: Any) -> Iterator[str]:
    """Yield each path that `ckpt_path="last"` may lead to."""
    yield from _on_exception(trainer)
    for saver, folder in _savers(trainer):
        yield folder
        if is_url(folder):
            yield from on_stores.named_last(saver, folder)
            continue
        names = f"{glob.escape(os.path.join(folder, saver.CHECKPOINT_NAME_LAST))}*{saver.FILE_EXTENSION}"
        yield from glob.glob(names)
        yield from (path.rpartition(REPLACED_SUFFIX)[0] for path in glob.glob(f"{names}{REPLACED_SUFFIX}*"))


def _on_exception(trainer: Any) -> list[str]:
    kind = lightning(trainer, "callbacks").OnExceptionCheckpoint
    return [each.ckpt_path for each in trainer.callbacks if isinstance(each, kind)]


def _savers(trainer: Any) -> list[tuple[Any, str]]:
    """Return each `ModelCheckpoint` with its folder."""
    kind = lightning(trainer, "callbacks").ModelCheckpoint
    return [(each, private.checkpoint_folder(each, trainer)) for each in trainer.callbacks if isinstance(each, kind)]
