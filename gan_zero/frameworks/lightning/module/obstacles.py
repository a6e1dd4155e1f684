"""Checking that Lightning's strategy allows a schedule's `compile` and `cuda_graph`."""

import warnings
from typing import Any

from gan_zero.frameworks.lightning import private
from gan_zero.frameworks.lightning.namespace import lightning
from gan_zero.frameworks.lightning.strategy.base import StrategyBase
from gan_zero.schedule import Schedule
from gan_zero.training.obstacles import SYNCHRONISED, Obstacle, check_cuda_graph


def check_strategy(module: Any, schedule: Schedule) -> None:
    """Raise if a phase's `cuda_graph` can't work under this trainer, and warn of a compiled module."""
    if private.is_compiled(module) and module.trainer.is_global_zero:
        warnings.warn(
            "`torch.compile` around a `GANZeroModule` compiles only its `forward`. To compile a loss, give its phase "
            "`compile: true` in the schedule.",
            stacklevel=1,
        )
    strategy = module.trainer.strategy
    stage = strategy.settings.stage if isinstance(strategy, StrategyBase) else None
    check_cuda_graph(schedule, module, stage, module.trainer.world_size, _obstacle_to_graphs(module.trainer))


def _obstacle_to_graphs(trainer: Any) -> Obstacle | None:
    strategy, strategies = trainer.strategy, lightning(trainer, "strategies")
    whole = isinstance(strategy, strategies.SingleDeviceStrategy | strategies.DDPStrategy)
    if not whole or isinstance(strategy, strategies.DeepSpeedStrategy):
        return f"under {type(strategy).__name__}", "Use `GANZeroStrategy` or DDP"
    if not isinstance(strategy, StrategyBase) and getattr(trainer.precision_plugin, "scaler", None) is not None:
        return "with Lightning's own loss scaler", 'Use `GANZeroStrategy`, or "bf16-mixed"'
    return SYNCHRONISED if private.layer_sync(strategy) and trainer.world_size > 1 else None
