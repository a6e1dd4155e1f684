"""Multiplying gradients by the fp16 loss scale for a backward, and dividing them by it afterwards, in place."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from gan_zero import torch_private
from gan_zero.zero.gradients import fp32_sums


@torch.no_grad()
def apply_scale(gradients: Iterable[Tensor], scale: float) -> None:
    """Multiply by the loss scale the gradients that a backward will add to."""
    others = []
    for gradient in gradients:
        if gradient.dtype == torch.float16:
            fp32_sums.fold_in(gradient, scale)
        else:
            others.append(_stored(gradient.detach()))
    if others:
        torch_private.foreach_mul_(others, scale)


def unscale(gradients: list[Tensor], scale: float) -> None:
    """Divide by the loss scale."""
    if gradients := [_stored(gradient) for gradient in gradients]:
        torch_private.foreach_mul_(gradients, 1 / scale)
        # An overflow becomes NaN, which survives clipping by value where infinity would not.
        for gradient in gradients:
            gradient.nan_to_num_(math.nan, math.nan, math.nan)


def _stored(gradient: Tensor) -> Tensor:
    return torch_private.sparse_values(gradient) if gradient.is_sparse else gradient
