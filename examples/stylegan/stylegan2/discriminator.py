"""The discriminator: residual blocks down to 4 x 4, minibatch standard deviation, and a label projection."""

import math

import torch
from torch import Tensor, nn

from .architecture import Architecture, largest_divisor
from .errors import InputError
from .layers import Conv, Dense, as_block_input, in_parts, resample_filter
from .mapping import Mapping


def append_minibatch_stddev(x: Tensor, group: int) -> Tensor:
    """Adds a channel that holds the variation within each sample's group. Groups are strided through the batch."""
    count, _, height, width = x.shape
    group = largest_divisor(count, group)
    grouped = x.unflatten(0, (group, count // group))
    variance = (grouped - grouped.mean(0)).square().mean(0)
    stddev = (variance + 1e-8).sqrt().mean((1, 2, 3))  # [N / group]
    return torch.cat([x, stddev[:, None, None, None].repeat(group, 1, height, width)], dim=1)


class DiscriminatorBlock(nn.Module):
    """Two convolutions that halve the resolution."""

    def __init__(self, resolution: int, architecture: Architecture) -> None:
        super().__init__()
        inputs, outputs = architecture.channels(resolution), architecture.channels(resolution // 2)
        clamp, gain = architecture.clamp, math.sqrt(0.5) if architecture.residual else 1.0
        first = resolution == architecture.resolution
        self.register_buffer("resample_filter", resample_filter())  # unused, but official state dicts hold one
        self.fromrgb = Conv(architecture.image_channels, inputs, 1, clamp=clamp) if first else None
        self.conv0 = Conv(inputs, inputs, 3, clamp=clamp)
        self.conv1 = Conv(inputs, outputs, 3, down=True, gain=gain, clamp=clamp)
        self.skip = Conv(inputs, outputs, 1, down=True, activated=False, gain=gain) if architecture.residual else None
        self.dtype = architecture.dtype(resolution)

    def forward(self, x: Tensor) -> Tensor:
        x = as_block_input(x, self.dtype)
        if self.fromrgb is not None:
            x = as_block_input(self.fromrgb(x), self.dtype)
        main = self.conv1(self.conv0(x))
        return main if self.skip is None else main + self.skip(x)


class Epilogue(nn.Module):
    """The layers at 4 x 4, from the minibatch standard deviation to the output."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        channels = architecture.channels(4)
        self.conv = Conv(channels + 1, channels, 3, clamp=architecture.clamp)
        self.fc = Dense(channels * 16, channels, activated=True)
        self.out = Dense(channels, channels if architecture.label_dim else 1)
        self.group, self.dtype = architecture.mbstd_group, architecture.dtype(4)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(append_minibatch_stddev(x.to(self.dtype), self.group))
        return self.out(self.fc(x.flatten(1)))


class Discriminator(nn.Module):
    """Scores images, given their labels.

    Its large blocks take the batch in `parts`. Only the epilogue compares samples, and that gets all of them.
    """

    def __init__(self, architecture: Architecture, parts: int = 1) -> None:
        super().__init__()
        self.architecture, self.parts = architecture, parts
        self.block_names = [f"b{resolution}" for resolution in reversed(architecture.resolutions[1:])]
        for resolution in reversed(architecture.resolutions[1:]):
            self.add_module(f"b{resolution}", DiscriminatorBlock(resolution, architecture))
        self.mapping = (
            Mapping(0, architecture.label_dim, architecture.channels(4), 8) if architecture.label_dim else None
        )
        self.b4 = Epilogue(architecture)

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Tensor:
        """One logit for each image, [N]."""
        large = len(self.architecture.large_resolutions)
        x = in_parts(self.parts, lambda part: self._run(self.block_names[:large], part), images)
        x = self.b4(self._run(self.block_names[large:], x))
        if self.mapping is None:
            return x[:, 0]
        return (x * self.mapping(None, labels)).sum(1) / math.sqrt(x.shape[1])

    def _run(self, block_names: list[str], x: Tensor) -> Tensor:
        for name in block_names:
            x = getattr(self, name)(x)
        return x

    def freeze(self, count: int) -> None:
        """Freeze-D (Mo et al., 2020): stops training the `count` layers nearest to the image."""
        layers = [layer for name in self.block_names for layer in getattr(self, name).children()]
        if count > len(layers):
            raise InputError(
                f"--freezed is {count}, but this discriminator has {len(layers)} layers to freeze. Lower it."
            )
        for layer in layers[:count]:
            layer.requires_grad_(False)
