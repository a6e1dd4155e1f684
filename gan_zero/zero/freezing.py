"""Freezing the idle players, and the gradients for a penalty: what a phase needs under any strategy."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


@contextlib.contextmanager
def frozen(params: Sequence[Tensor]) -> Iterator[None]:
    """A context in which these parameters are frozen. They must be trainable before, and are so again afterwards."""
    for param in params:
        param.requires_grad = False
    try:
        yield
    finally:
        for param in params:
            param.requires_grad = True


def input_gradients(output: Tensor, inputs: Tensor | Sequence[Tensor], scale: float) -> tuple[Tensor, ...]:
    """Return the differentiable gradients of `output.sum()` with respect to the inputs.

    They are computed under the loss's `scale`, without which they would underflow in fp16, and returned unscaled.
    """
    with torch.autocast(output.device.type, enabled=False):
        if scale == 1:
            return torch.autograd.grad(output.sum(), inputs, create_graph=True)
        gradients = torch.autograd.grad(output.float().sum() * scale, inputs, create_graph=True)
        return tuple(gradient.float() / scale for gradient in gradients)
