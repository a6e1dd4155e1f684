"""Bilinear sampling that can be differentiated twice with respect to the image, as R1 does through ADA."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def warp(image: Tensor, grid: Tensor) -> Tensor:
    """`grid_sample` with zeros outside and `align_corners=False`. The grid gets no gradient."""
    return warp_plain(image, grid) if torch.compiler.is_compiling() else _Warp.apply(image, grid)


def warp_plain(image: Tensor, grid: Tensor) -> Tensor:
    """Do as `warp` with torch's own `grid_sample`, which not every supported torch can differentiate twice."""
    return F.grid_sample(image, grid, mode="bilinear", padding_mode="zeros", align_corners=False)


class _Warp(torch.autograd.Function):
    """Bilinear sampling, whose backward is `_WarpAdjoint`."""

    @staticmethod
    def forward(ctx: Any, image: Tensor, grid: Tensor) -> Tensor:
        ctx.save_for_backward(grid)
        ctx.image_shape = image.shape
        return warp_plain(image, grid)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _WarpAdjoint.apply(grad, *ctx.saved_tensors, ctx.image_shape), None


class _WarpAdjoint(torch.autograd.Function):
    """The gradient of bilinear sampling with respect to the image, whose backward is the sampling itself."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, grid: Tensor, image_shape: torch.Size) -> Tensor:
        ctx.save_for_backward(grid)
        # Sampling is linear in the image, so only its shape matters here and the large tensor need not be kept.
        image = grad.new_zeros(()).expand(image_shape)
        bilinear = zeros = 0
        return torch.ops.aten.grid_sampler_2d_backward(grad, image, grid, bilinear, zeros, False, [True, False])[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Warp.apply(grad, *ctx.saved_tensors), None, None
