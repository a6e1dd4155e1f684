"""Images of more than 8 bits, and which of their values is white.

Cameras and scanners put 10, 12 or 14 bits into 16 without saying so. One image can't tell that from a dark scene, so
white is chosen for all the images of a kind together.
"""

import re
import sys
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps
from PIL.ImageFile import ImageFile

FULL = 65535
DECLARED, UNDECLARED = "16-bit", "float and 32-bit"
_WHITES = (255, 1023, 4095, 16383, FULL)
_DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")


def kind_of(image: ImageFile) -> str | None:
    """Return the kind of an image's deep values, or None if it has 8 bits. Ask before it is loaded."""
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        return UNDECLARED
    return DECLARED if image.mode[0] == "I" or (image.tile and _DEEP_COLOUR.fullmatch(_layout(image.tile[0]))) else None


def white_for(kind: str, peak: float) -> int:
    """The top of the fewest bits that hold `peak`. Resampling makes floats overshoot, so they get some room."""
    if kind == UNDECLARED and peak < 2 * 255:
        return 1 if peak < 2 else 255
    return next((white for white in _WHITES if peak <= white), FULL)


def white_of(kind: str, peak: float, whites: Mapping[str, int]) -> int:
    """Return one image's value for white: what `whites` has for its kind, or else its own.

    For floats up to 1, that is 1.
    """
    own = white_for(kind, peak)
    return own if own == 1 else whites.get(kind, own)


def read_values(image: ImageFile, file: IO[bytes]) -> np.ndarray:
    """Return an image's values, upright, as float32 [H, W, channels]. `image` was opened from `file`."""
    values = _upright(image)
    if image.mode.startswith("RGB"):
        # Pillow keeps the high byte of 16-bit colour. Told the opposite byte order, it keeps the low one.
        again = Image.open(file, formats=[str(image.format)])
        again.tile = [_swapped(tile) for tile in again.tile]
        values = values * 256 + _upright(again)
    if values.min() < -0.01 * white_for(UNDECLARED, values.max()) or values.max() >= 2 * FULL:
        raise ValueError(f"its values run from {values.min():g} to {values.max():g}; scale them to 8 or 16 bits")
    return values


def to_image(values: np.ndarray, white: float) -> Image.Image:
    pixels = (values * (255 / white)).round().clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _upright(image: Image.Image) -> np.ndarray:
    return np.atleast_3d(np.nan_to_num(np.asarray(ImageOps.exif_transpose(image), dtype=np.float32)))


def _layout(tile: Any) -> str:
    """What Pillow calls the raw mode."""
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _swapped(tile: Any) -> Any:
    layout = _layout(tile)
    little = layout[-1] == "L" or (layout[-1] == "N" and sys.byteorder == "little")
    layout = layout[:-1] + ("B" if little else "L")
    return tile._replace(args=(layout, *tile.args[1:]) if isinstance(tile.args, tuple) else layout)
