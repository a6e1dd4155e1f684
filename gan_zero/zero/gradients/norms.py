"""Norms, clipping and the search for non-finite values, on whatever pieces of the gradients a rank holds."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.distributed import ReduceOp

if TYPE_CHECKING:
    from gan_zero.zero.gradients.whole import Gradients, Pieces

_CLEANED_INFINITY = 1e5


def held(pieces: "Pieces") -> list[Tensor]:
    return [values_of(piece) for piece in pieces.values() if piece is not None]


def values_of(gradient: Tensor) -> Tensor:
    """A dense tensor to read or edit a gradient through. A sparse one may list an element several times."""
    if not gradient.is_sparse:
        return gradient
    return gradient.copy_(gradient.coalesce())._values()


def each_norm(gradients: "Gradients", pieces: "Pieces", order: float, device: torch.device) -> Tensor:
    """Collective: the norm of each whole gradient."""
    if not order > 0:
        raise ValueError(f"`norm_type` must be above 0, not {order}.")
    dtype = torch.float64 if any(slot.param.dtype == torch.float64 for slot in pieces) else torch.float32
    tensors = [torch.view_as_real(t) if t.is_complex() and order == 2 else t for t in held(pieces)]
    found = iter(torch._foreach_norm(tensors, order, dtype=dtype) if tensors else ())
    zero = torch.zeros((), dtype=dtype, device=tensors[0].device if tensors else device)
    norms = torch.stack([zero if piece is None else next(found) for piece in pieces.values()])
    if order == math.inf:
        # A maximum over ranks may drop NaN, so it travels as a flag.
        largest, invalid = gradients.combine(torch.stack([norms, norms.isnan().to(dtype)]), ReduceOp.MAX)
        return largest.masked_fill(invalid > 0, math.nan)
    return gradients.combine(norms.double() ** order, ReduceOp.SUM).pow(1 / order).to(dtype)


def clip_norm(gradients: "Gradients", pieces: "Pieces", max_norm: float, order: float, device: torch.device) -> Tensor:
    """Collective: what `torch.nn.utils.clip_grad_norm_` does. Returns the norm before clipping."""
    if not pieces:
        return torch.zeros((), device=device)
    total = torch.linalg.vector_norm(each_norm(gradients, pieces, order, device), order)
    if tensors := held(pieces):
        torch._foreach_mul_(tensors, (max_norm / (total + 1e-6)).clamp(max=1.0).to(tensors[0].device))
    return total


def clip_value(pieces: "Pieces", limit: float) -> None:
    if tensors := held(pieces):
        torch._foreach_clamp_min_(tensors, -limit)
        torch._foreach_clamp_max_(tensors, limit)


def clean(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        tensor.nan_to_num_(0.0, _CLEANED_INFINITY, -_CLEANED_INFINITY)


def find_nonfinite(gradients: "Gradients", pieces: "Pieces", device: torch.device) -> Tensor:
    """Collective: 1.0 if any gradient holds NaN or infinity on any rank, else 0.0. Nothing is read back."""
    tensors = held(pieces)
    return gradients.combine(any_nonfinite(tensors) if tensors else torch.zeros((), device=device), ReduceOp.MAX)


def any_nonfinite(tensors: list[Tensor]) -> Tensor:
    """One pass that writes nothing. A sum of finite values overflows only near the limit of fp32."""
    totals = [t.sum() for t in tensors] if tensors[0].is_cpu else torch._foreach_norm(tensors, math.inf)
    return (~torch.stack(totals).isfinite().all()).float()
