"""Trying each fast op against its plain twin, on the card that is about to train."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from .activation import bias_act
from .backend import use_backend
from .conv import conv2d
from .fir import fir

# Of the largest value. A wrong index or a missing term is off by about 1.
TOLERANCES = {torch.float32: 5e-3, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def find_fault(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the fast ops can't be used for activations of this dtype, if they can't."""
    random = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        """Eighths, so that sums are exact in any format, and no value is rounded across the activation's kink."""
        return (torch.randint(-8, 9, shape, generator=random) / 8).to(device)

    for name, op, (x, *others) in _trials(draw):
        with use_backend("plain"):
            expected = _with_gradients(op, x, *others)
        try:
            with use_backend("fast"):
                found = _with_gradients(op, x.to(dtype), *others)
        except Exception as error:  # Triton has no one class for a missing compiler, header or instruction.
            reason = str(error).strip().partition("\n")[0]
            return f"the kernel for {name} can't be built or run ({type(error).__name__}: {reason})"
        distance = max(float((a - b).abs().max() / b.abs().max()) for a, b in zip(found, expected, strict=True))
        if not all(each.isfinite().all() for each in found) or distance > TOLERANCES[dtype]:
            return f"the kernel for {name} disagrees with its plain twin"
    return None


def _trials(draw: Callable[..., Tensor]) -> Iterator[tuple[str, Callable[..., Tensor], list[Tensor]]]:
    taps = draw(4, 4)
    yield "blurring", partial(fir, taps=taps, pad=(2, 2), size=(7, 7)), [draw(2, 16, 6, 6)]
    yield "upsampling", partial(fir, taps=taps, up=(2, 2), pad=(2, 2), size=(12, 12)), [draw(2, 3, 6, 6)]

    def activation(x: Tensor, bias: Tensor, scale: Tensor, noise: Tensor) -> Tensor:
        return bias_act(x, bias + 1 / 128, scale=scale, noise=noise, clamp=1.5)

    yield "the activation", activation, [draw(2, 16, 6, 6), draw(16), draw(2, 16), draw(2, 1, 6, 6)]

    def convolution(x: Tensor, weight: Tensor) -> Tensor:
        return conv2d(x, weight.to(x.dtype), stride=2)

    yield "convolution", convolution, [draw(2, 16, 7, 7), draw(8, 16, 3, 3)]


def _with_gradients(op: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
    inputs = tuple(each.clone().requires_grad_() for each in inputs)
    output = op(*inputs).float()
    return [output.detach(), *(each.float() for each in torch.autograd.grad(output.square().sum(), inputs))]
