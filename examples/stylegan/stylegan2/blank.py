"""A preset's module with blank images for its data, to find out how much memory it takes."""

from dataclasses import asdict
from typing import Any

import torch
from torch.utils.data import DataLoader

from .config import read_preset, resolve
from .data import Batch
from .module import StyleGAN


class BlankStyleGAN(StyleGAN):
    """What `gan-zero plan` builds. Its batch is the images that a rank runs at once.

    `changes` are fields of `Config`, such as `batch=16` or `precision="bf16"`.
    """

    def __init__(self, cfg: str = "paper256", resolution: int = 256, recompute: int = 0, **changes: Any) -> None:
        config = resolve(read_preset(cfg), resolution=resolution, **changes)
        super().__init__(asdict(config) | {"batch": config.images_at_once(1)}, recompute=recompute)

    def train_dataloader(self) -> DataLoader[Batch]:
        config = self.config
        images = torch.zeros(config.batch, config.image_channels, config.resolution, config.resolution)
        batches: Any = [Batch(images.byte(), *torch.zeros(4, config.batch, config.label_dim))]
        return DataLoader(batches, batch_size=None)
