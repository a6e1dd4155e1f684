"""What follows a convolution: scale, noise, bias, leaky ReLU and clamp."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .backend import HAS_TRITON, is_fast

SLOPE = 0.2


def bias_act(
    x: Tensor, bias: Tensor, *, scale: Tensor | None = None, noise: Tensor | None = None, clamp: float | None = None
) -> Tensor:
    """`clamp(leaky_relu(x * scale + noise + bias))` in the dtype of `x`.

    `x` is [N, C, H, W], `bias` [C], `scale` [N, C] and `noise` [N or 1, 1, H, W]. There is no gain: leaky ReLU
    commutes with one, so the layers fold it into their much smaller weights.
    """
    # Inductor fuses the plain form with its neighbours, which is better still.
    if HAS_TRITON and is_fast(x) and not torch.compiler.is_compiling():
        # Rounded as the output will be, so that a clamped value can be recognised by the output alone.
        limit = math.inf if clamp is None else _rounded(clamp, x.dtype)
        return _BiasAct.apply(x.contiguous(memory_format=torch.channels_last), bias, scale, noise, limit)
    return bias_act_plain(x, bias, scale=scale, noise=noise, clamp=clamp)


def bias_act_plain(
    x: Tensor, bias: Tensor, *, scale: Tensor | None = None, noise: Tensor | None = None, clamp: float | None = None
) -> Tensor:
    shift = bias.to(x.dtype)[:, None, None]
    x = x + shift if scale is None else torch.addcmul(shift, x, scale.to(x.dtype)[:, :, None, None])
    if noise is not None:
        x = x.add_(noise.to(x.dtype))
    x = F.leaky_relu(x, SLOPE, inplace=True)
    return x if clamp is None else x.clamp(-clamp, clamp)


def _rounded(value: float, dtype: torch.dtype) -> float:
    """Round to the dtype's precision. It makes no tensor, as a fake one has no value to read."""
    step = torch.finfo(dtype).eps * 2 ** math.floor(math.log2(value))
    return round(value / step) * step


class _BiasAct(torch.autograd.Function):
    """The fast `bias_act`: one pass over memory, and no saved tensor that the next layer would not keep anyway."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor, scale: Tensor | None, noise: Tensor | None, limit: float) -> Tensor:
        from . import kernels

        out = kernels.bias_act(x, bias, scale, noise, SLOPE, limit)
        ctx.save_for_backward(out, None if scale is None else x, scale)
        ctx.limit, ctx.dtype, ctx.noise_shape = limit, bias.dtype, None if noise is None else noise.shape
        ctx.set_materialize_grads(False)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 5
        out, x, scale = ctx.saved_tensors
        needs_x, needs_bias, needs_scale, needs_noise, _ = ctx.needs_input_grad
        grad = _Gate.apply(grad, out.detach(), ctx.limit)
        grad_x = grad * scale.to(grad.dtype)[:, :, None, None] if needs_x and scale is not None else grad
        return (
            grad_x if needs_x else None,
            grad.sum((0, 2, 3), dtype=ctx.dtype) if needs_bias else None,
            (grad * x).sum((2, 3), dtype=ctx.dtype) if needs_scale else None,
            grad.sum(1, keepdim=True, dtype=ctx.dtype).sum_to_size(ctx.noise_shape) if needs_noise else None,
            None,
        )


class _Gate(torch.autograd.Function):
    """Multiplies by the activation's derivative. That is piecewise constant, so the gate is its own adjoint."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, out: Tensor, limit: float) -> Tensor:
        from . import kernels

        ctx.save_for_backward(out)
        ctx.limit = limit
        return kernels.gate(grad.contiguous(memory_format=torch.channels_last), out, SLOPE, limit)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Gate.apply(grad, *ctx.saved_tensors, ctx.limit), None, None
