"""Stepping a `GANZeroModule`'s learning-rate schedulers, which Lightning leaves alone under manual optimization."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from gan_zero import torch_private
from gan_zero.frameworks.lightning import private


class Schedulers:
    """Steps the schedulers as automatic optimization would, and those with `interval: "update"`, for one `fit`."""

    def __init__(self, module: Any) -> None:
        """Wrap `configure_optimizers` to record its result, since Lightning drops a scheduler's `monitor`."""
        self._module = module
        self._configs: list[Any] = []
        self._own = vars(module).get("configure_optimizers")
        self._configure = module.configure_optimizers
        vars(module)["configure_optimizers"] = self._configure_and_record

    def unwrap(self) -> None:
        """Give the module its own `configure_optimizers` back."""
        if vars(self._module).get("configure_optimizers") == self._configure_and_record:
            del vars(self._module)["configure_optimizers"]
            if self._own is not None:
                vars(self._module)["configure_optimizers"] = self._own

    def after_iteration(self) -> None:
        """Step those that are due. This precedes the callbacks, so that a checkpoint has the next rate."""
        trainer = self._module.trainer
        for config in self._current():
            if config.interval == "step":
                self._step(config, trainer.global_step)
            elif config.interval == "epoch" and not config.reduce_on_plateau and private.is_last_batch(trainer):
                self._step(config, trainer.current_epoch + 1)

    def after_updates_of(self, optimizer: Optimizer) -> list[Callable[[], None]]:
        """Return the steps of the schedulers that follow this optimizer's updates."""
        return [
            functools.partial(self._step, config, 0)
            for config in self._current()
            if config.interval == "update" and config.scheduler.optimizer is optimizer
        ]

    def after_epoch(self) -> None:
        """Step the plateau schedulers, now that the epoch's metrics are logged."""
        trainer = self._module.trainer
        for config in self._current():
            if config.interval == "epoch" and config.reduce_on_plateau:
                self._step(config, trainer.current_epoch + 1)

    def _current(self) -> list[Any]:
        """Return the trainer's scheduler configs, which the user may have replaced, with the recorded options."""
        recorded = {id(config.scheduler): config for config in self._configs}
        configs = [recorded.get(id(each.scheduler), each) for each in self._module.trainer.lr_scheduler_configs]
        if any(isinstance(config.scheduler, ReduceLROnPlateau) and not config.monitor for config in configs):
            raise ValueError(
                "Lightning drops the `monitor` of a ReduceLROnPlateau that is configured during a run. Append an "
                "`LRSchedulerConfig(scheduler, reduce_on_plateau=True, monitor=...)` to `trainer.lr_scheduler_configs`."
            )
        if any(config.interval == "update" and config.frequency != 1 for config in configs):
            raise ValueError(
                'A scheduler with `interval: "update"` steps after every update, so it can\'t have a `frequency`. '
                "Remove that, and put the period into the scheduler, as `StepLR`'s `step_size` does."
            )
        return configs

    def _configure_and_record(self) -> Any:
        self.unwrap()
        optimizers, self._configs = private.parse_optimizers(self._module, self._configure())
        for optimizer in optimizers:
            torch_private.note_step(optimizer)  # A player may start late: its scheduler need not warn of the order.
        # `LearningRateMonitor` logs a rate at its scheduler's interval, and knows only "step" and "epoch".
        return optimizers, [
            {"scheduler": each.scheduler, "name": each.name, "frequency": each.frequency}
            | {"interval": "epoch" if each.interval == "epoch" else "step"}
            for each in self._configs
        ]

    def _step(self, config: Any, count: int) -> None:
        if count % config.frequency:
            return
        metric, trainer = None, self._module.trainer
        if config.reduce_on_plateau:
            if (metric := trainer.callback_metrics.get(config.monitor)) is None:
                if not config.strict:
                    return
                raise ValueError(
                    f'ReduceLROnPlateau monitors "{config.monitor}", which has not been logged. Log it, or monitor '
                    f"one of {list(trainer.callback_metrics)}."
                )
            # Ranks that saw different values would go on at different rates.
            metric = trainer.strategy.reduce(torch.as_tensor(metric).to(trainer.strategy.root_device, copy=True))
        self._module.lr_scheduler_step(config.scheduler, metric)
