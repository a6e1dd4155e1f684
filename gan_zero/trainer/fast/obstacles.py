"""Which runs `compile` and `cuda_graph` can serve. The answer is the same on a CPU, so a dry run there tells."""

from typing import Any

from torch import nn

from gan_zero.schedule import Schedule
from gan_zero.schedule.errors import fault
from gan_zero.trainer.namespace import lightning


def check_fast_paths(module: Any, schedule: Schedule) -> None:
    for phase in schedule.phases:
        for key in ("compile", "cuda_graph"):
            if getattr(phase, key) and (obstacle := _obstacle(module, key)):
                circumstance, fix = obstacle
                problem = f'phase "{phase.name}" can\'t use `{key}` {circumstance}.'
                raise fault(phase.where, problem, f"{fix}, or remove `{key}`.")


def _obstacle(module: Any, key: str) -> tuple[str, str] | None:
    trainer = module.trainer
    strategy, strategies = trainer.strategy, lightning(module, "strategies")
    settings = getattr(strategy, "_settings", None)
    if settings is not None and settings.stage == 3:
        return "at stage 3, which gathers and frees weights from Python in the middle of a pass", "Use stage 0, 1 or 2"
    if key == "compile":
        return None
    whole = isinstance(strategy, strategies.SingleDeviceStrategy | strategies.DDPStrategy)
    if not whole or isinstance(strategy, strategies.DeepSpeedStrategy):
        return f"under {type(strategy).__name__}", "Use `GANZeroStrategy` or DDP"
    if settings is None and getattr(trainer.precision_plugin, "scaler", None) is not None:
        return "with Lightning's own loss scaler", 'Use `GANZeroStrategy`, or "bf16-mixed"'
    synchronised = getattr(strategy, "_layer_sync", None) or any(type(m) is nn.SyncBatchNorm for m in module.modules())
    if synchronised and trainer.world_size > 1:
        return "with synchronised batch norm, whose collectives would be inside the graph", "Use plain batch norm"
    return None
