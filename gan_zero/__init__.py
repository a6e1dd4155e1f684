"""DeepSpeed ZeRO for models with several optimizers, with the result of plain PyTorch."""

from typing import TYPE_CHECKING, Any

from gan_zero import _exports

if TYPE_CHECKING:
    from gan_zero.checkpoint import CheckpointError as CheckpointError
    from gan_zero.checkpoint import load_metadata as load_metadata
    from gan_zero.checkpoint import load_weights as load_weights
    from gan_zero.devices import free_devices as free_devices
    from gan_zero.memory.report import memory_report as memory_report
    from gan_zero.ranks import CollectiveError as CollectiveError
    from gan_zero.schedule import Schedule as Schedule
    from gan_zero.schedule import ScheduleError as ScheduleError
    from gan_zero.trainer.standalone import EMA as EMA
    from gan_zero.trainer.standalone import GANZeroModule as GANZeroModule
    from gan_zero.trainer.standalone import GANZeroStrategy as GANZeroStrategy
    from gan_zero.zero.access import full_state_dict as full_state_dict
    from gan_zero.zero.access import gathered as gathered
    from gan_zero.zero.core import GANZero as GANZero

__version__ = "0.1.0"
__all__ = list(_exports.NAMES)


def __getattr__(name: str) -> Any:
    return _exports.load(__name__, name, "gan_zero.trainer.standalone")


def __dir__() -> list[str]:
    return __all__
