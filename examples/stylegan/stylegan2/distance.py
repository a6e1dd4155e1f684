"""How far an image is from a target, in pixels and in the eyes of a trained network."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .features import create_timm, loading

_SIZES = 128, 256  # The paper compares at 256 x 256. Most networks see too little below 128.


class PerceptualFeatures(nn.Module):
    """A timm model's feature maps. Their squared distance is LPIPS (Zhang et al., 2018) without its learned weights."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, resolution: int) -> None:
        super().__init__()
        with loading("--features", name, "Check its name and the connection to Hugging Face, or use --features none."):
            self.network, settings = create_timm(name, features_only=True)
        side = min(max(resolution, _SIZES[0]), _SIZES[1])
        self.size = tuple(settings["input_size"][1:]) if settings.get("fixed_input_size") else (side, side)
        self.register_buffer("mean", torch.tensor(settings["mean"])[:, None, None])
        self.register_buffer("std", torch.tensor(settings["std"])[:, None, None])
        self.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:  # [N, 1 or 3, H, W] from -1 to 1, to [N, features]
        x = F.interpolate((images + 1) / 2, self.size, mode="bilinear", antialias=True)
        parts = []
        for maps, channels in zip(
            self.network((x - self.mean) / self.std), self.network.feature_info.channels(), strict=True
        ):
            vectors = (maps if maps.shape[1] == channels else maps.movedim(-1, 1)).flatten(2)  # [N, C, positions]
            unit = vectors * (vectors.square().sum(1, keepdim=True) + 1e-10).rsqrt()
            parts.append(unit.flatten(1) / vectors.shape[2] ** 0.5)
        return torch.cat(parts, 1)


class Distance:
    """The mean squared error of the pixels, plus the squared distance of the `features`, if any."""

    def __init__(self, target: Tensor, features: nn.Module | None = None) -> None:
        self.target, self.features = target, features
        self.target_features = None if features is None else features(target)

    def __call__(self, image: Tensor) -> Tensor:
        # Pixels are clipped when they are saved, so any value past black or white matches it.
        image = torch.where((self.target.abs() == 1) & (image * self.target > 1), self.target, image)
        distance = F.mse_loss(image, self.target)
        if self.features is None:
            return distance
        return distance + (self.features(image) - self.target_features).square().sum()
