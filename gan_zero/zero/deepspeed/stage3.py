"""Stage 3: DeepSpeed cuts every parameter into one padded partition per rank, offloads them and gathers them."""

import contextlib
import types
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from deepspeed.comm import allgather_fn
from deepspeed.runtime.zero.partition_parameters import Init
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from torch import Tensor, nn

from gan_zero.comm import collectives
from gan_zero.comm.group import Group
from gan_zero.comm.subgroups import Ranks
from gan_zero.torch_private import foreach_copy_
from gan_zero.zero.deepspeed.environment import accelerator_for, deepspeed_config, deepspeed_on, on_host_by_default
from gan_zero.zero.deepspeed.version import require_methods
from gan_zero.zero.layout import HALF, Bucket
from gan_zero.zero.offload import copy_stream
from gan_zero.zero.pinned import pinned_copy, pinned_empty
from gan_zero.zero.settings import Settings

# DeepSpeed calls torch by a name that newer versions deprecate, which users can do nothing about.
warnings.filterwarnings("ignore", message=".*all_gather_into_tensor` is deprecated", category=FutureWarning)

_Arrival = Callable[[], Iterable[tuple["Partition", Tensor]]]  # Waits, and gives each one's whole, padded values.


class PartitionedOptimizer(DeepSpeedZeroOptimizer_Stage3):
    """DeepSpeed's partitions and masters, without its gradient buffers and its hooks on every module."""

    def initialize_ds_offload(self, dp_process_group: Any, **_: Any) -> Any:
        return types.SimpleNamespace(dp_process_group=dp_process_group, persistent_parameters=[], destroy=lambda: None)

    def _setup_for_real_optimizer(self, *, allocate_grad_partitions: bool = True) -> None:
        self._create_fp32_partitions()

    def create_reduce_and_remove_grad_hooks(self) -> None:
        pass

    def _link_all_hp_params(self) -> None:
        pass

    def pin(self, device: torch.device) -> None:
        """Move offloaded partitions and masters to pinned memory, a bucket at a time."""
        self.param_groups_fp16_flat_cpu_memory: list[None] = []
        flats = self.fp16_partitioned_groups_flat
        for index, twins in enumerate(self.fp16_groups):
            if flats[index].is_cpu:
                flats[index] = pinned_empty(len(flats[index]), flats[index].dtype, device)
                self._move_to_flat_buffer(twins, flats[index])
        for masters in self.fp32_partitioned_groups_flat:
            if masters.is_cpu:
                masters.data = pinned_copy(masters.data, device)

    def fill_slots(self, buckets: list[Bucket], rank: int, separate_masters: bool) -> None:
        """Note in each slot which of DeepSpeed's partitions and masters hold this rank's elements."""
        for bucket, masters in zip(buckets, self.fp32_partitioned_groups_flat, strict=True):
            offset = 0
            for slot in bucket.slots:
                slot.sliced, slot.row_offset = True, offset
                if slot.size:
                    slot.weight = slot.deepspeed_param.ds_tensor[: slot.size]
                    aliased = not separate_masters and masters.device == slot.weight.device
                    aliased &= slot.weight.dtype not in HALF
                    slot.master = slot.weight if aliased else masters.detach()[offset : offset + slot.size]
                offset += len(slot.deepspeed_param.ds_tensor)


require_methods(
    DeepSpeedZeroOptimizer_Stage3,
    initialize_ds_offload=None,
    _setup_for_real_optimizer="allocate_grad_partitions",
    _create_fp32_partitions="...",
    _move_to_flat_buffer="param_list, flat_buffer, ...",
    create_reduce_and_remove_grad_hooks="",
    _link_all_hp_params="",
)
require_methods(
    Init,
    _convert_to_zero_parameters="param_list, ...",
    _zero_init_param="param",
    _convert_to_deepspeed_param="param, ...",
)


