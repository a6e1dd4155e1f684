"""Freezing the idle players, and the gradients for a penalty: what a phase needs under any strategy."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


@contextlib.contextmanager
def frozen(params: Sequence[Tensor]) -> Iterator[None]:
    """Freeze parameters that are trainable now."""
    for param in params:
        param.requires_grad = False
    try:
        yield
    finally:
        for param in params:
            param.requires_grad = True


def input_gradients(output: Tensor, inputs: Tensor | Sequence[Tensor], scale: float) -> tuple[Tensor, ...]:
    """Unscaled, the small gradients of a penalty would underflow in fp16 on their way back."""
    with torch.autocast(output.device.type, enabled=False):
        if scale == 1:
            return torch.autograd.grad(output.sum(), inputs, create_graph=True)
        gradients = torch.autograd.grad(output.float().sum() * scale, inputs, create_graph=True)
        return tuple(gradient.float() / scale for gradient in gradients)
