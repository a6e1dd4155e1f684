"""The names of `gan_zero`, for `lightning.pytorch` in place of `pytorch_lightning`."""

from typing import TYPE_CHECKING, Any

from gan_zero import _exports

if TYPE_CHECKING:
    from gan_zero.checkpoint import CheckpointError as CheckpointError
    from gan_zero.checkpoint import load_metadata as load_metadata
    from gan_zero.checkpoint import load_weights as load_weights
    from gan_zero.comm.errors import CollectiveError as CollectiveError
    from gan_zero.comm.free_devices import free_devices as free_devices
    from gan_zero.core import GANZero as GANZero
    from gan_zero.frameworks.accelerate.accelerator import Accelerator as Accelerator
    from gan_zero.frameworks.lightning.lightning_pytorch import EMA as EMA
    from gan_zero.frameworks.lightning.lightning_pytorch import FabricStrategy as FabricStrategy
    from gan_zero.frameworks.lightning.lightning_pytorch import GANZeroModule as GANZeroModule
    from gan_zero.frameworks.lightning.lightning_pytorch import GANZeroStrategy as GANZeroStrategy
    from gan_zero.memory.report import memory_report as memory_report
    from gan_zero.recomputation.modules import recompute as recompute
    from gan_zero.schedule import Schedule as Schedule
    from gan_zero.schedule import ScheduleError as ScheduleError
    from gan_zero.timing.report import time_report as time_report
    from gan_zero.zero.full_weights import barrier as barrier
    from gan_zero.zero.full_weights import full_state_dict as full_state_dict
    from gan_zero.zero.full_weights import gathered as gathered
    from gan_zero.zero.skip_on_error import skip_on_error as skip_on_error
    from gan_zero.zero.state_dict.adapters import export_adapter as export_adapter
    from gan_zero.zero.tensor import ShardedTensor as ShardedTensor

__all__ = list(_exports.NAMES)


def __getattr__(name: str) -> Any:
    return _exports.load(__name__, name, "gan_zero.frameworks.lightning.lightning_pytorch")


def __dir__() -> list[str]:
    return __all__
