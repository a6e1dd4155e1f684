"""IDX files, the format of MNIST and Fashion-MNIST."""

import bisect
import gzip
import itertools
import math
import re
import shutil
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..cache import cache_path, file_version, writing
from ..errors import InputError

_IMAGES = re.compile(r"idx3([-._]ubyte)?(\.gz)?$", re.IGNORECASE)
_UNSIGNED_BYTES = b"\x00\x00\x08"


def find_idx(path: Path) -> list[Path]:
    """The IDX image files that `path` is or directly holds. One that is there unpacked too counts once."""
    candidates = sorted(path.iterdir()) if path.is_dir() else [path]
    found: dict[str, Path] = {}
    for file in candidates:
        if file.is_file() and _IMAGES.search(file.name) and not file.name.startswith("."):
            found.setdefault(_plain_name(file), file)
    return list(found.values())


def _plain_name(path: Path) -> str:
    return re.sub("[._]", "-", path.name.lower().removesuffix(".gz"))


def _unpacked(path: Path) -> Path:
    """Return the path of the unpacked file. A gzip stream can't be read at random, so it is unpacked into the cache."""
    with path.open("rb") as file:
        if file.read(2) != b"\x1f\x8b":
            return path
    target = cache_path("unpacked.idx", file_version(path))
    if not target.exists():
        with writing(target) as temporary, gzip.open(path) as packed, temporary.open("wb") as out:
            try:
                shutil.copyfileobj(packed, out)
            except (EOFError, gzip.BadGzipFile, zlib.error) as error:
                raise InputError(f"{path} is damaged ({error}). Download it again.") from None
    return target


def _mapped(path: Path, dimensions: int) -> np.ndarray:
    unpacked = _unpacked(path)
    start = 4 + 4 * dimensions
    with unpacked.open("rb") as file:
        header = file.read(start)
    if len(header) < start or header[:4] != _UNSIGNED_BYTES + bytes([dimensions]):
        raise InputError(f"{path} is not an IDX file of bytes in {dimensions} dimensions. Download it again.")
    shape = struct.unpack(f">{dimensions}I", header[4:])
    if not 0 < math.prod(shape) <= unpacked.stat().st_size - start:
        raise InputError(f"{path} is empty or cut short: its header promises {shape}. Download it again.")
    return np.memmap(unpacked, np.uint8, "r", start, shape)


class IdxFiles:
    """The images of IDX files, as a `Source`."""

    channels = 1
    warnings = ()

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths
        self.arrays = [_mapped(path, 3) for path in paths]
        self.starts = [0, *itertools.accumulate(len(array) for array in self.arrays)]
        self.typical_size = min(self.arrays[0].shape[1:])
        self.version = [file_version(path) for path in paths]

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned loader process maps the files again; pickling the maps would copy every image.
        return IdxFiles, (self.paths,)

    def __len__(self) -> int:
        return self.starts[-1]

    def image(self, index: int) -> Image.Image:
        file = bisect.bisect_right(self.starts, index) - 1
        return Image.fromarray(np.asarray(self.arrays[file][index - self.starts[file]]))

    def labels(self, origin: str) -> np.ndarray:
        if origin != "file":
            raise InputError("IDX files keep their labels in a second file, not in folders. Leave out --labels.")
        parts = []
        for path, images in zip(self.paths, self.arrays, strict=True):
            wanted = _plain_name(path).replace("images", "labels").replace("idx3", "idx1")
            matches = [file for file in sorted(path.parent.iterdir()) if _plain_name(file) == wanted and file.is_file()]
            if not matches:
                raise InputError(f"{path} has no labels. Put {wanted} beside it, or train without --cond.")
            parts.append(_mapped(matches[0], 1))
            if len(parts[-1]) != len(images):
                raise InputError(
                    f"{matches[0]} has {len(parts[-1])} labels for the {len(images)} images of {path.name}. "
                    "Use the pair that belongs together."
                )
        return np.concatenate(parts).astype(np.int64)
