"""Where Lightning looks for a checkpoint by itself, it passes over a path that leads nowhere, and starts from step 0.

It looks before it calls any hook of a strategy or a callback, so the method is wrapped. The wrapper acts only under
`GANZeroStrategy`.
"""

import glob
import os
from collections.abc import Callable, Iterator
from typing import Any

from gan_zero.checkpoint.directory import REPLACED_SUFFIX, refuse_dead_end
from gan_zero.frameworks.lightning import private
from gan_zero.frameworks.lightning.namespace import lightning
from gan_zero.frameworks.lightning.strategy.base import StrategyBase


def refuse_dead_ends(package: str) -> None:
    private.wrap_checkpoint_choice(package, _choose)


def _choose(choose: Callable[[Any], Any], trainer: Any, request: Any) -> Any:
    if isinstance(trainer.strategy, StrategyBase):
        for path in _places_to_look(trainer, request):
            refuse_dead_end(path)
        trainer.strategy.requested_checkpoint = request
    return choose(request)


def _places_to_look(trainer: Any, request: Any) -> Iterator[str]:
    callbacks = lightning(trainer, "callbacks")
    on_exception = [each.ckpt_path for each in trainer.callbacks if isinstance(each, callbacks.OnExceptionCheckpoint)]
    if request is None and lightning(trainer, "plugins.environments").SLURMEnvironment.detect():
        yield trainer.default_root_dir
    if request == "last" or (request is None and on_exception and trainer.state.fn == "fit"):
        yield from on_exception
        for saver in trainer.checkpoint_callbacks:
            if isinstance(saver, callbacks.ModelCheckpoint):
                yield (folder := private.checkpoint_folder(saver, trainer))
                names = f"{glob.escape(os.path.join(folder, saver.CHECKPOINT_NAME_LAST))}*{saver.FILE_EXTENSION}"
                yield from glob.glob(names)
                yield from (path.rpartition(REPLACED_SUFFIX)[0] for path in glob.glob(f"{names}{REPLACED_SUFFIX}*"))
