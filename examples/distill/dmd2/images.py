"""Real images in, and grids out. Tensors are [C, H, W] or [N, C, H, W], from -1 to 1."""

import gzip
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset

SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".bmp"}


class Images(Dataset[Tensor]):
    """The pictures under a folder, or in an MNIST-style `*-idx3-ubyte.gz` file, cropped and scaled to `shape`."""

    def __init__(self, path: Path, shape: tuple[int, int, int]) -> None:
        if shape[0] not in (1, 3):
            raise ValueError(f"The model has {shape[0]} channels, but pictures have 1 or 3. Leave out --data.")
        self.shape = shape
        if path.name.endswith("idx3-ubyte.gz"):
            data = gzip.decompress(path.read_bytes())
            self.items = np.frombuffer(data, np.uint8, offset=16).reshape(np.frombuffer(data, ">u4", 3, offset=4))
        else:
            files = (file for file in path.rglob("*") if file.suffix.lower() in SUFFIXES and not file.is_dir())
            # Systems keep their thumbnails under such names as .thumbnails, @eaDir and __MACOSX.
            hidden = (".", "@", "__")
            self.items = sorted(f for f in files if not any(p.startswith(hidden) for p in f.relative_to(path).parts))
        if not len(self.items):
            raise ValueError(f"{path} has no pictures. Give a folder of them, or a file named *-idx3-ubyte.gz.")

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Tensor:
        item, (channels, height, width) = self.items[index], self.shape
        try:
            image = ImageOps.exif_transpose(Image.open(item)) if isinstance(item, Path) else Image.fromarray(item)
        except OSError as error:
            raise OSError(f"Can't read {item}: {error}. Remove or replace it.") from None
        if image.mode == "I;16":  # `convert` would clip it to 255.
            image = image.point(lambda value: value / 257)
        image = ImageOps.fit(image.convert("L" if channels == 1 else "RGB"), (width, height))
        return torch.tensor(np.atleast_3d(image)).permute(2, 0, 1) / 127.5 - 1


def save_grid(images: Tensor, path: Path, columns: int = 8) -> None:
    """Save images as one picture, with small ones enlarged to 64 pixels. Of a latent, it shows the first channels."""
    images = images[:, :3] if images.shape[1] >= 3 else images[:, :1]
    rows = torch.cat([torch.cat(list(row), 2) for row in images.float().cpu().split(columns)], 1)
    pixels = rows.add(1).mul(127.5).round().clamp(0, 255).byte().permute(1, 2, 0).squeeze(2)
    ImageOps.scale(Image.fromarray(pixels.numpy()), max(64 // images.shape[3], 1), Image.Resampling.NEAREST).save(path)
