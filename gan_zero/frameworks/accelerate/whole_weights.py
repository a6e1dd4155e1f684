"""The `Accelerator`'s calls that give whole weights to other programs."""

import collections
import copy
from collections.abc import Callable
from typing import Any

import accelerate
import psutil
import torch
from torch import Tensor, nn

from gan_zero.comm.calls import Priority
from gan_zero.zero.full_weights import copy_to_host, full_state_dict
from gan_zero.zero.registry import finish_checks, group_of
from gan_zero.zero.stage3.parameter import shard_of
from gan_zero.zero.stage3.shard import Shard
from gan_zero.zero.stage3.weights import shards_of
from gan_zero.zero.state_dict.detached import detaching_lazily, weight_behind
from gan_zero.zero.state_dict.modules import map_tensors, state_dict_of
from gan_zero.zero.tensor import ShardedStorage, ShardedTensor, strided_as


class WholeWeights(accelerate.Accelerator):
    """Gathers stage 3's weights to the host, one at a time."""

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """Return the model's state dict. At stage 3 it is a copy on the CPU.

        If a copy on every rank would crowd the host, the entries off the main process gather when they are read. That
        is not the rule, because such a rank falls behind the main process, which must then serve its reads.
        """
        if not (shards := shards_of(model.parameters())):
            return model.state_dict()
        finish_checks(model)
        if not self.project_configuration.save_on_each_node and not all(shard.is_pinned for shard in shards):
            group, size = group_of(model), sum(shard.stub.nbytes for shard in shards)
            is_crowded = not has_room(torch.device("cpu"), size, group.size)
            if group.try_agree("accelerator.get_state_dict(model)", is_crowded, priority=Priority.READING):
                return full_state_dict(model) or _with_tensors(state_dict_of(model), _copy_when_read)
        return separately(model.state_dict)

    def save_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        if self._writes_files or not shards_of(model.parameters()):
            super().save_model(model, *args, **kwargs)
        else:
            self.get_state_dict(model)  # accelerate would read every entry, only to write none.

    def save(self, obj: Any, f: Any, safe_serialization: bool = False) -> None:
        if self._writes_files:
            is_state_dict = safe_serialization and isinstance(obj, collections.OrderedDict)
            super().save(separate(obj) if is_state_dict else obj, f, safe_serialization)

    @property
    def _writes_files(self) -> bool:
        return self.is_local_main_process if self.project_configuration.save_on_each_node else self.is_main_process


def has_room(device: torch.device, size: int, ranks: int) -> bool:
    """Return whether this many bytes take at most half of a device's free memory. All ranks may share one host."""
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available // ranks
    return 2 * size <= free


def separately(state_dict: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Call a module's `state_dict`, and copy the result to the host one weight at a time."""
    with detaching_lazily():
        entries = state_dict(*args, **kwargs)
    return entries if args or kwargs else separate(entries)  # With arguments, it is part of a parent's.


def separate(state_dict: dict[str, Any]) -> dict[str, Any]:
    """Copy a state dict to the host, with ties kept. safetensors refuses the padded storage of a gathered weight."""
    return _with_tensors(state_dict, lambda tensor: copy_to_host(weight_behind(tensor)))


def _with_tensors(state_dict: dict[str, Any], function: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    result = copy.copy(state_dict)
    result.update(map_tensors(state_dict, function))
    return result


def _copy_when_read(tensor: Tensor) -> Tensor:
    if (shard := shard_of(tensor := weight_behind(tensor))) is None:
        return copy_to_host(tensor)
    return ShardedTensor.of(
        _DeferredCopy(shard), shard.stub.new_empty(tensor.shape, device="meta"), torch.device("cpu")
    )


class _DeferredCopy(ShardedStorage):
    """A copy of a stage 3 weight on the CPU, which is made for each use, and kept only if it may be written to."""

    def __init__(self, shard: Shard) -> None:
        self._shard, self._param, self._updates = shard, shard.param, shard.updates

    def describe(self) -> str:
        return "a copy of a stage 3 weight"

    def gather(self, tensor: ShardedTensor, *, keep: bool = False) -> Tensor:
        whole = self.local()
        if keep:
            self.whole = whole
        return strided_as(whole, tensor)

    def local(self) -> Tensor:
        if self.whole is not None:
            return self.whole.view(-1)
        if self._shard.updates != self._updates:
            raise RuntimeError(
                f"{self._shard.name} has been updated since `accelerator.get_state_dict`, and only the main process "
                "has kept the old values. Call it again, or `clone()` the entries that you want to keep."
            )
        return copy_to_host(self._param).view(-1)
