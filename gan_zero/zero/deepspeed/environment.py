"""DeepSpeed's process-wide state, set for as long as it builds something and no longer."""

import contextlib
import functools
import importlib
import os
from collections.abc import Iterator
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator, set_accelerator
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator
from deepspeed.accelerator.cuda_accelerator import CUDA_Accelerator
from deepspeed.runtime.zero import stage_1_and_2
from deepspeed.utils import groups

from gan_zero.comm.subgroups import Ranks
from gan_zero.patching import patched, patched_items
from gan_zero.zero.deepspeed.version import check_version, logging_only_errors
from gan_zero.zero.settings import Settings

_TORCH_BACKEND = importlib.import_module("deepspeed.comm.torch")  # The attribute of that name is torch itself.


@contextlib.contextmanager
def deepspeed_on(group: Ranks, device: torch.device) -> Iterator[None]:
    """Point DeepSpeed's globals at this group and device, and keep it quiet, for the length of the block."""
    check_version(deepspeed.__version__)
    with contextlib.ExitStack() as stack:
        stack.enter_context(logging_only_errors())
        stack.enter_context(accelerator_for(device))
        stack.enter_context(on_host_by_default())
        # DeepSpeed takes LOCAL_RANK for the index of the device, which it is not with `devices=[2, 3]`.
        stack.enter_context(
            patched_items(os.environ, LOCAL_RANK=str(device.index or 0), OMPI_COMM_WORLD_LOCAL_RANK=None)
        )
        # To decide on a shared-memory backend it would probe all its ops, which runs gcc and nvcc and queries GPU 0.
        stack.enter_context(patched(_TORCH_BACKEND, build_shm_op=lambda: None))
        # It would clone the process group, along with its buffers.
        stack.enter_context(patched(groups, _WORLD_GROUP=group.process_group))
        # Stage 3 takes the default group for its own, and enters barriers on it, which other ranks need not reach.
        stack.enter_context(patched(deepspeed.comm, get_world_group=lambda: group.process_group, barrier=lambda: None))
        # Its own version also resets `torch.cuda.max_memory_allocated`.
        stack.enter_context(patched(stage_1_and_2, empty_cache=get_accelerator().empty_cache))
        deepspeed.init_distributed(group.backend, dist_init_required=False)
        yield


def on_host_by_default() -> contextlib.AbstractContextManager[Any]:
    """Make the CPU torch's default device. DeepSpeed names none for host memory, and the user's may be a GPU."""
    return torch.device("cpu")


@contextlib.contextmanager
def accelerator_for(device: torch.device) -> Iterator[None]:
    """Give DeepSpeed our accelerator for this device. Its own is CUDA wherever there is a GPU, even for a CPU run."""
    before = get_accelerator()
    with logging_only_errors():  # Each change is logged.
        set_accelerator(_accelerator(device))
        try:
            yield
        finally:
            set_accelerator(before)


@functools.cache
def _accelerator(device: torch.device) -> Any:
    return _CudaAccelerator(device) if device.type == "cuda" else _CpuAccelerator()


class _WithoutPinning:
    """Pins nothing. DeepSpeed would use torch's cache, also for buffers that we drop. The optimizers' `pin` does it."""

    def pin_memory(self, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return tensor


class _CpuAccelerator(_WithoutPinning, CPU_Accelerator):
    """DeepSpeed's accelerator for a run on the CPU."""


class _CudaAccelerator(_WithoutPinning, CUDA_Accelerator):
    """DeepSpeed's accelerator for a run on one GPU."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def available_memory(self, device_index: int | None = None) -> int:
        """Return the free bytes of the GPU. DeepSpeed would ask NVML, whose numbering need not be CUDA's."""
        return torch.cuda.mem_get_info(self._device)[0]


def deepspeed_config(settings: Settings, device: torch.device) -> dict[str, Any]:
    """Return the config that has DeepSpeed lay out memory for these settings, and do nothing else."""
    host = {"device": "cpu", "pin_memory": settings.pin_memory and device.type == "cuda"}
    zero: dict[str, Any] = {
        "stage": settings.stage,
        "memory_efficient_linear": False,  # It would replace `torch.nn.functional.linear` for the whole process.
    }
    if settings.offload_optimizer:
        zero["offload_optimizer"] = host
    if settings.offload_parameters:
        zero["offload_param"] = host
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,  # The default is 1.
        "managed_gradient_accumulation": False,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": zero,
    }
