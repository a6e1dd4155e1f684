"""The generator: modulated convolutions with noise, summed into an image through skip connections."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .architecture import Architecture
from .layers import ACTIVATION_GAIN, Dense, as_block_input, in_parts, resample_filter
from .mapping import Mapping
from .ops import bias_act, conv2d, fir

Noise = Literal["random", "const", "none"]


class StyledConv(nn.Module):
    """A modulated convolution.

    Scales the input by the style and the output by the demodulation, so that all samples share one weight.
    """

    noise_const: Tensor
    resample_filter: Tensor

    def __init__(self, inputs: int, resolution: int, architecture: Architecture, *, up: bool = False) -> None:
        super().__init__()
        outputs = architecture.channels(resolution)
        self.weight = nn.Parameter(torch.randn(outputs, inputs, 3, 3))
        self.noise_strength = nn.Parameter(torch.zeros(()))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.affine = Dense(architecture.latent_dim, inputs, bias=1.0)
        self.register_buffer("resample_filter", resample_filter())
        self.register_buffer("noise_const", torch.randn(resolution, resolution))
        self.size, self.up, self.clamp = (resolution, resolution), up, architecture.clamp

    def make_noise(self, count: int, mode: Noise) -> Tensor:  # [count, 1, H, W]
        if mode == "const":
            return self.noise_const.expand(count, 1, *self.size)
        noise = self.noise_const.new_empty(count, 1, *self.size)
        return noise.normal_() if mode == "random" else noise.zero_()

    def forward(self, x: Tensor, w: Tensor, noise: Tensor) -> Tensor:
        style: Tensor = self.affine(w)  # [N, I]
        weight: Tensor = self.weight  # [O, I, 3, 3]
        if x.dtype == torch.float16:
            # Demodulation undoes both divisions; they keep the convolution inside fp16's range.
            weight = weight / (weight.abs().amax((1, 2, 3), keepdim=True) * math.sqrt(weight[0].numel()))
            style = style / style.abs().amax(1, keepdim=True)
        demodulation = (style.square() @ weight.square().sum((2, 3)).t() + 1e-8).rsqrt()  # [N, O]

        x = x * style.to(x.dtype)[:, :, None, None]
        if self.up:
            x = conv2d(x, as_block_input(weight.transpose(0, 1), x.dtype), stride=2, transposed=True)
            x = fir(x, self.resample_filter, pad=(1, 1), size=self.size, gain=4.0)
        else:
            x = conv2d(x, as_block_input(weight, x.dtype), padding=1)

        noise = noise * (self.noise_strength * ACTIVATION_GAIN)
        return bias_act(
            x, self.bias * ACTIVATION_GAIN, scale=demodulation * ACTIVATION_GAIN, noise=noise, clamp=self.clamp
        )


class ToImage(nn.Module):
    """A modulated 1 x 1 convolution from features to colours."""

    def __init__(self, inputs: int, architecture: Architecture) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(architecture.image_channels, inputs, 1, 1))
        self.bias = nn.Parameter(torch.zeros(architecture.image_channels))
        self.affine = Dense(architecture.latent_dim, inputs, bias=1.0)
        self.gain, self.clamp = 1 / math.sqrt(inputs), architecture.clamp

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        # With so few outputs, a weight for each sample is far smaller than a modulated copy of x.
        weight = (self.affine(w) * self.gain)[:, :, None] * self.weight.flatten(1).t()  # [N, I, C]
        pixels = x.permute(0, 2, 3, 1).flatten(1, 2) @ weight.to(x.dtype)  # [N, H * W, C]
        image = (pixels.to(self.bias.dtype) + self.bias).transpose(1, 2).unflatten(2, x.shape[2:])
        return image if self.clamp is None else image.clamp(-self.clamp, self.clamp)


class SynthesisBlock(nn.Module):
    """The layers of one resolution, which add to the image."""

    resample_filter: Tensor

    def __init__(self, resolution: int, architecture: Architecture) -> None:
        super().__init__()
        channels = architecture.channels(resolution)
        self.register_buffer("resample_filter", resample_filter())
        if resolution == 4:
            self.const = nn.Parameter(torch.randn(channels, 4, 4))
        else:
            self.conv0 = StyledConv(architecture.channels(resolution // 2), resolution, architecture, up=True)
        self.conv1 = StyledConv(channels, resolution, architecture)
        self.torgb = ToImage(channels, architecture)
        self.size, self.dtype = (resolution, resolution), architecture.dtype(resolution)
        self.is_last = resolution == architecture.resolution

    def forward(
        self, x: Tensor | None, image: Tensor | None, ws: Sequence[Tensor], noises: Sequence[Tensor]
    ) -> tuple[Tensor | None, Tensor]:
        if x is None:
            x = as_block_input(self.const.repeat(len(ws[0]), 1, 1, 1), self.dtype)
        else:
            x = self.conv0(as_block_input(x, self.dtype), ws[0], noises[0])
        x = self.conv1(x, ws[-2], noises[-1])
        detail = self.torgb(x, ws[-1])
        if image is None:
            return x, detail
        image = fir(image, self.resample_filter, up=(2, 2), pad=(2, 2), size=self.size, gain=4.0) + detail
        return None if self.is_last else x, image  # recomputation would keep an output, and this is the largest


class Synthesis(nn.Module):
    """The network from styles to an image. Its large blocks take the batch in `parts`."""

    def __init__(self, architecture: Architecture, parts: int = 1) -> None:
        super().__init__()
        self.architecture, self.parts = architecture, parts
        for resolution in architecture.resolutions:
            self.add_module(f"b{resolution}", SynthesisBlock(resolution, architecture))

    def forward(self, ws: Tensor, noise: Noise = "random") -> Tensor:  # [N, num_ws, latent_dim] to [N, C, H, W]
        # Drawn for the whole batch, so that the parts don't change it.
        noises = [layer.make_noise(len(ws), noise) for layer in self.modules() if isinstance(layer, StyledConv)]
        large = self.architecture.large_resolutions
        x, image = self._run(self.architecture.resolutions[: -len(large)], None, None, ws, *noises)
        return in_parts(self.parts, lambda *part: self._run(large, *part)[1], x, image, ws, *noises)

    def _run(
        self, resolutions: list[int], x: Tensor | None, image: Tensor | None, ws: Tensor, *noises: Tensor
    ) -> tuple[Any, Any]:
        """Run the blocks of these resolutions. `ws` and `noises` are those of all layers."""
        styles = ws.unbind(1)
        for resolution in resolutions:
            last = 2 * self.architecture.resolutions.index(resolution)  # the number of the block's last convolution
            first = max(last - 1, 0)
            # A block has one more style, for its image, which is also the next block's first.
            x, image = getattr(self, f"b{resolution}")(x, image, styles[first : last + 2], noises[first : last + 1])
        return x, image


class Generator(nn.Module):
    """The mapping network and the synthesis network."""

    def __init__(self, architecture: Architecture, parts: int = 1) -> None:
        super().__init__()
        self.architecture = architecture
        self.synthesis = Synthesis(architecture, parts)
        width = architecture.latent_dim
        self.mapping = Mapping(width, architecture.label_dim, width, architecture.mapping_layers)

    def styles(self, z: Tensor, labels: Tensor | None = None, *, psi: float = 1.0, cutoff: int | None = None) -> Tensor:
        """Return styles [N, num_ws, latent_dim].

        Truncation scales the first `cutoff` ones' distance from the average by `psi`.
        """
        ws = self.mapping(z, labels)[:, None].repeat(1, self.architecture.num_ws, 1)
        if psi != 1:
            ws[:, :cutoff] = self.mapping.w_avg + psi * (ws[:, :cutoff] - self.mapping.w_avg)
        return ws

    def forward(self, z: Tensor, labels: Tensor | None = None, *, psi: float = 1.0, noise: Noise = "random") -> Tensor:
        """Images of about -1 to 1."""
        return self.synthesis(self.styles(z, labels, psi=psi), noise)
