"""DeepSpeed's process-wide state, set for as long as it builds something and no longer."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator, set_accelerator
from deepspeed.utils import groups

from gan_zero.zero.adapters.compatibility import check_version
from gan_zero.zero.settings import Settings


@contextlib.contextmanager
def deepspeed_on(device: torch.device) -> Iterator[None]:
    check_version(deepspeed.__version__)
    _select_accelerator(device)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ))
        # DeepSpeed takes LOCAL_RANK for the index of the device, which it is not with `devices=[2, 3]`.
        os.environ["LOCAL_RANK"] = str(device.index or 0)
        os.environ.pop("OMPI_COMM_WORLD_LOCAL_RANK", None)
        # Its native allocator would free offloaded tensors along with the engine.
        os.environ.pop("DS_PIN_MEMORY_BACKEND", None)
        # It would compile a shared-memory backend on CPU, and clone the process group along with its buffers.
        stack.enter_context(mock.patch.dict(deepspeed.ops.__compatible_ops__, deepspeed_shm_comm=False))
        stack.enter_context(mock.patch.object(groups, "_WORLD_GROUP", dist.group.WORLD))
        stack.callback(deepspeed.logger.setLevel, deepspeed.logger.level)
        deepspeed.logger.setLevel(logging.ERROR)
        deepspeed.init_distributed(dist.get_backend(), dist_init_required=False)
        yield


def _select_accelerator(device: torch.device) -> None:
    if get_accelerator().device_name() == device.type:
        return
    if device.type == "cuda":
        from deepspeed.accelerator.cuda_accelerator import CUDA_Accelerator

        set_accelerator(CUDA_Accelerator())
    else:
        from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

        set_accelerator(CPU_Accelerator())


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
