"""FIR resampling: insert zeros, pad, filter each channel, and keep every n-th sample."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .backend import HAS_TRITON, is_fast

Pair = tuple[int, int]  # vertical, horizontal


def fir(
    x: Tensor, taps: Tensor, *, up: Pair = (1, 1), down: Pair = (1, 1), pad: Pair, size: Pair, gain: float = 1.0
) -> Tensor:
    """Along each axis, `out[o] = gain * sum(taps[k] * u[o * down + k - pad])` for `o < size`.

    `u[i * up]` is `x[i]`, and `u` is zero everywhere else. `x` is [N, C, H, W]; `taps` is 2-D and gets no gradient.
    """
    if HAS_TRITON and is_fast(x):
        return _fir(x, taps, list(up), list(down), list(pad), list(size), gain, False)
    return fir_plain(x, taps, up=up, down=down, pad=pad, size=size, gain=gain)


def fir_plain(
    x: Tensor, taps: Tensor, *, up: Pair = (1, 1), down: Pair = (1, 1), pad: Pair, size: Pair, gain: float = 1.0
) -> Tensor:
    channels = x.shape[1]
    weight = (taps * gain).to(x.dtype).expand(channels, 1, -1, -1)
    span = [(size[axis] - 1) * down[axis] + 1 for axis in (0, 1)]
    if up != (1, 1):
        x = F.conv_transpose2d(x, weight.flip(2, 3), stride=up, groups=channels)
        top, left = (taps.shape[axis] - 1 - pad[axis] for axis in (0, 1))
        x = F.pad(x, (-left, left + span[1] - x.shape[3], -top, top + span[0] - x.shape[2]))
        return x[:, :, :: down[0], :: down[1]]
    after = tuple(span[axis] + taps.shape[axis] - 1 - pad[axis] - x.shape[2 + axis] for axis in (0, 1))
    if min(pad) >= 0 and all(0 <= pad[axis] - after[axis] < down[axis] for axis in (0, 1)):
        return F.conv2d(x, weight, stride=down, padding=pad, groups=channels)
    return F.conv2d(F.pad(x, (pad[1], after[1], pad[0], after[0])), weight, stride=down, groups=channels)


def _layout(x: Tensor) -> torch.memory_format:
    """Choose the memory layout.

    Feature maps are read along their channels. Images have too few, so they are read along their rows.
    """
    return torch.channels_last if x.shape[1] > 4 else torch.contiguous_format


def _output(x: Tensor, size: list[int]) -> Tensor:
    return torch.empty((*x.shape[:2], *size), dtype=x.dtype, device=x.device, memory_format=_layout(x))


@torch.library.custom_op("stylegan2::fir", mutates_args=())
def _fir(
    x: Tensor, taps: Tensor, up: list[int], down: list[int], pad: list[int], size: list[int], gain: float, flip: bool
) -> Tensor:
    from . import kernels

    layout = _layout(x)
    out = _output(x, size)
    interleaved = x.shape[1] if layout == torch.channels_last else 1
    kernels.fir(x.contiguous(memory_format=layout), taps.contiguous(), out, interleaved, up, down, pad, gain, flip)
    return out


@_fir.register_fake
def _fir_fake(
    x: Tensor, taps: Tensor, up: list[int], down: list[int], pad: list[int], size: list[int], gain: float, flip: bool
) -> Tensor:
    return _output(x, size)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, taps, up, down, pad, _, gain, flip = inputs
    ctx.save_for_backward(taps)
    # The adjoint is the same op with the taps reversed, and up and down swapped.
    ctx.adjoint = down, up, [taps.shape[axis] - 1 - pad[axis] for axis in (0, 1)], list(x.shape[2:]), gain, not flip


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _fir(grad, *ctx.saved_tensors, *ctx.adjoint), *[None] * 7


_fir.register_autograd(_backward, setup_context=_remember)
