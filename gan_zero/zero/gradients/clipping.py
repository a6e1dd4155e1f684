"""`Clipper`: the norms of a step's gradients, and all that reads them: clipping, and the check for NaN."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from gan_zero import torch_private
from gan_zero.comm.collectives import MAX, SUM
from gan_zero.schedule import PlayerRules

_CLEANED_INFINITY = 1e5

# Turns a statistic of this rank's pieces into one of the whole gradients, by a sum or a maximum. Any further vector
# travels in the same all-reduce, and is appended to the result.
Combine = Callable[[Tensor, Any, Tensor | None], Tensor]


def already_whole(values: Tensor, operation: Any, extra: Tensor | None) -> Tensor:
    """The `Combine` for gradients that each rank holds whole."""
    return values


class Clipper:
    """Measures and clips gradients, of which `pieces` has this rank's elements, or `None` where it has none."""

    def __init__(
        self,
        params: Iterable[Tensor],
        pieces: Iterable[Tensor | None],
        device: torch.device,
        combine: Combine = already_whole,
    ) -> None:
        self._pieces, self._device, self._combine = list(pieces), device, combine
        self._held = [_dense(piece) if piece.is_sparse else piece for piece in self._pieces if piece is not None]
        dtypes = {param.dtype for param in params}
        self._dtype = torch.float32 if dtypes.isdisjoint((torch.float64, torch.complex128)) else torch.float64
        self._has_complex = any(dtype.is_complex for dtype in dtypes)
        self.norms: Tensor | None = None  # Each whole gradient's Euclidean norm, while that is known.

    def measure(self, rules: PlayerRules | None = None, extra: Tensor | None = None) -> Tensor | None:
        """Set `norms`, after cleaning the gradients if the rules say so. Collective: it is one all-reduce.

        Returns the sum over the ranks of `extra`, a vector of float64 that shares that all-reduce.
        """
        if rules is not None and rules.nonfinite == "zero":
            for tensor in self._held:
                tensor.nan_to_num_(0.0, _CLEANED_INFINITY, -_CLEANED_INFINITY)
        norms, count = self._own_norms(2), len(self._pieces)
        if self._combine is already_whole:
            self.norms = norms
            return extra
        sums = self._combine(norms.double().square_(), SUM, extra)
        self.norms = sums[:count].sqrt().to(self._dtype)
        return None if extra is None else sums[count:]

    def each_norm(self, order: float) -> Tensor:
        """Return the norm of each whole gradient. Collective, unless `measure` has found them."""
        if not order > 0:
            raise ValueError(f"`norm_type` must be above 0, not {order}.")
        if order == 2:
            if self.norms is None:
                self.measure()
            assert self.norms is not None
            return self.norms
        norms = self._own_norms(order)
        if order == math.inf:
            # A maximum over ranks may drop NaN, so it travels as a flag.
            largest, invalid = self._combine(torch.stack([norms, norms.isnan().to(norms)]), MAX, None)
            return largest.masked_fill(invalid > 0, math.nan)
        return self._combine(norms.double() ** order, SUM, None).pow(1 / order).to(self._dtype)

    def find_nonfinite(self) -> Tensor:
        """Return 1.0 if the norm of any gradient is NaN or infinite, else 0.0. Nothing is read from the device."""
        return (~self.each_norm(2).isfinite().all()).float()

    def clip_norm(self, max_norm: float, order: float = 2.0, again: Sequence[int] = ()) -> Tensor:
        """Do what `torch.nn.utils.clip_grad_norm_` does, and return the total norm before clipping. Collective.

        `again` has a gradient's place for each further time that it was listed. Torch counts and scales it each time.
        """
        if not self._pieces:
            return torch.zeros((), device=self._device)
        norms = self.each_norm(order)
        total = torch.linalg.vector_norm(
            torch.cat([norms, *(norms[i, None] for i in again)]) if again else norms, order
        )
        factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
        if self._held:
            torch_private.foreach_mul_(self._held, factor if factor.device == self._held[0].device else factor.item())
        for place in again:
            if (piece := self._pieces[place]) is not None:
                _dense(piece).mul_(factor.to(piece.device))
        self.norms = None if self.norms is None or again else self.norms * factor
        return total

    def clip_value(self, limit: float) -> None:
        if self._held:
            torch_private.foreach_clamp_min_(self._held, -limit)
            torch_private.foreach_clamp_max_(self._held, limit)
        self.norms = None

    def clip(self, rules: PlayerRules) -> None:
        """Clip as a schedule says."""
        if rules.clip_norm is not None:
            self.clip_norm(rules.clip_norm)
        if rules.clip_value is not None:
            self.clip_value(rules.clip_value)

    def _own_norms(self, order: float) -> Tensor:
        """Return the norm of this rank's elements of each gradient."""
        tensors = self._held
        if self._has_complex:
            tensors = [(torch.view_as_real(t) if order == 2 else t.abs()) if t.is_complex() else t for t in tensors]
        norms = torch_private.foreach_norm(tensors, order, dtype=self._dtype) if tensors else []
        if len(norms) < len(self._pieces):
            found = iter(norms)
            zero = torch.zeros((), dtype=self._dtype, device=tensors[0].device if tensors else self._device)
            norms = [zero if piece is None else next(found) for piece in self._pieces]
        return torch.stack(norms)


def _dense(gradient: Tensor) -> Tensor:
    """Return a tensor to read or edit a gradient through. A sparse one may list an element several times."""
    return torch_private.sparse_values(gradient.copy_(gradient.coalesce())) if gradient.is_sparse else gradient
