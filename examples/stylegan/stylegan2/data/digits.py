"""The 1,797 handwritten digits of Alpaydin and Kaynak (UCI, 1998) that come with scikit-learn."""

import numpy as np
from PIL import Image

from ..errors import InputError


class Digits:
    """The digits as a `Source`."""

    channels = 1
    typical_size = 16  # they are 8 x 8, which is hard to read
    version = "digits"
    warnings = ()

    def __init__(self) -> None:
        from sklearn.datasets import load_digits

        digits = load_digits()
        self.pixels = (digits.images * (255 / 16)).round().astype(np.uint8)
        self.classes = digits.target.astype(np.int64)

    def __len__(self) -> int:
        return len(self.pixels)

    def image(self, index: int) -> Image.Image:
        return Image.fromarray(self.pixels[index])

    def labels(self, origin: str) -> np.ndarray:
        if origin != "file":
            raise InputError("The digits have labels of their own and no folders. Leave out --labels.")
        return self.classes
