"""Pictures in and out. Tensors are [C, H, W] or [N, C, H, W], from -1 to 1."""

import hashlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset

from .config import Architecture

SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}
HIDDEN = (".", "@eaDir", "__MACOSX", "$RECYCLE.BIN", "#recycle")  # Systems keep thumbnails and trash under these.


def to_tensor(picture: Image.Image, shape: Architecture) -> Tensor:
    """Return the middle square of a picture, upright and on white, at the tokenizer's size and channels."""
    picture = ImageOps.exif_transpose(picture)
    if picture.mode in ("I", "F"):
        raise ValueError("its values have no fixed range, so save it with 8 or 16 bits")
    if picture.mode.startswith("I;16"):  # `convert` would clip it to 255.
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    picture = ImageOps.fit(picture.convert("L" if shape.channels == 1 else "RGB"), (shape.size, shape.size))
    return torch.tensor(np.atleast_3d(picture)).permute(2, 0, 1) / 127.5 - 1


def to_picture(image: Tensor) -> Image.Image:
    pixels = image.float().add(1).mul(127.5).round().clamp(0, 255).byte()
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).cpu().numpy())


def read(path: Path, shape: Architecture) -> Tensor | None:
    """Return a file's picture. If it is broken, warn and return None."""
    try:
        with Image.open(path) as picture:
            picture.draft(None, (2 * shape.size, 2 * shape.size))  # A large JPEG then decodes many times faster.
            return to_tensor(picture, shape)
    except Exception as error:  # Pillow's decoders raise many kinds.
        warnings.warn(f"Skipping {path}: {error}", stacklevel=1)
        return None


def walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Yield the files under a folder. Links are followed, and no folder is visited twice."""
    seen.add(folder.resolve())
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(HIDDEN) or entry.name == "lost+found":
            continue
        if not entry.is_dir():
            yield Path(entry)
        elif Path(entry).resolve() not in seen:
            yield from walk(Path(entry), seen)


def find_pictures(folder: Path) -> list[Path]:
    """Return the pictures under a folder, and warn of its other files."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder.")
    files = list(walk(folder, set()))
    pictures = [file for file in files if file.suffix.lower() in SUFFIXES]
    others = ", ".join(sorted({file.suffix.lower() or "no suffix" for file in files} - SUFFIXES)[:8])
    if not pictures:
        found = f", only other files ({others})" if others else ""
        raise ValueError(f"{folder} has no pictures{found}. The formats are {', '.join(sorted(SUFFIXES))}.")
    if others:
        warnings.warn(f"Skipping {len(files) - len(pictures)} other files in {folder} ({others}).", stacklevel=1)
    return pictures


class Pictures(Dataset[Tensor]):
    """Files that are decoded as they are needed. The next one stands in for a broken one, so that a run goes on."""

    def __init__(self, paths: list[Path], shape: Architecture) -> None:
        self.paths, self.shape = paths, shape

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        for offset in range(len(self)):
            if (image := read(self.paths[(index + offset) % len(self)], self.shape)) is not None:
                return image
        raise ValueError("None of the training pictures can be read. The warnings above say why.")


def split_folder(folder: Path, shape: Architecture, most_held_out: int) -> tuple[Pictures, Tensor]:
    """Return the training pictures, and a tenth or less that is held out. Only the files' names decide which."""
    paths = find_pictures(folder)
    paths.sort(key=lambda path: hashlib.sha256(os.fsencode(path.relative_to(folder))).digest())
    held_out, count = [], min(most_held_out, max(len(paths) // 10, 1))
    while paths and len(held_out) < count:
        if (image := read(paths.pop(), shape)) is not None:
            held_out.append(image)
    if not held_out:
        raise ValueError(f"None of the pictures in {folder} can be read. The warnings above say why.")
    return Pictures(paths, shape), torch.stack(held_out)


def split_digits(shape: Architecture, most_held_out: int) -> tuple[Tensor, Tensor]:
    """Return the same for scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak, 1998)."""
    from sklearn.datasets import load_digits

    digits = torch.tensor(load_digits().images, dtype=torch.float32)[:, None] / 8 - 1
    digits = F.interpolate(digits, shape.size, mode="bilinear").expand(-1, shape.channels, -1, -1)
    return digits[:-most_held_out], digits[-most_held_out:]


def save_rows(rows: list[Tensor], path: Path) -> None:
    """Save batches of images as the rows of one picture, with small ones enlarged."""
    tiles = F.pad(torch.stack(rows), (1, 1, 1, 1), value=-1)  # [rows, columns, C, H, W]
    grid = tiles.permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)
    path.parent.mkdir(parents=True, exist_ok=True)
    ImageOps.scale(to_picture(grid), max(80 // tiles.shape[-1], 1), Image.Resampling.NEAREST).save(path)
