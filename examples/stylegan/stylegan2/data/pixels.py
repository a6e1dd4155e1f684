"""From any image that Pillow can open to a square array of bytes."""

import io
import re
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
from PIL import Image, ImageOps

from . import depth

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
# Pillow takes these for TIFFs, and reads their thumbnails.
CAMERA_RAW = re.compile(r"\.(3fr|arw|cr[23]|dcr|dng|erf|iiq|kdc|mef|mos|nef|nrw|orf|pef|raf|rw2|sr[2w])")
# How the common formats begin. Pillow doesn't recognise a file whose header is damaged, nor one that needs a plug-in.
SIGNATURE = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II[*+]\0|MM\0[*+]|RIFF....WEBP|BM....\0\0\0\0|qoif|8BPS"
    rb"|....(ftyp(avi[fs]|hei[cx]|mif1)|jP  |JXL )",
    re.DOTALL,
)


def open_image(content: bytes, whites: Mapping[str, int]) -> Image.Image:
    """Open an image with 8 bits for each channel. One that has them already is not decoded yet."""
    file = io.BytesIO(content)
    image = Image.open(file, formats=FORMATS)
    kind = depth.kind_of(image)
    if kind is None or (image.mode.startswith("RGB") and whites.get(kind) == depth.FULL):
        return image
    # Pillow's own conversion clips at 255, which would turn a 16-bit image white.
    values = depth.read_values(image, file)
    return depth.to_image(values, depth.white_of(kind, values[..., :3].max(), whites))


def explained(error: Exception, suffix: str) -> str:
    """Why a file with this extension can't be read."""
    if not isinstance(error, Image.UnidentifiedImageError):
        return getattr(error, "strerror", None) or str(error)
    if suffix in (".heic", ".heif"):
        return "this format needs `pip install pillow-heif`"
    return "damaged, or not in a format that Pillow reads"


def is_grey(image: Image.Image) -> bool:
    if image.mode in ("P", "PA"):
        palette = image.getpalette() or []
        return palette[0::3] == palette[1::3] == palette[2::3]
    return Image.getmodebase(image.mode) == "L" or image.mode.startswith("I;16")


def eight_bit(image: Image.Image) -> Image.Image:
    """Return the image upright, in mode L or RGB, with white behind anything transparent."""
    if image.getexif():
        image = ImageOps.exif_transpose(image)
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
