"""DeepSpeed's process-wide state, set for as long as it builds something and no longer."""

import contextlib
import functools
import importlib
import logging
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
from gan_zero.zero.deepspeed.version import check_version
from gan_zero.zero.settings import Settings

_TORCH_BACKEND = importlib.import_module("deepspeed.comm.torch")  # The attribute of that name is torch itself.


@contextlib.contextmanager
def deepspeed_on(group: Ranks, device: torch.device) -> Iterator[None]:
    check_version(deepspeed.__version__)
    with contextlib.ExitStack() as stack:
        stack.callback(deepspeed.logger.setLevel, deepspeed.logger.level)
        deepspeed.logger.setLevel(logging.ERROR)
        stack.enter_context(accelerator_for(device))
        stack.enter_context(on_host_by_default())
        accelerator = get_accelerator()
        # DeepSpeed takes LOCAL_RANK for the index of the device, which it is not with `devices=[2, 3]`.
        stack.enter_context(
            patched_items(os.environ, LOCAL_RANK=str(device.index or 0), OMPI_COMM_WORLD_LOCAL_RANK=None)
        )
        # It would pin through torch's cache, also buffers that we drop. The optimizers' `pin` does so afterwards.
        stack.enter_context(patched(accelerator, pin_memory=lambda tensor, **_: tensor))
        # To decide on a shared-memory backend it would probe all its ops, which runs gcc and nvcc and queries GPU 0.
        stack.enter_context(patched(_TORCH_BACKEND, build_shm_op=lambda: None))
        # It would clone the process group, along with its buffers.
        stack.enter_context(patched(groups, _WORLD_GROUP=group.process_group))
        # Stage 3 takes the default group for its own, and enters barriers on it, which other ranks need not reach.
        stack.enter_context(patched(deepspeed.comm, get_world_group=lambda: group.process_group, barrier=lambda: None))
        # Its own version also resets `torch.cuda.max_memory_allocated`.
        stack.enter_context(patched(stage_1_and_2, empty_cache=accelerator.empty_cache))
        if device.type == "cuda":
            # It would ask NVML, whose numbering of GPUs need not be CUDA's.
            stack.enter_context(patched(accelerator, available_memory=lambda: torch.cuda.mem_get_info(device)[0]))
        deepspeed.init_distributed(group.backend, dist_init_required=False)
        yield


def on_host_by_default() -> contextlib.AbstractContextManager[Any]:
    """DeepSpeed names no device when it wants host memory, and the user's default may be a GPU."""
    return torch.device("cpu")


@contextlib.contextmanager
def accelerator_for(device: torch.device) -> Iterator[None]:
    """DeepSpeed has one accelerator for the process: CUDA wherever there is a GPU, even for a run on the CPU."""
    before = get_accelerator()
    if before.device_name() == device.type:
        yield
        return
    set_accelerator(_accelerator(device.type))
    try:
        yield
    finally:
        set_accelerator(before)


@functools.cache
def _accelerator(device_type: str) -> Any:
    return CUDA_Accelerator() if device_type == "cuda" else CPU_Accelerator()


def deepspeed_config(settings: Settings, device: torch.device) -> dict[str, Any]:
    host = {"device": "cpu", "pin_memory": settings.pin_memory and device.type == "cuda"}
    zero: dict[str, Any] = {
        "stage": settings.stage,
        "overlap_comm": False,
        "parameter_alignment": settings.stage in (1, 2),  # Matrix kernels slow down on unaligned weights.
        "memory_efficient_linear": False,  # It would replace `torch.nn.functional.linear` for the whole process.
        "sub_group_size": 2**62,
    }
    if settings.offload_optimizer:
        zero["offload_optimizer"] = host
    if settings.offload_parameters:
        zero["offload_param"] = host
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,  # The default is 1.
        "managed_gradient_accumulation": False,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": zero,
    }
