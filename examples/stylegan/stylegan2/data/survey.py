"""Decodes every file once, so that a bad one stops the run now and not hours into it."""

import itertools
import os
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image
from PIL.ImageFile import ImageFile
from tqdm import tqdm

from ..errors import InputError, listing, shortened
from . import depth, pixels
from .clutter import may_be_clutter
from .tree import Entry

_NEARLY_BLACK = 16  # of 255, which is all that 12 bits reach in 16


class Survey(NamedTuple):
    """What decoding every file has shown of the data."""

    passed_over: list[int]  # the entries that are no images
    channels: int
    typical_size: int
    whites: dict[str, int]  # for each kind of image that has more than 8 bits
    warnings: list[str]


class _Facts(NamedTuple):
    """What decoding has shown of one image."""

    grey: bool
    shorter_side: int
    kind: str | None
    peak: float
    highlights: float  # as `peak`, but a few hot pixels don't count


def survey(root: Path, entries: list[Entry]) -> Survey:
    """Decode every entry, and raise an error that lists those that can't be read."""
    results: list[_Facts | str | None] = []
    with ThreadPoolExecutor() as pool, tqdm(total=len(entries), desc="Checking images", delay=1, leave=False) as bar:
        remaining = iter(entries)
        while chunk := list(itertools.islice(remaining, 256)):
            results += pool.map(_examine, chunk)
            bar.update(len(chunk))
    if faults := [result for result in results if isinstance(result, str)]:
        raise InputError(f"These images can't be read:{listing(faults)}Replace them, or move them out of {root}.")
    images = {entry: result for entry, result in zip(entries, results, strict=True) if isinstance(result, _Facts)}
    if not images:
        raise InputError(f"{root} holds no images. Give --data a folder or zip of images, IDX files, or `digits`.")
    whites = {
        kind: depth.white_for(kind, max(facts.peak for facts in images.values() if facts.kind == kind))
        for kind in sorted({facts.kind for facts in images.values() if facts.kind})
    }
    return Survey(
        passed_over=[index for index, result in enumerate(results) if result is None],
        channels=1 if all(facts.grey for facts in images.values()) else 3,
        typical_size=statistics.median_low(facts.shorter_side for facts in images.values()),
        whites=whites,
        warnings=_warnings(images, [entry for entry in entries if entry not in images], whites),
    )


def _examine(entry: Entry) -> _Facts | str | None:
    """What the image is like; or why it can't be read; or None if the file is no image."""
    suffix = os.path.splitext(entry.name)[1].lower()
    if pixels.CAMERA_RAW.fullmatch(suffix):
        return None
    is_image = suffix in pixels.EXTENSIONS
    try:
        with entry.open() as file:
            is_image = is_image or pixels.SIGNATURE.match(file.read(16)) is not None
            image = Image.open(file, formats=pixels.FORMATS)
            is_image = is_image or not suffix
            return _facts(image, file)
    except Exception as error:  # decoders raise nearly every type
        return f"{entry}: {pixels.explained(error, suffix)}" if is_image else None


def _facts(image: ImageFile, file: IO[bytes]) -> _Facts:
    """Measure an image. This reads all the pixels, because a file that was cut short has a good header."""
    side, kind = min(image.size), depth.kind_of(image)
    if kind:
        peak, highlights = map(float, np.percentile(depth.read_values(image, file)[..., :3], (100, 99)))
    else:
        image.draft(None, (1, 1))
        peak = highlights = max(band.getextrema()[1] for band in pixels.eight_bit(image).split())
    return _Facts(pixels.is_grey(image), side, kind, peak, highlights)


def _warnings(images: dict[Entry, _Facts], others: list[Entry], whites: dict[str, int]) -> list[str]:
    def some(entries: list[Entry], what: str) -> list[str]:
        more = f" and {len(entries) - 1:,} more" if len(entries) > 1 else ""
        return [f"{shortened(str(entries[0]), 200)}{more}: {what}."] if entries else []

    def is_nearly_black(facts: _Facts) -> bool:
        white = depth.white_of(facts.kind, facts.peak, whites) if facts.kind else 255
        return facts.peak > 0 and facts.highlights * 255 / white <= _NEARLY_BLACK

    warnings = []
    for kind, white in whites.items():
        if white < depth.FULL and (kind == depth.DECLARED or white > 255):
            warnings += some(
                [entry for entry, facts in images.items() if facts.kind == kind],
                f"the {kind} values all fit in {white.bit_length()} bits, so {white:,} is taken as white",
            )
    return [
        *warnings,
        *some(
            [entry for entry, facts in images.items() if is_nearly_black(facts)],
            "nearly black. If that is wrong, scale the values to fill their bit depth",
        ),
        *some(
            [entry for entry in images if may_be_clutter(entry.name)],
            "trained on, though the folder's name suggests thumbnails or trash",
        ),
        *some(
            [entry for entry in others if not entry.name.lower().endswith((".json", ".txt", ".md", ".csv"))],
            "skipped, because Pillow can't read it as an image",
        ),
    ]
