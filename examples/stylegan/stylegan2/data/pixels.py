"""From any image that Pillow can open to a square array of bytes."""

from contextlib import suppress

import numpy as np
from PIL import Image, ImageOps

with suppress(ImportError):
    from pillow_heif import register_heif_opener

    register_heif_opener()

# Pillow recognises these, but they are documents, videos and scientific containers.
_NOT_PICTURES = {"BUFR", "EPS", "FLI", "GRIB", "HDF5", "IPTC", "MPEG", "PDF", "WMF"}
FORMATS = [
    name
    for name in dict.fromkeys(Image.registered_extensions().values())
    if name in Image.OPEN and name not in _NOT_PICTURES
]
# Pictures that Pillow needs a plug-in for are listed too, so that they are reported and not passed over.
EXTENSIONS = {suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS} | {
    ".avif",
    ".heic",
    ".heif",
    ".jxl",
}


def is_grey(image: Image.Image) -> bool:
    if image.mode in ("P", "PA"):
        palette = image.getpalette() or []
        return palette[0::3] == palette[1::3] == palette[2::3]
    return Image.getmodebase(image.mode) == "L" or image.mode.startswith("I;16")


def eight_bit(image: Image.Image) -> Image.Image:
    """Upright, in mode L or RGB, with white behind anything transparent."""
    undeclared = image.mode == "F" or (image.mode == "I" and image.format == "TIFF")  # no value stands for white
    if image.getexif():
        image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":
        # Pillow's own conversion clips at 255, which would turn a 16-bit image white.
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = next((top for top in (1, 255) if values.max() < 2 * top), 65535) if undeclared else 65535
        if values.min() < -0.01 * white or values.max() >= 2 * white:
            raise ValueError(f"its values run from {values.min():g} to {values.max():g}; scale them to 8 or 16 bits")
        return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def to_array(image: Image.Image, resolution: int, channels: int) -> np.ndarray:
    """The central square, resized, as [channels, resolution, resolution]."""
    # A large JPEG decodes several times faster at a fraction of its size; twice the target keeps the quality.
    image.draft(None, (2 * resolution, 2 * resolution))
    image = eight_bit(image).convert("L" if channels == 1 else "RGB")
    if image.size != (resolution, resolution):
        image = ImageOps.fit(image, (resolution, resolution), Image.Resampling.LANCZOS)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).copy()
