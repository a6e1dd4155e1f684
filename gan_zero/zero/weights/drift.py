"""Noticing weights that the ranks have edited differently.

Under DDP such ranks drift apart. Sharding would silently stitch their values together, each element from its owner.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gan_zero.comm.group import Group
from gan_zero.torch_private import tree_leaves

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def differing(group: Group, tensors: Sequence[Tensor], what: str) -> list[bool]:
    """Collective: for each tensor, whether its bits differ between ranks. It reads the device once."""
    if group.size == 1 or not tensors:
        return [False] * len(tensors)
    sums = [_checksum(tensor) for tensor in tensors]
    found = group.collect(what, torch.stack([total.to(sums[0].device, torch.int64) for total in sums]).tolist())
    return [len(set(column)) > 1 for column in zip(*found, strict=True)]


def drifted(name: str) -> RuntimeError:
    return RuntimeError(
        f"The ranks have edited {name} differently, and a sharded optimizer can train only one version of it. Make the "
        "same edit on every rank; or make it inside `with gan_zero.gathered(module):`, which keeps rank 0's; or use "
        "stage 0, where ranks may drift apart as under DDP."
    )


def checksums_in(tree: Any) -> list[int]:
    """Of each plain, dense tensor."""
    tensors = (leaf for leaf in tree_leaves(tree) if type(leaf) is Tensor and leaf.layout == torch.strided)
    return [int(_checksum(tensor)) for tensor in tensors if not (tensor.is_meta or tensor.is_quantized)]


def _checksum(tensor: Tensor) -> Tensor:
    """The bits summed as integers of their own size, which wraps around and takes no memory."""
    tensor = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    dtype = _INTEGERS[tensor.element_size()]
    return tensor.view(dtype).sum(dtype=dtype)
