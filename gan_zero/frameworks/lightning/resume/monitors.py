"""`ModelCheckpoint` and `EarlyStopping`, for the length of a `fit`: every rank decides alike, and no save is lost."""

import contextlib
import functools
import math
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gan_zero.frameworks.lightning.extending import extend, revert
from gan_zero.frameworks.lightning.namespace import lightning

if TYPE_CHECKING:
    from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
else:
    EarlyStopping = ModelCheckpoint = object


def take_over(trainer: Any) -> None:
    callbacks = lightning(trainer, "callbacks")
    for callback in trainer.callbacks:
        if isinstance(callback, callbacks.ModelCheckpoint):
            extend(callback, Saver)
            callback.prepare(trainer)
        elif isinstance(callback, callbacks.EarlyStopping):
            extend(callback, Stopper)


def release(trainer: Any) -> None:
    for callback in trainer.callbacks:
        revert(callback, Saver)
        revert(callback, Stopper)


class Saver(ModelCheckpoint):
    """Lightning calls a module's hook after the callbacks'. Saving waits for it, or a resumed run would miss it."""

    _unwanted: list[str]

    def prepare(self, trainer: Any) -> None:
        self._unwanted = []
        if self.save_last == "link" and trainer.ckpt_path and not self.last_model_path:
            # A run's first checkpoint is older than the link to it, which would be taken for another run's.
            resumed = os.path.realpath(trainer.ckpt_path)
            links = (path for path in sorted(self._find_last_checkpoints(trainer)) if os.path.realpath(path) == resumed)
            self.last_model_path = trainer.strategy.group.meet("finding the last checkpoint", next(links, ""))[0]

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        hook = functools.partial(super().on_train_batch_end, trainer, pl_module, *args, **kwargs)
        _defer(trainer, "on_train_batch_end", functools.partial(self._after_batch, trainer, hook))

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        hook = functools.partial(super().on_validation_end, trainer, pl_module)
        if trainer.sanity_checking:
            hook()
        else:
            _defer(trainer, "on_validation_end", hook)

    def save_as_last(self, trainer: Any) -> str:
        """Save everything where `ckpt_path="last"` looks, whatever this callback usually saves."""
        with _changed(self, save_last=True, save_weights_only=False):
            self._save_last_checkpoint(trainer, self._monitor_candidates(trainer))
        self._last_checkpoint_saved = self.last_model_path
        return self.last_model_path

    def _after_batch(self, trainer: Any, hook: Callable[[], None]) -> None:
        manual, every = not trainer.lightning_module.automatic_optimization, self._every_n_train_steps
        if manual and every and trainer.global_step % every == 0:
            with warnings.catch_warnings():
                # It advises keeping a whole copy of the weights from before the step, which would not resume.
                warnings.filterwarnings("ignore", "Using ModelCheckpoint with manual optimization")
                hook()
        else:
            hook()
        if manual and self._train_time_interval is not None:
            self._save_if_time_is_up(trainer, self._train_time_interval.total_seconds())

    def _save_if_time_is_up(self, trainer: Any, seconds: float) -> None:
        """Lightning overlooks `train_time_interval` under manual optimization."""
        due = self._last_time_checked is not None and time.monotonic() - self._last_time_checked >= seconds
        if not trainer.strategy.group.agree("timing a checkpoint", due) or self._should_skip_saving_checkpoint(trainer):
            return
        candidates = self._monitor_candidates(trainer)
        if self.monitor is None or self.monitor in candidates:
            self._save_topk_checkpoint(trainer, candidates)
        else:
            self._defer_save_until_validation = True
        self._save_last_checkpoint(trainer, candidates)
        self._last_time_checked = time.monotonic()

    def _monitor_candidates(self, trainer: Any) -> dict[str, Tensor]:
        candidates = super()._monitor_candidates(trainer)
        return candidates | _agreed(trainer, "ModelCheckpoint's choice of a checkpoint", candidates)

    def _save_last_checkpoint(self, trainer: Any, monitor_candidates: dict[str, Tensor]) -> None:
        super()._save_last_checkpoint(trainer, monitor_candidates)
        while self._unwanted:
            super()._remove_checkpoint(trainer, self._unwanted.pop())

    def _remove_checkpoint(self, trainer: Any, filepath: str) -> None:
        if self.save_last == "link":  # The link still points to it.
            self._unwanted.append(filepath)
        else:
            super()._remove_checkpoint(trainer, filepath)

    @staticmethod
    def _link_checkpoint(trainer: Any, filepath: str, linkpath: str) -> None:
        with trainer.strategy.group.together("linking the last checkpoint"):
            if trainer.is_global_zero:
                trainer.strategy.sharded.writer.link(filepath, linkpath)


class Stopper(EarlyStopping):
    def _run_early_stopping_check(self, trainer: Any) -> None:
        values = trainer.callback_metrics
        own = {self.monitor: values[self.monitor]} if self.monitor in values else {}
        self._agreed = _agreed(trainer, "EarlyStopping's check", own)
        super()._run_early_stopping_check(trainer)

    def _validate_condition_metric(self, logs: dict[str, Tensor]) -> bool:
        logs.update(self._agreed)  # Lightning reads the value from here next.
        return super()._validate_condition_metric(logs)


def _agreed(trainer: Any, what: str, values: Mapping[str, Any]) -> dict[str, Tensor]:
    """Collective: each scalar as the lowest rank that logged it has it, or as NaN or infinite if it is so on any."""
    if trainer.world_size == 1:
        return {}
    scalars = {
        name: [value.item(), str(value.dtype).removeprefix("torch.")]
        for name, value in values.items()
        if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex()
    }
    chosen: dict[str, list[Any]] = {}
    for found in trainer.strategy.group.meet(what, scalars):
        for name, entry in found.items():
            if name not in chosen or not math.isfinite(entry[0]):
                chosen[name] = entry
    return {name: torch.tensor(value, dtype=getattr(torch, dtype)) for name, (value, dtype) in chosen.items()}


def _defer(trainer: Any, name: str, hook: Callable[[], None]) -> None:
    stage = trainer.state.stage

    def run() -> None:
        with _changed(trainer.state, stage=stage), _changed(trainer.lightning_module, _current_fx_name=name):
            hook()

    trainer.fit_loop.epoch_loop.defer(run)


@contextlib.contextmanager
def _changed(owner: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)
