"""From network output to PNG files."""

from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

MARGIN = 2


def to_bytes(images: Tensor) -> Tensor:
    return (images * 127.5 + 128).clamp(0, 255).to(torch.uint8)


def grid(images: Tensor, columns: int) -> Tensor:
    """uint8 [rows * columns, C, H, W] to one picture, with a black margin around each image."""
    images = torch.nn.functional.pad(images, (MARGIN,) * 4)
    return images.unflatten(0, (-1, columns)).permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)


def to_picture(image: Tensor) -> Image.Image:
    """Convert uint8 [1 or 3, H, W] to a Pillow image."""
    return Image.fromarray(image.permute(1, 2, 0).squeeze(2).cpu().numpy())


def save_png(image: Tensor, path: Path, zoom: int = 1) -> None:
    picture = to_picture(image)
    picture.resize((picture.width * zoom, picture.height * zoom), Image.Resampling.NEAREST).save(path)
