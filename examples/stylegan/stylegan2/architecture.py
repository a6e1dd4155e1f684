"""The sizes and number formats of a generator and its discriminator."""

from dataclasses import dataclass

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def largest_divisor(number: int, limit: int) -> int:
    """Return the largest divisor of `number` that is at most `limit`."""
    divisor = min(number, limit)
    while number % divisor:
        divisor -= 1
    return divisor


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The settings that decide the layers of both networks."""

    resolution: int
    image_channels: int = 3
    label_dim: int = 0
    latent_dim: int = 512  # of both z and w
    mapping_layers: int = 8
    channel_base: int = 32768
    channel_max: int = 512
    residual: bool = True  # the discriminator's skip connections
    mbstd_group: int = 4
    precision: str = "fp32"

    @property
    def resolutions(self) -> list[int]:
        """4, 8, and so on up to the image's."""
        return [2**level for level in range(2, self.resolution.bit_length())]

    @property
    def large_resolutions(self) -> list[int]:
        """The highest resolutions, whose blocks hold nearly all the activations and few of the weights."""
        return self.resolutions[1:][-4:]

    @property
    def num_ws(self) -> int:
        return 2 * len(self.resolutions)

    @property
    def clamp(self) -> float | None:
        return None if self.precision == "fp32" else 256.0

    def channels(self, resolution: int) -> int:
        return min(self.channel_base // resolution, self.channel_max)

    def dtype(self, resolution: int) -> torch.dtype:
        """The format of a block's activations. fp16 has too little range for any but the top four blocks."""
        lowest = max(self.resolution // 8, 8) if self.precision == "fp16" else 8
        return DTYPES[self.precision if resolution >= lowest else "fp32"]
