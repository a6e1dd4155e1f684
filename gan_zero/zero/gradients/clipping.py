"""The one clipper: norms, clipping and non-finite values, on whatever pieces of the gradients a rank holds."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from gan_zero import torch_private
from gan_zero.comm.collectives import MAX, SUM
from gan_zero.schedule import PlayerRules

_CLEANED_INFINITY = 1e5

# Turns a statistic of this rank's pieces into one of the whole gradients, by a sum or a maximum.
Combine = Callable[[Tensor, Any], Tensor]


def already_whole(values: Tensor, operation: Any) -> Tensor:
    return values


class Clipper:
    """`pieces` has an entry for each parameter with a gradient: this rank's elements of it, if it has any."""

    def __init__(
        self,
        params: Iterable[Tensor],
        pieces: Iterable[Tensor | None],
        device: torch.device,
        combine: Combine = already_whole,
    ) -> None:
        self._params, self._pieces, self._device, self._combine = params, list(pieces), device, combine
        self._held = [_dense(piece) for piece in self._pieces if piece is not None]

    def each_norm(self, order: float) -> Tensor:
        """Collective: the norm of each whole gradient."""
        if not order > 0:
            raise ValueError(f"`norm_type` must be above 0, not {order}.")
        dtype = torch.float64 if any(param.dtype == torch.float64 for param in self._params) else torch.float32
        tensors = [torch.view_as_real(t) if t.is_complex() and order == 2 else t for t in self._held]
        found = iter(torch_private.foreach_norm(tensors, order, dtype=dtype) if tensors else ())
        zero = torch.zeros((), dtype=dtype, device=tensors[0].device if tensors else self._device)
        norms = torch.stack([zero if piece is None else next(found) for piece in self._pieces])
        if order == math.inf:
            # A maximum over ranks may drop NaN, so it travels as a flag.
            largest, invalid = self._combine(torch.stack([norms, norms.isnan().to(dtype)]), MAX)
            return largest.masked_fill(invalid > 0, math.nan)
        return self._combine(norms.double() ** order, SUM).pow(1 / order).to(dtype)

    def clip_norm(self, max_norm: float, order: float = 2.0) -> Tensor:
        """Collective: what `torch.nn.utils.clip_grad_norm_` does. Returns the norm before clipping."""
        if not self._pieces:
            return torch.zeros((), device=self._device)
        total = torch.linalg.vector_norm(self.each_norm(order), order)
        if self._held:
            factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
            torch_private.foreach_mul_(self._held, factor if factor.device == self._held[0].device else factor.item())
        return total

    def clip_value(self, limit: float) -> None:
        if self._held:
            torch_private.foreach_clamp_min_(self._held, -limit)
            torch_private.foreach_clamp_max_(self._held, limit)

    def find_nonfinite(self) -> Tensor:
        """Collective: 1.0 if any gradient holds NaN or infinity on any rank, else 0.0. Nothing is read back."""
        if not (held := self._held):
            return self._combine(torch.zeros((), dtype=torch.float32, device=self._device), MAX)
        # One pass that writes nothing. A sum of finite values overflows only near the limit of fp32.
        totals = [tensor.sum() for tensor in held] if held[0].is_cpu else torch_private.foreach_norm(held, math.inf)
        return self._combine((~torch.stack(totals).isfinite().all()).float(), MAX)

    def apply(self, rules: PlayerRules) -> None:
        """Collective: the schedule's edits, for an update that is not skipped."""
        if rules.nonfinite == "zero":
            for tensor in self._held:
                tensor.nan_to_num_(0.0, _CLEANED_INFINITY, -_CLEANED_INFINITY)
        if rules.clip_norm is not None:
            self.clip_norm(rules.clip_norm)
        if rules.clip_value is not None:
            self.clip_value(rules.clip_value)


def _dense(gradient: Tensor) -> Tensor:
    """A tensor to read or edit a gradient through. A sparse one may list an element several times."""
    return torch_private.sparse_values(gradient.copy_(gradient.coalesce())) if gradient.is_sparse else gradient
