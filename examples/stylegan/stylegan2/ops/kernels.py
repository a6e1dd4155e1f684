"""The Triton kernels. Tensors are [pixels, channels] in memory, and the arithmetic is fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_ELEMENTS = 2048
MOST_TILE_PIXELS = 512  # A tile one channel wide spends its registers on addresses.
NARROW_PIXELS = 2**31 - TILE_ELEMENTS  # Up to here pixels are counted in 32 bits, which divide several times faster.


def _counter(pixels: int) -> tl.dtype:
    return tl.int32 if pixels <= NARROW_PIXELS else tl.int64


def _tile(channels: int) -> tuple[int, int]:
    """Pixels and channels for one program."""
    width = min(triton.next_power_of_2(channels), 128)
    return min(TILE_ELEMENTS // width, MOST_TILE_PIXELS), width


@triton.jit
def fir_kernel(
    x_ptr: tl.tensor, taps_ptr: tl.tensor, out_ptr: tl.tensor,
    pixels: tl.int64, in_h: int, in_w: int, out_h: int, out_w: int, pad_y: int, pad_x: int, gain: float,
    CHANNELS: tl.constexpr, TAPS_Y: tl.constexpr, TAPS_X: tl.constexpr, FLIP: tl.constexpr,
    UP_Y: tl.constexpr, UP_X: tl.constexpr, DOWN_Y: tl.constexpr, DOWN_X: tl.constexpr,
    TILE_PIXELS: tl.constexpr, TILE_CHANNELS: tl.constexpr, COUNTER: tl.constexpr,
) -> None:  # fmt: skip
    pixel = tl.program_id(0).to(COUNTER) * TILE_PIXELS + tl.arange(0, TILE_PIXELS)[:, None]
    channel = tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :]
    wanted = (pixel < pixels) & (channel < CHANNELS)
    image = pixel // (out_h * out_w)
    # Where tap 0 falls once zeros are inserted, and the first tap that meets a real sample.
    top = pixel // out_w % out_h * DOWN_Y - pad_y
    left = pixel % out_w * DOWN_X - pad_x
    first_y = (UP_Y - top % UP_Y) % UP_Y
    first_x = (UP_X - left % UP_X) % UP_X
    row = (top + first_y) // UP_Y
    column = (left + first_x) // UP_X
    corner = x_ptr + ((image.to(tl.int64) * in_h + row) * in_w + column) * CHANNELS + channel

    total = tl.full((TILE_PIXELS, TILE_CHANNELS), 0, tl.float32)
    for i in tl.static_range((TAPS_Y + UP_Y - 1) // UP_Y):
        for j in tl.static_range((TAPS_X + UP_X - 1) // UP_X):
            # Scalar loads and a choice between them: indexing the taps by pixel would cost more loads than the data.
            tap = tl.full((TILE_PIXELS, 1), 0, tl.float32)
            for y in tl.static_range(i * UP_Y, (i + 1) * UP_Y):
                for x in tl.static_range(j * UP_X, (j + 1) * UP_X):
                    if y < TAPS_Y and x < TAPS_X:
                        value = tl.load(taps_ptr + (TAPS_Y * TAPS_X - 1 - y * TAPS_X - x if FLIP else y * TAPS_X + x))
                        tap = tl.where((first_y == y % UP_Y) & (first_x == x % UP_X), value.to(tl.float32), tap)
            inside = (row + i >= 0) & (row + i < in_h) & (column + j >= 0) & (column + j < in_w)
            total += tap * tl.load(corner + (i * in_w + j) * CHANNELS, mask=wanted & inside, other=0).to(tl.float32)
    tl.store(out_ptr + pixel.to(tl.int64) * CHANNELS + channel, total * gain, mask=wanted)


def fir(
    x: Tensor,
    taps: Tensor,
    out: Tensor,
    channels: int,
    up: list[int],
    down: list[int],
    pad: list[int],
    gain: float,
    flip: bool,
) -> None:
    """Launch the FIR kernel.

    `channels` is how many are interleaved in memory: all of them if channels come last, otherwise one.
    """
    pixels = out.numel() // channels
    tile = _tile(channels)
    grid = triton.cdiv(pixels, tile[0]), triton.cdiv(channels, tile[1])
    with torch.cuda.device_of(x):
        fir_kernel[grid](
            x,
            taps,
            out,
            pixels,
            *x.shape[2:],
            *out.shape[2:],
            *pad,
            gain,
            channels,
            *taps.shape,
            flip,
            *up,
            *down,
            *tile,
            _counter(pixels),
        )


@triton.jit
def bias_act_kernel(
    x_ptr: tl.tensor, bias_ptr: tl.tensor, scale_ptr: tl.tensor, noise_ptr: tl.tensor, out_ptr: tl.tensor,
    pixels: tl.int64, image_pixels: int, noise_pixels: tl.int64, slope: float, limit: float,
    CHANNELS: tl.constexpr, TILE_PIXELS: tl.constexpr, TILE_CHANNELS: tl.constexpr, COUNTER: tl.constexpr,
) -> None:  # fmt: skip
    pixel = tl.program_id(0).to(COUNTER) * TILE_PIXELS + tl.arange(0, TILE_PIXELS)[:, None]
    channel = tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :]
    wanted = (pixel < pixels) & (channel < CHANNELS)
    offset = pixel.to(tl.int64) * CHANNELS + channel
    x = tl.load(x_ptr + offset, mask=wanted, other=0).to(tl.float32)
    if scale_ptr is not None:
        x *= tl.load(scale_ptr + pixel // image_pixels * CHANNELS + channel, mask=wanted, other=0).to(tl.float32)
    x += tl.load(bias_ptr + channel, mask=channel < CHANNELS, other=0).to(tl.float32)
    if noise_ptr is not None:
        x += tl.load(noise_ptr + pixel % tl.cast(noise_pixels, COUNTER), mask=pixel < pixels, other=0).to(tl.float32)
    x = tl.where(x > 0, x, x * slope)
    # Comparisons, not minimum and maximum, so that a NaN stays one.
    x = tl.where(x > limit, limit, tl.where(x < -limit, -limit, x))
    tl.store(out_ptr + offset, x, mask=wanted)


def bias_act(x: Tensor, bias: Tensor, scale: Tensor | None, noise: Tensor | None, slope: float, limit: float) -> Tensor:
    _, channels, height, width = x.shape
    out = torch.empty_like(x)
    pixels = x.numel() // channels
    tile = _tile(channels)
    grid = triton.cdiv(pixels, tile[0]), triton.cdiv(channels, tile[1])
    operands = [None if tensor is None else tensor.contiguous() for tensor in (bias, scale, noise)]
    noise_pixels = pixels if noise is None else noise.numel()
    with torch.cuda.device_of(x):
        bias_act_kernel[grid](
            x, *operands, out, pixels, height * width, noise_pixels, slope, limit, channels, *tile, _counter(pixels)
        )
    return out


@triton.jit
def gate_kernel(
    grad_ptr: tl.tensor, y_ptr: tl.tensor, out_ptr: tl.tensor,
    count: tl.int64, slope: float, limit: float, TILE: tl.constexpr,
) -> None:  # fmt: skip
    offset = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    grad = tl.load(grad_ptr + offset, mask=offset < count, other=0).to(tl.float32)
    y = tl.load(y_ptr + offset, mask=offset < count, other=0).to(tl.float32)
    gated = tl.where(tl.abs(y) < limit, tl.where(y > 0, grad, grad * slope), 0)
    tl.store(out_ptr + offset, gated, mask=offset < count)


def gate(grad: Tensor, y: Tensor, slope: float, limit: float) -> Tensor:
    """`grad` times the derivative of the activation whose output was `y`. Both have the same layout."""
    out = torch.empty_like(y)
    with torch.cuda.device_of(y):
        gate_kernel[(triton.cdiv(y.numel(), TILE_ELEMENTS),)](grad, y, out, y.numel(), slope, limit, TILE_ELEMENTS)
    return out
