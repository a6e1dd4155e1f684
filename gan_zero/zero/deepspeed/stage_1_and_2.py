"""Stages 1 and 2: DeepSpeed moves each bucket's weights into one flat buffer, and gives each rank an equal share."""

from typing import Any

import torch
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from gan_zero.zero.deepspeed.version import require_methods
from gan_zero.zero.layout import HALF, Bucket
from gan_zero.zero.pinned import pinned_copy
from gan_zero.zero.storage import aliased, with_own_storage


class FlatOptimizer(DeepSpeedZeroOptimizer):
    """DeepSpeed's partitions without its gradients, which it would hold for every player and fill with zeros."""

    def __init__(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
        # Weights whose memory the user also holds, as in a state dict. `fill_slots` leaves them there.
        params = (param for group in optimizer.param_groups for param in group["params"])
        self._aliased_data = {param: param.data for param in aliased(params)}
        super().__init__(optimizer, *args, **kwargs)
        # Staging buffers of DeepSpeed's own offloaded step.
        self.param_buffer_of_bit16_for_cpu_offload_groups: list[None] = []
        self.temp_grad_buffer_for_cpu_offload = self.temp_grad_buffer_for_gpu_offload = None

    @property
    def nccl_start_alignment_factor(self) -> int:
        """The number of elements that each share is a multiple of. NCCL's fast path needs 16 bytes."""
        return 8

    @nccl_start_alignment_factor.setter
    def nccl_start_alignment_factor(self, _: int) -> None:
        pass

    def create_gradient_handling_hooks(self) -> None:
        pass

    def initialize_optimizer_states(self) -> None:
        pass

    def _link_all_hp_params(self) -> None:
        """Do nothing. These links serve DeepSpeed's own checkpoints, and make parameters unpicklable."""

    def _enable_universal_checkpoint(self) -> None:
        pass

    def _create_param_mapping(self) -> list[None]:
        return []

    def _create_optimizer_mapping(self) -> None:
        pass

    def pin(self, device: torch.device) -> None:
        """Move offloaded masters to pinned memory, a bucket at a time."""
        for masters in self.single_partition_of_fp32_groups:
            if masters.is_cpu:
                masters.data = pinned_copy(masters.data, device)

    def fill_slots(self, buckets: list[Bucket], rank: int, separate_masters: bool) -> None:
        """Note in each bucket its flat buffer, and in each slot the weights and masters that this rank owns."""
        for index, bucket in enumerate(buckets):
            bucket.flat = flat = self.bit16_groups_flat[index]
            share = self.parallel_partitioned_bit16_groups[index][rank]
            masters = self.single_partition_of_fp32_groups[index]
            is_own_master = not separate_masters and flat.dtype not in HALF
            bucket.shares = list(self.parallel_partitioned_bit16_groups[index])
            if is_own_master:
                masters.data = share
                bucket.shares.append(masters)
            first = rank * len(share)
            for slot in bucket.slots:
                offset = (slot.param.data_ptr() - flat.data_ptr()) // flat.element_size()
                bucket.offsets.append(offset)
                old = self._aliased_data.pop(slot.param, None)
                slot.param.data = with_own_storage(slot.param.data) if old is None else old
                begin, end = max(offset, first), min(offset + slot.shape.numel(), first + len(share))
                slot.sliced, slot.start, slot.size = True, 0, 0
                if begin < end:
                    slot.start, slot.size, slot.row_offset = begin - offset, end - begin, begin - first
                    slot.weight = flat[begin:end]
                    slot.master = slot.weight if is_own_master else masters.detach()[begin - first : end - first]


require_methods(
    DeepSpeedZeroOptimizer,
    create_gradient_handling_hooks="",
    initialize_optimizer_states="",
    _link_all_hp_params="",
    _enable_universal_checkpoint="",
    _create_param_mapping="",
    _create_optimizer_mapping="",
)
