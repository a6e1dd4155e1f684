"""The ADA paper's augmentations: pixel blitting, geometry, colour, filtering, noise and cutout.

Everything is differentiable with respect to the images. No shape depends on a random draw and nothing is read
back from the device, so the pipeline can be compiled and captured in a CUDA graph.
"""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import AUGPIPES
from .layers import in_parts
from .ops import fir, warp

# The low-pass filter of the sym6 wavelet. It is orthogonal, so doubling and halving an image returns it unchanged.
SYM6 = (
    0.015404109327027373, 0.0034907120842174702, -0.11799011114819057, -0.048311742585633,
    0.4910559419267466, 0.787641141030194, 0.3379294217276218, -0.07263752278646252,
    -0.021060292512300564, 0.04472490177066578, 0.0017677118642428036, -0.007800708325034148,
)  # fmt: skip
REACH = len(SYM6) // 4  # of the filter, in pixels of the original image
# The sym2 wavelet's low-pass filter, applied forwards and backwards, by distance in pixels.
HALF_BAND = {-3: -1 / 32, -1: 9 / 32, 0: 1 / 2, 1: 9 / 32, 3: -1 / 32}
BAND_POWER = (10 / 13, 1 / 13, 1 / 13, 1 / 13)  # of natural images, from the lowest frequencies up


class Draws:
    """Random parameters for a batch, each of which is zero (no change) unless its transform is chosen."""

    def __init__(self, count: int, p: Tensor) -> None:
        self.count, self.p = count, p

    def uniform(self, low: float, high: float, width: int = 1) -> Tensor:
        return self._chosen(torch.rand(self.count, width, device=self.p.device) * (high - low) + low)

    def normal(self, stddev: float, width: int = 1) -> Tensor:
        return self._chosen(torch.randn(self.count, width, device=self.p.device) * stddev)

    def sign(self) -> Tensor:
        return 1 - 2 * self.uniform(0, 2).floor()

    def _chosen(self, values: Tensor) -> Tensor:  # [N, width]
        return values * (torch.rand(self.count, 1, device=self.p.device) < self.p)


def random_geometry(count: int, size: int, p: Tensor, *, blit: bool = True, geom: bool = True) -> Tensor:
    """[N, 2, 3] maps from an output position to its source, as (x, y) in pixels from the centre."""
    blits, draws = Draws(count, p * blit), Draws(count, p * geom)
    turns = Draws(count, 1 - (1 - draws.p).sqrt())  # so that at least one of the two happens with chance p
    flip = blits.sign()
    quarter_turn = blits.uniform(0, 4).floor() * (math.pi / 2)
    whole_shift = (blits.uniform(-0.125, 0.125, 2) * size).round()
    zoom = draws.normal(0.2).exp2()
    before, after = turns.uniform(-math.pi, math.pi), turns.uniform(-math.pi, math.pi)
    stretch = draws.normal(0.2).exp2()
    shift = draws.normal(0.125, 2) * size

    # x and y are rows of the matrix, [N, 3] each. The transforms are undone from the last to the first.
    x, y, one = torch.eye(3, device=p.device)
    x, y = _rotated(x - shift[:, :1] * one, y - shift[:, 1:] * one, after)
    x, y = _rotated(x / stretch, y * stretch, before)
    x, y = _rotated(x / zoom - whole_shift[:, :1] * one, y / zoom - whole_shift[:, 1:] * one, quarter_turn)
    return torch.stack([x * flip, y], dim=1)


