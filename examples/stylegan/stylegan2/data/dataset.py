"""Any source as images of one size, with their labels."""

import math
import os
import re
import zipfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ..config import check_setting
from ..errors import InputError
from .digits import Digits
from .files import ImageFiles
from .idx import IdxFiles, find_idx
from .pixels import explained, open_image, to_array
from .source import Source
from .tree import is_in_tree


class ImageDataset(Dataset[Tensor]):
    """The training images, as uint8 [channels, resolution, resolution]. Each is read from its file when asked for."""

    def __init__(self, source: Source, resolution: int, labels: np.ndarray | None, channels: int | None = None) -> None:
        self.source, self.resolution, self.channels = source, resolution, channels or source.channels
        self._labels = np.zeros((len(source), 0), np.float32) if labels is None else labels
        self.classes = self._labels if self._labels.ndim == 1 else None
        self.label_dim = self._labels.shape[1] if self._labels.ndim == 2 else int(self._labels.max()) + 1

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Tensor:
        return torch.from_numpy(to_array(self.source.image(index), self.resolution, self.channels))

    def would_include(self, folder: Path) -> bool:
        """Whether images that are written there become part of the data."""
        return isinstance(self.source, ImageFiles) and is_in_tree(folder, self.source.root)

    def labels(self, indices: np.ndarray) -> Tensor:
        """Return the labels of these images as [..., label_dim], one-hot for classes."""
        labels = torch.from_numpy(self._labels[indices])
        return labels if self._labels.ndim == 2 else torch.nn.functional.one_hot(labels, self.label_dim).float()


def open_dataset(
    data: str, *, resolution: int | None = None, labels: str | None = None, channels: int | None = None
) -> ImageDataset:
    """Open and check the training data. `data` is `digits` or a path; `labels` is `file`, `folders` or None.

    The resolution defaults to the power of two nearest to the images' size, up to 1024, and the channels to theirs.
    """
    if resolution is not None:
        check_setting("resolution", resolution)
    source = _open_source(data)
    resolution = resolution or 2 ** min(max(round(math.log2(source.typical_size)), 3), 10)
    return ImageDataset(source, resolution, None if labels is None else source.labels(labels), channels)


def read_image(path: Path, resolution: int, channels: int) -> Tensor:
    """One file, prepared as a training image is."""
    try:
        return torch.from_numpy(to_array(open_image(path.read_bytes(), {}), resolution, channels))
    except Exception as error:  # decoders raise nearly every type
        raise InputError(
            f"{path} can't be read: {explained(error, path.suffix.lower())}. Give an image file."
        ) from None


def _open_source(data: str) -> Source:
    if data == "digits":
        if any(not re.match(r"\.|\d{5,}-", path.name) for path in Path(data).glob("*")):  # runs may be kept there
            raise InputError(
                "`digits` names the bundled data, but there is also one here. "
                "For yours, give --data ./digits; for the bundled one, start from another folder."
            )
        return Digits()
    path = Path(os.path.expanduser(data)).absolute()
    if os.path.islink(path) and not os.path.exists(path):
        raise InputError(f"{path} is a link that leads nowhere. Give --data the folder that it should lead to.")
    if not os.path.exists(path):
        raise InputError(f"{path} does not exist. Give --data a folder or zip of images, IDX files, or `digits`.")
    if idx_files := find_idx(path) or find_idx(path / "raw"):  # where torchvision keeps them
        return IdxFiles(idx_files)
    if path.is_dir() or path.suffix.lower() == ".zip" or zipfile.is_zipfile(path):
        return ImageFiles(path)
    raise InputError(
        f"{path} is not a folder, a zip or an IDX file of images. Give --data the folder that holds the images."
    )
