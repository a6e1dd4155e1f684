"""Stage 3: DeepSpeed cuts every parameter into one padded partition per rank, offloads them and gathers them."""

import types
import warnings
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.runtime.zero.partition_parameters import Init, ZeroParamStatus
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from torch import Tensor, nn

from gan_zero.comm.subgroups import Ranks
from gan_zero.zero.deepspeed.environment import accelerator_for, deepspeed_config, deepspeed_on, on_host_by_default
from gan_zero.zero.deepspeed.version import require_methods
from gan_zero.zero.layout import HALF, Bucket
from gan_zero.zero.settings import Settings

# DeepSpeed calls torch by a name that newer versions deprecate, which users can do nothing about.
warnings.filterwarnings("ignore", message=".*all_gather_into_tensor` is deprecated", category=FutureWarning)


class PartitionedOptimizer(DeepSpeedZeroOptimizer_Stage3):
    """DeepSpeed's partitions and masters, without its gradient buffers and its hooks on every module."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "model_dtype": None})  # None: the dtype that the weights have.

    def initialize_ds_offload(self, dp_process_group: Any, **_: Any) -> Any:
        return types.SimpleNamespace(dp_process_group=dp_process_group, persistent_parameters=[], destroy=lambda: None)

    def _setup_for_real_optimizer(self) -> None:
        self._create_fp32_partitions()

    def create_reduce_and_remove_grad_hooks(self) -> None:
        pass

    def _link_all_hp_params(self) -> None:
        pass

    def describe(self, buckets: list[Bucket], rank: int, separate_masters: bool) -> None:
        for bucket, masters in zip(buckets, self.fp32_partitioned_groups_flat, strict=True):
            offset = 0
            for slot in bucket.slots:
                slot.sliced, slot.row_offset = True, offset
                if slot.size:
                    slot.weight = slot.managed.ds_tensor[: slot.size]
                    aliased = not separate_masters and masters.device == slot.weight.device
                    aliased &= slot.weight.dtype not in HALF
                    slot.master = slot.weight if aliased else masters.detach()[offset : offset + slot.size]
                offset += len(slot.managed.ds_tensor)


require_methods(
    DeepSpeedZeroOptimizer_Stage3,
    "initialize_ds_offload",
    "_setup_for_real_optimizer",
    "_create_fp32_partitions",
    "create_reduce_and_remove_grad_hooks",
    "_link_all_hp_params",
)
require_methods(Init, "_convert_to_zero_parameters")


class Partition:
    """One parameter as DeepSpeed holds it. That is a twin of the user's, which so stays free of DeepSpeed's state."""

    def __init__(self, twin: Any) -> None:
        self.twin = twin

    @property
    def tensor(self) -> Tensor:
        """This rank's elements and padding. They move when an engine starts, so don't keep a view."""
        return self.twin.ds_tensor

    def move(self, device: torch.device) -> None:
        self.tensor.data = self.tensor.data.to(device)


class Partitioner:
    """`zero.Init` as an object. As a context it would patch every module class and torch's tensor constructors."""

    def __init__(self, settings: Settings, group: Ranks, device: torch.device) -> None:
        with deepspeed_on(group, device):
            self._init = Init(config_dict_or_path=deepspeed_config(settings, device), dtype=torch.float32)

    def partition(self, values: Tensor) -> Partition:
        """Collective: this rank's partition of rank 0's values."""
        # `contiguous` leaves any stride to a dimension of size 1, and DeepSpeed views the last one as bytes.
        twin = nn.Parameter(
            values.contiguous().as_strided(values.shape, torch.empty(values.shape, device="meta").stride())
        )
        with accelerator_for(self._init.local_device), on_host_by_default():
            self._init._convert_to_zero_parameters([twin])
        return Partition(twin)


def start_gather(group: Ranks, partitions: list[Partition], device: torch.device) -> Callable[[], list[Tensor]]:
    """Begin one all-gather of several parameters. The returned function waits, and gives their whole values."""
    twins = [partition.twin for partition in partitions]
    if group.size == 1:  # DeepSpeed would synchronize the device here.
        wholes = [t.ds_tensor.to(device, copy=True, non_blocking=True).view(t.ds_shape).data for t in twins]
        return lambda: wholes
    with accelerator_for(device):
        handle = twins[0].all_gather_coalesced(twins)

    def finish() -> list[Tensor]:
        with accelerator_for(device):
            handle.wait()
        wholes = [twin.data for twin in twins]
        for twin in twins:
            twin.data, twin.ds_status = twin.new_empty(0), ZeroParamStatus.NOT_AVAILABLE
        return wholes

    return finish
