"""Sparse tensors. Most of their operators are written in terms of dense ones; these two have kernels of their own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _coalesce(tensor: Tensor) -> Tensor:
    summed = torch.sparse_coo_tensor(tensor._indices().cpu(), tensor._values().cpu(), tensor.shape).coalesce()
    indices, values = summed.indices().to(tensor.device), summed.values().to(tensor.device)
    return torch.sparse_coo_tensor(indices, values, tensor.shape, is_coalesced=True)


def _add_(dense: Tensor, tensor: Tensor, *, alpha: float = 1) -> Tensor:
    return dense.index_put_(tuple(tensor._indices()), tensor._values() * alpha, accumulate=True)


SPARSE_STAND_INS: dict[Any, Callable[..., Tensor]] = {
    torch.ops.aten._coalesce.default: _coalesce,
    torch.ops.aten.add_.Tensor: _add_,
}
