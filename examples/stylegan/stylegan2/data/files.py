"""Image files in folders and zips."""

import hashlib
import io
import itertools
import json
import os
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from tqdm import tqdm

from ..cache import cache_path, writing
from ..errors import InputError, listing
from . import pixels
from .labels import labels_from_files, labels_from_folders
from .tree import Entry, list_tree


class _Facts(NamedTuple):
    grey: bool
    shorter_side: int


def _examine(entry: Entry) -> _Facts | str | None:
    """What the image is like; or why it can't be read; or None if the file is no image."""
    suffix = os.path.splitext(entry.name)[1].lower()
    recognised = suffix in pixels.EXTENSIONS
    try:
        with entry.open() as file, Image.open(file, formats=pixels.FORMATS) as image:
            side = min(image.size)
            image.draft(None, (1, 1))
            image.load()  # a file that was cut short has a good header
            pixels.eight_bit(image)
            return _Facts(pixels.is_grey(image), side)
    except Exception as error:  # decoders raise nearly every type
        if not recognised:
            return None
        if not isinstance(error, Image.UnidentifiedImageError):
            return f"{entry}: {error}"
        if suffix in (".heic", ".heif"):
            return f"{entry}: this format needs `pip install pillow-heif`"
        return f"{entry}: not in a format that Pillow reads"


def _survey(root: Path, entries: list[Entry]) -> dict[str, Any]:
    """Decodes every file once, so that a bad one stops the run now and not hours into it."""
    results: list[_Facts | str | None] = []
    with ThreadPoolExecutor() as pool, tqdm(total=len(entries), desc="Checking images", delay=1, leave=False) as bar:
        remaining = iter(entries)
        while chunk := list(itertools.islice(remaining, 256)):
            results += pool.map(_examine, chunk)
            bar.update(len(chunk))
    if faults := [result for result in results if isinstance(result, str)]:
        raise InputError(f"These images can't be read:{listing(faults)}Replace them, or move them out of {root}.")
    facts = [result for result in results if isinstance(result, _Facts)]
    if not facts:
        raise InputError(f"{root} holds no images. Give --data a folder or zip of images, IDX files, or `digits`.")
    return {
        "passed_over": [index for index, result in enumerate(results) if result is None],
        "channels": 1 if all(fact.grey for fact in facts) else 3,
        "typical_size": statistics.median_low(fact.shorter_side for fact in facts),
    }


def _version(entries: list[Entry]) -> str:
    digest = hashlib.sha256(repr(pixels.FORMATS).encode())
    for file in dict.fromkeys(entry.file for entry in entries):
        status = os.stat(file) if os.path.exists(file) else None
        digest.update(ascii((file, status and (status.st_size, status.st_mtime_ns))).encode())
    return digest.hexdigest()


class ImageFiles:
    def __init__(self, root: Path) -> None:
        self.root = root
        entries = list_tree(root)
        self.label_files = [entry for entry in entries if entry.name.rpartition("/")[2].lower() == "dataset.json"]
        self.version = _version(entries)
        # The other ranks, and later runs, take the survey from the cache.
        cached = cache_path("survey.json", self.version)
        if not cached.exists():
            with writing(cached) as temporary:
                temporary.write_text(json.dumps(_survey(root, entries)))
        survey = json.loads(cached.read_text())
        passed_over = set(survey["passed_over"])
        self.entries = [entry for index, entry in enumerate(entries) if index not in passed_over]
        self.channels: int = survey["channels"]
        self.typical_size: int = survey["typical_size"]

    def __len__(self) -> int:
        return len(self.entries)

    def image(self, index: int) -> Image.Image:
        with self.entries[index].open() as file:
            return Image.open(io.BytesIO(file.read()), formats=pixels.FORMATS)

    def labels(self, origin: str) -> np.ndarray:
        if origin == "folders":
            return labels_from_folders(self.entries)
        if not self.label_files:
            raise InputError(
                f"--cond needs labels, and {self.root} has no dataset.json. "
                "Add one, or add --labels folders to make each subfolder a class."
            )
        return labels_from_files(self.entries, self.label_files)