def _rotated(x: Tensor, y: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = angle.cos(), angle.sin()
    return cos * x - sin * y, sin * x + cos * y


def transform_geometry(images: Tensor, matrices: Tensor, taps: Tensor) -> Tensor:
    """Resamples at twice the resolution, from an image that is mirrored once in each direction and zero beyond."""
    size = images.shape[2]
    # The mirrored image is periodic. One period stands in for padding that would depend on the matrices.
    period = 2 * (size - 1)
    x = F.pad(images, (size // 2 + REACH,) * 4, mode="reflect")
    padded = x.shape[2]
    reverse = taps.flip(0)
    x = fir(x, reverse[None], up=(1, 2), pad=(0, 2 * REACH), size=(padded, 2 * padded), gain=2.0)
    x = fir(x, reverse[:, None], up=(2, 1), pad=(2 * REACH, 0), size=(2 * padded, 2 * padded), gain=2.0)

    samples = 2 * (size + 2 * REACH)
    position = (torch.arange(samples, device=images.device) - (samples - 1) / 2) / 2
    source = _sources(matrices, position)
    wrapped = (source + period / 2).remainder(period) - period / 2
    beyond = source.abs() > size / 2 + size - 1
    x = warp(x, torch.where(beyond, 2.0, wrapped * (2 / padded)))

    x = fir(x, taps[None], down=(1, 2), pad=(0, -1), size=(samples, size))
    return fir(x, taps[:, None], down=(2, 1), pad=(-1, 0), size=(size, size))


def blit_pixels(images: Tensor, matrices: Tensor) -> Tensor:
    """Apply maps that take pixels to pixels. Resampling would blur those that flip, as its filter is not symmetric."""
    size = images.shape[2]
    position = torch.arange(size, device=images.device) - (size - 1) / 2
    source = (_sources(matrices, position) + (size - 1) / 2).round().long()
    x, y = _mirrored(source, size).unbind(-1)
    return (
        images.flatten(2).gather(2, (y * size + x).flatten(1)[:, None].expand(-1, images.shape[1], -1)).view_as(images)
    )


def _sources(matrices: Tensor, position: Tensor) -> Tensor:  # [N, len(position), len(position), 2]
    along_x, along_y, offset = matrices[:, None, None].unbind(-1)
    return (along_x * position[:, None] + offset) + along_y * position[:, None, None]


def _mirrored(index: Tensor, size: int) -> Tensor:
    return size - 1 - (index % (2 * size - 2) - (size - 1)).abs()


def transform_colour(images: Tensor, p: Tensor) -> Tensor:
    """Change brightness, contrast, luma flip, hue and saturation at random. The last two leave grey alone."""
    draws = Draws(len(images), p)
    brightness, contrast, flip = draws.normal(0.2), draws.normal(0.5).exp2(), draws.sign()
    luma = images.mean(1, keepdim=True)
    result = (luma + brightness[..., None, None]) * (contrast * flip)[..., None, None]
    if images.shape[1] == 1:
        return result
    hue, saturation = draws.uniform(-math.pi, math.pi), draws.normal(1.0).exp2()
    cos, sin = ((contrast * saturation * part)[..., None, None] for part in (hue.cos(), hue.sin() / math.sqrt(3)))
    # Rodrigues' rotation about the grey axis; the rolls are the cross product with (1, 1, 1).
    return result + cos * (images - luma) + sin * (images.roll(1, 1) - images.roll(-1, 1))


def random_band_gains(count: int, p: Tensor) -> Tensor:
    """Return gains [N, 4]. Each band in turn is amplified, and all are scaled to keep a natural image's power."""
    gains, bands = torch.ones(count, 4, device=p.device), torch.eye(4, device=p.device)
    for band, power in zip(bands, BAND_POWER, strict=True):
        gain = Draws(count, p).normal(1.0).exp2()
        gains = gains * (1 + (gain - 1) * band) * (1 + (gain.square() - 1) * power).rsqrt()
    return gains


def filter_bands(images: Tensor, gains: Tensor) -> Tensor:
    """Scales four octaves of the mirrored image, along each axis. A matrix for each image does it at any size."""
    size = images.shape[2]
    position = torch.arange(size, device=images.device)
    low = torch.eye(size, device=images.device)
    matrices = gains[:, 3, None, None] * low
    for band, spacing in ((2, 1), (1, 2), (0, 4)):
        low = sum(tap * low[_mirrored(position + distance * spacing, size)] for distance, tap in HALF_BAND.items())
        matrices = matrices + (gains[:, band] - gains[:, band + 1])[:, None, None] * low
    return matrices[:, None] @ images @ matrices[:, None].mT


def add_noise(images: Tensor, p: Tensor) -> Tensor:
    return images + Draws(len(images), p).normal(0.1).abs()[..., None, None] * torch.randn_like(images)


def cut_out(images: Tensor, p: Tensor) -> Tensor:
    """Zeroes a square of half the image's side, whose centre may be anywhere in the image."""
    count, _, size, _ = images.shape
    position = (torch.arange(size, device=images.device) + 0.5) / size
    reach = Draws(count, p).uniform(0.25, 0.25)
    rows, columns = (position - torch.rand(2, count, 1, device=images.device)).abs() < reach  # [N, size] each
    return images * ~(rows[:, None, :, None] & columns[:, None, None, :])


class Augment(nn.Module):
    """Applies each transform of the `pipe` to each image with probability `p`. It resamples the batch in `parts`."""

    p: Tensor
    taps: Tensor

    def __init__(self, p: float = 0.0, pipe: str = "bgc", parts: int = 1) -> None:
        super().__init__()
        self.groups, self.parts = AUGPIPES[pipe], parts
        self.register_buffer("p", torch.tensor(float(p)))
        self.register_buffer("taps", torch.tensor(SYM6) / sum(SYM6), persistent=False)

    def forward(self, images: Tensor) -> Tensor:  # [N, 1 or 3, size, size]
        blit, geom = "blit" in self.groups, "geom" in self.groups
        if blit or geom:
            matrices = random_geometry(len(images), images.shape[2], self.p, blit=blit, geom=geom)
            move = functools.partial(transform_geometry, taps=self.taps) if geom else blit_pixels
            images = in_parts(self.parts, move, images, matrices)
        if "color" in self.groups:
            images = transform_colour(images, self.p)
        if "filter" in self.groups:
            images = filter_bands(images, random_band_gains(len(images), self.p))
        if "noise" in self.groups:
            images = add_noise(images, self.p)
        return cut_out(images, self.p) if "cutout" in self.groups else images
