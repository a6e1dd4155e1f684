"""Stepping a `GANZeroModule`'s learning-rate schedulers, which Lightning leaves alone under manual optimization."""

from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from gan_zero import torch_private
from gan_zero.frameworks.lightning import private


class Schedulers:
    def __init__(self, module: Any) -> None:
        """Listen in on `configure_optimizers`, since Lightning drops a scheduler's `monitor` here."""
        self._module = module
        self._configs: list[Any] = []
        self._own = vars(module).get("configure_optimizers")
        self._configure = module.configure_optimizers
        vars(module)["configure_optimizers"] = self._listen

    def stop_listening(self) -> None:
        if vars(self._module).get("configure_optimizers") == self._listen:
            del vars(self._module)["configure_optimizers"]
            if self._own is not None:
                vars(self._module)["configure_optimizers"] = self._own

    def after_iteration(self) -> None:
        """As under automatic optimization, this precedes the callbacks, so that a checkpoint has the next rate."""
        trainer = self._module.trainer
        for config in self._current():
            if config.interval == "step":
                self._step(config, trainer.global_step)
            elif not config.reduce_on_plateau and private.is_last_batch(trainer):
                self._step(config, trainer.current_epoch + 1)

    def after_epoch(self) -> None:
        trainer = self._module.trainer
        for config in self._current():
            if config.interval == "epoch" and config.reduce_on_plateau:
                self._step(config, trainer.current_epoch + 1)

    def _current(self) -> list[Any]:
        """The trainer's, which the user may have replaced, with the options that we overheard."""
        overheard = {id(config.scheduler): config for config in self._configs}
        configs = [overheard.get(id(each.scheduler), each) for each in self._module.trainer.lr_scheduler_configs]
        if any(isinstance(config.scheduler, ReduceLROnPlateau) and not config.monitor for config in configs):
            raise ValueError(
                "Lightning drops the `monitor` of a ReduceLROnPlateau that is configured during a run. Append an "
                "`LRSchedulerConfig(scheduler, reduce_on_plateau=True, monitor=...)` to `trainer.lr_scheduler_configs`."
            )
        return configs

    def _listen(self) -> Any:
        self.stop_listening()
        optimizers, self._configs = private.parse_optimizers(self._module, self._configure())
        for optimizer in optimizers:
            torch_private.note_step(optimizer)  # A player may start late: its scheduler need not warn of the order.
        kept = ("scheduler", "name", "interval", "frequency")
        return optimizers, [{key: getattr(config, key) for key in kept} for config in self._configs]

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
