"""The mapping network, from a latent and a label to a style."""

import torch
from torch import Tensor, nn

from .layers import Dense

AVERAGE_DECAY = 0.995


def _normalised(x: Tensor) -> Tensor:
    return x * (x.square().mean(dim=1, keepdim=True) + 1e-8).rsqrt()


class Mapping(nn.Module):
    """Maps latents and labels to styles.

    With `latent_dim` 0 it maps labels alone, as in a conditional discriminator, and keeps no average.
    """

    w_avg: Tensor

    def __init__(self, latent_dim: int, label_dim: int, width: int, layers: int) -> None:
        super().__init__()
        self.embed = Dense(label_dim, width) if label_dim else None
        self.layers = layers
        inputs = latent_dim + (width if label_dim else 0)
        for index in range(layers):
            self.add_module(f"fc{index}", Dense(width if index else inputs, width, activated=True, lr_scale=0.01))
        if latent_dim:
            self.register_buffer("w_avg", torch.zeros(width))

    def forward(self, z: Tensor | None, labels: Tensor | None = None) -> Tensor:  # [N, width]
        parts = [] if z is None else [_normalised(z)]
        if self.embed is not None:
            if labels is None:
                raise ValueError("This network is conditional. Pass labels of shape [batch, label_dim].")
            parts.append(_normalised(self.embed(labels)))
        x = torch.cat(parts, dim=1)
        for index in range(self.layers):
            x = getattr(self, f"fc{index}")(x)
        return x

    def track(self, w: Tensor) -> None:
        """Moves the centre of truncation toward this batch."""
        self.w_avg.lerp_(w.detach().mean(dim=0), 1 - AVERAGE_DECAY)
