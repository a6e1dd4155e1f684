"""What every kind of data provides."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from PIL import Image


class Source(Protocol):
    """A collection of images, and perhaps their labels."""

    channels: int  # 1 if every image is grey, otherwise 3
    typical_size: int  # the median of the images' shorter sides
    warnings: Sequence[str]  # what the user may not expect of the data

    @property
    def version(self) -> object:
        """A value that changes whenever the images do."""
        ...

    def __len__(self) -> int: ...

    def image(self, index: int) -> Image.Image: ...

    def labels(self, origin: str) -> np.ndarray:
        """Class indices [N] or vectors [N, D], from the data's label `file` or its `folders`."""
        ...
