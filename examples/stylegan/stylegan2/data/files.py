"""Image files in folders and zips."""

import hashlib
import json
import os
from pathlib import Path

import numpy as np
from PIL import Image

from ..cache import cache_path, writing
from ..errors import InputError
from . import pixels
from .labels import labels_from_files, labels_from_folders
from .survey import Survey, survey
from .tree import Entry, list_tree


def _version(entries: list[Entry]) -> str:
    digest = hashlib.sha256(repr((pixels.FORMATS, Survey._fields, len(entries))).encode())
    for file in dict.fromkeys(entry.file for entry in entries):
        status = os.stat(file) if os.path.exists(file) else None
        digest.update(ascii((file, status and (status.st_size, status.st_mtime_ns))).encode())
    return digest.hexdigest()


class ImageFiles:
    """The images in a folder or a zip, as a `Source`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        entries = list_tree(root)
        self.label_files = [entry for entry in entries if entry.name.rpartition("/")[2].lower() == "dataset.json"]
        self.version = _version(entries)
        # The other ranks, and later runs, take the survey from the cache.
        cached = cache_path("survey.json", self.version)
        if not cached.exists():
            with writing(cached) as temporary:
                temporary.write_text(json.dumps(survey(root, entries)))
        found = Survey(*json.loads(cached.read_text()))
        passed_over = set(found.passed_over)
        self.entries = [entry for index, entry in enumerate(entries) if index not in passed_over]
        self.channels, self.typical_size = found.channels, found.typical_size
        self.whites, self.warnings = found.whites, found.warnings

    def __len__(self) -> int:
        return len(self.entries)

    def image(self, index: int) -> Image.Image:
        with self.entries[index].open() as file:
            return pixels.open_image(file.read(), self.whites)

    def labels(self, origin: str) -> np.ndarray:
        if origin == "folders":
            return labels_from_folders(self.entries)
        if not self.label_files:
            raise InputError(
                f"--cond needs labels, and {self.root} has no dataset.json. "
                "Add one, or add --labels folders to make each subfolder a class."
            )
        return labels_from_files(self.entries, self.label_files)
