"""A convolution whose derivatives of every order are themselves single convolution kernels.

Torch's own double backward builds the weight gradient from a convolution with an image-sized kernel, for which
cuDNN has nothing fast. R1 and path length both need it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .backend import is_fast

# Not thread-local: autograd runs a GPU's backward on another thread.
_weight_gradients = True


@contextmanager
def input_gradients_only() -> Iterator[None]:
    """Skips weight gradients in a `torch.autograd.grad` that does not ask for them; a custom function can't tell."""
    global _weight_gradients
    previous, _weight_gradients = _weight_gradients, False
    try:
        yield
    finally:
        _weight_gradients = previous


def conv2d(x: Tensor, weight: Tensor, *, stride: int = 1, padding: int = 0, transposed: bool = False) -> Tensor:
    """Convolve. `weight` is [out, in, k, k], or [in, out, k, k] if transposed."""
    # Compiled phases are first-order, and Inductor chooses layouts only for the ops that it knows.
    if is_fast(x) and not torch.compiler.is_compiling():
        return _Conv.apply(x, weight, _Geometry(stride, padding, transposed, (0, 0)))
    return conv2d_plain(x, weight, stride=stride, padding=padding, transposed=transposed)


def conv2d_plain(x: Tensor, weight: Tensor, *, stride: int = 1, padding: int = 0, transposed: bool = False) -> Tensor:
    return (F.conv_transpose2d if transposed else F.conv2d)(x, weight, stride=stride, padding=padding)


class _Geometry(NamedTuple):
    """A convolution's options, besides its tensors."""

    stride: int
    padding: int
    transposed: bool
    output_padding: tuple[int, ...]

    def aten_arguments(self) -> tuple[Any, ...]:
        return [self.stride] * 2, [self.padding] * 2, [1, 1], self.transposed, list(self.output_padding), 1


def _input_gradient(grad: Tensor, weight: Tensor, input_shape: torch.Size, geometry: _Geometry) -> Tensor:
    stride, padding, transposed, _ = geometry
    # A strided convolution may leave its last rows unread, and the transpose has to put them back.
    unread = tuple(0 if transposed else (input_shape[d] + 2 * padding - weight.shape[d]) % stride for d in (2, 3))
    return _Conv.apply(grad, weight, _Geometry(stride, padding, not transposed, unread))


class _Conv(torch.autograd.Function):
    """A convolution whose backward is made of this function and `_WeightGradient`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, geometry: _Geometry) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.geometry, ctx.input_shape = geometry, x.shape
        return torch.ops.aten.convolution(x, weight, None, *geometry.aten_arguments())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_x = _input_gradient(grad, weight, ctx.input_shape, ctx.geometry)
        if ctx.needs_input_grad[1] and _weight_gradients:
            grad_weight = _WeightGradient.apply(grad, x, weight.detach(), ctx.geometry)
        return grad_x, grad_weight, None


class _WeightGradient(torch.autograd.Function):
    """A convolution's gradient with respect to its weight, as a differentiable function."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, x: Tensor, like: Tensor, geometry: _Geometry) -> Tensor:
        ctx.save_for_backward(grad, x)
        ctx.geometry = geometry
        wanted = [False, True, False]  # input, weight, bias
        return torch.ops.aten.convolution_backward(grad, x, like, None, *geometry.aten_arguments(), wanted)[1]

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
        grad, x = ctx.saved_tensors
        return (
            _Conv.apply(x, weight, ctx.geometry) if ctx.needs_input_grad[0] else None,
            _input_gradient(grad, weight, x.shape, ctx.geometry) if ctx.needs_input_grad[1] else None,
            None,
            None,
        )
