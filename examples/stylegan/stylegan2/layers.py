"""Layers with an equalised learning rate: weights are stored as N(0, 1) and scaled when used."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .ops import bias_act, conv2d, fir

ACTIVATION_GAIN = math.sqrt(2)


def resample_filter() -> Tensor:
    taps = torch.tensor([1.0, 3.0, 3.0, 1.0])
    return torch.outer(taps, taps) / 64


def as_block_input(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert a block's input to its dtype and layout. Channels-last is what tensor cores read without a transpose."""
    return x.to(dtype=dtype, memory_format=torch.channels_last)


def in_parts(parts: int, function: Callable[..., Tensor], *batches: Tensor) -> Tensor:
    """Return `function(*batches)`, from one part of the samples at a time.

    The function must treat each sample alone, and draw no random numbers. If its layers are recomputed, backward too
    holds the activations of only one part.
    """
    if parts == 1:
        return function(*batches)
    return torch.cat([function(*part) for part in zip(*(batch.chunk(parts) for batch in batches), strict=True)])


class Dense(nn.Module):
    """A fully connected layer."""

    def __init__(
        self, inputs: int, outputs: int, *, activated: bool = False, bias: float = 0.0, lr_scale: float = 1.0
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) / lr_scale)
        self.bias = nn.Parameter(torch.full((outputs,), bias))
        self.activated = activated
        self.bias_gain = lr_scale * (ACTIVATION_GAIN if activated else 1.0)
        self.weight_gain = self.bias_gain / math.sqrt(inputs)

    def forward(self, x: Tensor) -> Tensor:  # [N, inputs]
        x = torch.addmm(self.bias, x, self.weight.t(), beta=self.bias_gain, alpha=self.weight_gain)
        return F.leaky_relu(x, 0.2) if self.activated else x


class Conv(nn.Module):
    """The discriminator's convolution. Unless `activated`, it has no bias and no clamp either."""

    resample_filter: Tensor

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int,
        *,
        down: bool = False,
        activated: bool = True,
        gain: float = 1.0,
        clamp: float | None = None,
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, kernel, kernel))
        self.bias = nn.Parameter(torch.zeros(outputs)) if activated else None
        self.register_buffer("resample_filter", resample_filter())
        self.kernel, self.down = kernel, down
        self.clamp = None if clamp is None else clamp * gain
        self.bias_gain = gain * (ACTIVATION_GAIN if activated else 1.0)
        self.weight_gain = self.bias_gain / math.sqrt(inputs * kernel**2)

    def forward(self, x: Tensor) -> Tensor:  # [N, inputs, H, W]
        weight = as_block_input(self.weight * self.weight_gain, x.dtype)
        size = x.shape[2]
        if not self.down:
            x = conv2d(x, weight, padding=self.kernel // 2)
        elif self.kernel == 1:
            x = conv2d(fir(x, self.resample_filter, down=(2, 2), pad=(1, 1), size=(size // 2, size // 2)), weight)
        else:
            x = conv2d(fir(x, self.resample_filter, pad=(2, 2), size=(size + 1, size + 1)), weight, stride=2)
        return x if self.bias is None else bias_act(x, self.bias * self.bias_gain, clamp=self.clamp)
