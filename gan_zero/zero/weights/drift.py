"""Noticing weights that the ranks have edited differently.

Under DDP such ranks drift apart. Sharding would silently stitch their values together, each element from its owner.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gan_zero.comm.group import Group
from gan_zero.torch_private import tree_leaves

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_UPDATE_ALIKE = "Give every rank the same learning rate, and any optimizer that draws random numbers the same seed."


def differing(group: Group, tensors: Sequence[Tensor], what: str) -> list[bool]:
    """Collective: for each tensor, whether its bits differ between ranks. It reads the device once."""
    if group.size == 1 or not tensors:
        return [False] * len(tensors)
    found = group.collect(what, _checksums(tensors))
    return [len(set(column)) > 1 for column in zip(*found, strict=True)]


def require_same_replicas(group: Group, shards: Mapping[str, Tensor | None]) -> None:
    """Collective. `shards` has this rank's elements of each weight, if it owns any."""
    owned = {name: shard for name, shard in shards.items() if shard is not None}
    found = group.collect("comparing the replicas", dict(zip(owned, _checksums(list(owned.values())), strict=True)))
    for rank, sums in enumerate(found):
        first = rank % group.shards.size
        if name := next((name for name in sums if sums[name] != found[first][name]), None):
            raise RuntimeError(
                f"Ranks {first} and {rank} are replicas of one shard, but have updated {name} differently. "
                + _UPDATE_ALIKE
            )


def drifted(name: str, *, has_replicas: bool = False) -> RuntimeError:
    return RuntimeError(
        f"The ranks have edited {name} differently, and a sharded optimizer can train only one version of it. Make the "
        "same edit on every rank; or make it inside `with gan_zero.gathered(module):`, which keeps rank 0's; or use "
        "stage 0, where ranks may drift apart as under DDP."
        + (f" If you made no edit, replicas have updated it differently. {_UPDATE_ALIKE}" if has_replicas else "")
    )


def checksums_in(tree: Any) -> list[int]:
    """Of each plain, dense tensor."""
    tensors = (leaf for leaf in tree_leaves(tree) if type(leaf) is Tensor and leaf.layout == torch.strided)
    return [int(_checksum(tensor)) for tensor in tensors if not (tensor.is_meta or tensor.is_quantized)]


def _checksums(tensors: Sequence[Tensor]) -> list[int]:
    sums = [_checksum(tensor) for tensor in tensors]
    return torch.stack([total.to(sums[0].device, torch.int64) for total in sums]).tolist() if sums else []


def _checksum(tensor: Tensor) -> Tensor:
    """The bits summed as integers of their own size, which wraps around and takes no memory."""
    tensor = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    dtype = _INTEGERS[tensor.element_size()]
    return tensor.view(dtype).sum(dtype=dtype)