def partition_elements(count: int, dtype: torch.dtype, ranks: int) -> int:
    """The length of each rank's partition of a tensor, with its padding.

    NCCL and the matrix kernels are fastest on multiples of 16 bytes, and gradients may travel in half precision.
    """
    unit = 16 // min(dtype.itemsize, 2)
    return -(-count // (ranks * unit)) * unit


class Partition:
    """One parameter as DeepSpeed holds it: as a flat, padded twin, so the user's stays free of DeepSpeed's state."""

    def __init__(self, twin: Any, shape: torch.Size, device: torch.device) -> None:
        self.twin, self.shape, self.length, self._device = twin, shape, len(twin.ds_tensor), device

    @property
    def tensor(self) -> Tensor:
        """This rank's elements and padding. They move when an engine starts, so don't keep a view."""
        return self.twin.ds_tensor

    def move(self, device: torch.device, *, pinned: bool = False) -> None:
        """Move this rank's partition to a device, or to pinned host memory."""
        with on_host_by_default():
            values = self.tensor.data
            self.tensor.data = pinned_copy(values, self._device) if pinned else values.to(device)


class _Init(Init):
    """DeepSpeed's `zero.Init`, without its broadcast."""

    def _zero_init_param(self, param: Any) -> None:
        """Partition a parameter. DeepSpeed's broadcast takes a round trip for each, and reaches no other replica."""
        self._convert_to_deepspeed_param(param)
        param.partition()


class Partitioner:
    """Partitions tensors with `zero.Init`, which it never enters: that would patch every module class."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self._group, self._device = group, device
        shards, config = group.shards, deepspeed_config(Settings(stage=3), device)
        with deepspeed_on(shards, device):
            self._init = _Init(
                data_parallel_group=shards.process_group, config_dict_or_path=config, dtype=torch.float32
            )

    def partition(self, tensors: list[Tensor]) -> list[Partition]:
        """Return this rank's partitions of rank 0's values, on the device. Collective."""
        flat = [self._padded(tensor) for tensor in tensors]
        collectives.broadcast(self._group, [each.view(torch.uint8) for each in flat])
        twins = [nn.Parameter(each) for each in flat]
        with accelerator_for(self._device), on_host_by_default():
            self._init._convert_to_zero_parameters(twins)
        return [Partition(twin, tensor.shape, self._device) for twin, tensor in zip(twins, tensors, strict=True)]

    def _padded(self, tensor: Tensor) -> Tensor:
        count, ranks = tensor.numel(), self._group.shards.size
        length = ranks * partition_elements(count, tensor.dtype, ranks)
        if length == count:
            # The broadcast writes to it. Memory that torch can't resize is another's, such as a mapped file's.
            return tensor.to(self._device, copy=not tensor.untyped_storage().resizable()).contiguous().view(-1)
        flat = torch.zeros(length, dtype=tensor.dtype, device=self._device)
        flat[:count].view(tensor.shape).copy_(tensor)
        return flat


def start_gather(
    group: Ranks, partitions: Mapping[Partition, torch.dtype | None], device: torch.device
) -> Callable[[], list[Tensor]]:
    """Begin to gather these parameters, with one all-gather for each dtype. The returned function waits for the values.

    Each is rounded to the dtype that is given for it, if any.
    """
    by_dtype: dict[torch.dtype, list[Partition]] = {}
    for partition, dtype in partitions.items():
        by_dtype.setdefault(dtype or partition.tensor.dtype, []).append(partition)
    is_offloaded = device.type == "cuda" and any(partition.tensor.is_cpu for partition in partitions)
    with copy_stream(device).entered() if is_offloaded else contextlib.nullcontext(lambda: None) as join:
        if group.size == 1:  # DeepSpeed would synchronize the device here.
            waits = [_start_copies(alike, dtype, device) for dtype, alike in by_dtype.items()]
        else:
            waits = [_start_all_gather(alike, dtype, group, device) for dtype, alike in by_dtype.items()]

    def finish() -> list[Tensor]:
        join()
        padded = {partition: whole for wait in waits for partition, whole in wait()}
        return [padded[partition].resize_(partition.shape) for partition in partitions]

    return finish


def _start_copies(partitions: list[Partition], dtype: torch.dtype, device: torch.device) -> _Arrival:
    wholes = [partition.tensor.to(device, dtype, copy=True, non_blocking=True) for partition in partitions]
    return lambda: zip(partitions, wholes, strict=True)


def _start_all_gather(partitions: list[Partition], dtype: torch.dtype, group: Ranks, device: torch.device) -> _Arrival:
    """Begin to gather one row from each rank. `all_gather_coalesced` would unpack each part in Python."""
    pieces, lengths = [each.tensor for each in partitions], [each.length for each in partitions]
    rows = torch.empty(group.size, sum(lengths), dtype=dtype, device=device)
    row = rows[group.rank]
    if all(piece.is_cpu == rows.is_cpu and piece.dtype == dtype for piece in pieces):
        torch.cat(pieces, out=row)
    else:
        foreach_copy_(row.split(lengths), pieces, non_blocking=True)
    works = collectives.start_all_gather(group, rows.view(-1), None if rows.is_cpu else allgather_fn)

    def wait() -> Iterable[tuple[Partition, Tensor]]:
        for work in works:
            work.wait()
        wholes = [rows]
        if len(lengths) > 1:  # Each gets a storage of its own, so that it can be released alone.
            wholes = [rows.new_empty(group.size, length) for length in lengths]
            torch.split_with_sizes_copy(rows, lengths, dim=1, out=wholes)
        return zip(partitions, wholes, strict=True)

    return wait
