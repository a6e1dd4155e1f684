"""Labels for image files: from `dataset.json`, or from the folders that hold them."""

import json
import math
import posixpath
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import Any

import numpy as np

from ..errors import InputError, listing, shown
from .tree import Entry

Label = int | str | tuple[float, ...]

MAX_CLASSES = 100_000
# The networks square a label in float32, which ends at 3e38. Its smallest number is 1e-45.
_LARGEST, _SMALLEST = 1e15, 1e-38
VECTOR_RANGE = "Keep its numbers between -1e15 and 1e15, and not all of them so small that float32 rounds them to 0."
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_NUMBER = re.compile(r"\s*[-+]?\d+(\.\d*)?([eE][-+]?\d+)?\s*")
_SHAPE = 'Write it as {"labels": [["folder/image.png", 0], ...]}.'


def labels_from_folders(images: list[Entry]) -> np.ndarray:
    """Return each image's class.

    Each folder at the first level that has several is a class, numbered in sorted order.

    In `train/cats` and `val/cats`, the class is the cats.
    """
    folders = [image.name.split("/")[:-1] for image in images]
    level = len(posixpath.commonprefix(folders))
    if all(len(folder) > level + 1 and folder[level].lower() in _SPLITS for folder in folders):
        level += 1
    if loose := [str(image) for image, folder in zip(images, folders, strict=True) if len(folder) == level]:
        raise InputError(f"These images are in no class's folder:{listing(loose)}Keep one subfolder for each class.")
    names = [folder[level] for folder in folders]
    numbered = all(name.isdecimal() for name in names)
    return _numbered([Decimal(name) for name in names] if numbered else names)


def _numbered(names: Sequence[Any]) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(sorted(set(names)))}
    return np.array([numbers[name] for name in names], np.int64)


def fits_float32(vector: Sequence[float]) -> bool:
    return all(abs(x) <= _LARGEST for x in vector) and not 0 < max(map(abs, vector)) < _SMALLEST


def labels_from_files(images: list[Entry], label_files: list[Entry]) -> np.ndarray:
    """Return each image's label from `dataset.json`.

    Whole numbers are classes, names are classes in sorted order, and lists are vectors.
    """
    known: dict[str, Label] = {}
    given = [(file, path, value) for file in label_files for path, value in _pairs(file) if value not in (None, "")]
    # "911" is a name beside "Cayenne", and a number beside "912".
    quoted_numbers = all(_NUMBER.fullmatch(value) for _, _, value in given if isinstance(value, str))
    for file, path, value in given:
        name = _canonical(posixpath.join(posixpath.dirname(file.name), path))
        label = _label(float(value) if isinstance(value, str) and quoted_numbers else value, file, path)
        if known.setdefault(name, label) != label:
            raise InputError(
                f"{file} gives {shown(path)} two labels, {shown(known[name])} and {shown(label)}. Keep one."
            )
    if missing := [str(image) for image in images if _canonical(image.name) not in known]:
        raise InputError(
            f"These images have no label in {label_files[0]}:{listing(missing)}"
            "Add their paths to it, relative to its folder, or train without --cond."
        )
    labels = [known[_canonical(image.name)] for image in images]
    for image, label in zip(images, labels, strict=True):
        if _kind(label) != _kind(labels[0]):
            raise InputError(
                f"The label of {image} is {_kind(label)} ({shown(label)}), "
                f"but that of {images[0]} is {_kind(labels[0])}. Use one kind throughout."
            )
    if isinstance(labels[0], str):
        return _classes_by_name([str(label) for label in labels], label_files[0])
    return np.array(labels, dtype=np.int64 if isinstance(labels[0], int) else np.float32)


def _pairs(file: Entry) -> list[Any]:
    try:
        with file.open() as stream:
            content = stream.read()
    except Exception as error:  # a damaged zip raises nearly every type
        reason = getattr(error, "strerror", error)
        raise InputError(f"{file} can't be read: {reason}. Replace it, or train without --cond.") from None
    try:
        document = json.loads(content, parse_int=_whole_number, object_pairs_hook=partial(_without_repeats, file))
    except RecursionError:
        raise InputError(f"{file} is nested too deeply. {_SHAPE}") from None
    except UnicodeDecodeError:
        raise InputError(f"{file} is not in UTF-8. Save it again with that encoding.") from None
    except json.JSONDecodeError as error:
        found = repr(error.doc[error.pos :][:20]) if error.doc[error.pos :].strip() else "the end of the file"
        raise InputError(
            f"{file}, line {error.lineno}: {error.msg}, but found {found}. "
            f"JSON allows no comments, code fences or trailing commas. {_SHAPE}"
        ) from None
    if not isinstance(document, dict) or "labels" not in document:
        raise InputError(f'{file} has no "labels". {_SHAPE}')
    pairs = document["labels"]
    if pairs is None:
        raise InputError(f'{file} has "labels": null. Fill them in, or train without --cond.')
    if isinstance(pairs, dict):
        return list(pairs.items())
    for pair in pairs if isinstance(pairs, list) else [pairs]:
        if not (isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise InputError(f"{file}: {shown(pair)} is not a path and a label. {_SHAPE}")
    return pairs


def _whole_number(digits: str) -> int | float:
    """Parse an integer, as a float if it is very long. Python's own error would not say whose label it is."""
    return int(digits) if len(digits) < 20 else float(digits)


def _without_repeats(file: Entry, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if mapping.setdefault(key, value) is not value and mapping[key] != value:
            raise InputError(f"{file} has the key {shown(key)} twice. Keep one.")
    return mapping


def _canonical(path: str) -> str:
    """Return a path in one spelling.

    Windows writes backslashes, macOS splits accents from their letters, and an ASCII locale escapes them.
    """
    with suppress(UnicodeEncodeError):  # half a surrogate pair, which is in no file's name
        path = path.encode(errors="surrogateescape").decode(errors="replace")
    return unicodedata.normalize("NFC", posixpath.normpath(path.strip().replace("\\", "/")))


def _label(value: Any, file: Entry, path: str) -> Label:
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.strip())
    if isinstance(value, int | float) and 0 <= value < MAX_CLASSES and value == int(value):
        return int(value)
    if isinstance(value, list) and value and all(isinstance(x, int | float) for x in value):
        if fits_float32(value):
            return tuple(value)
        raise InputError(f"{file}: the label of {shown(path)} is {shown(value)}. {VECTOR_RANGE}")
    raise InputError(
        f"{file}: the label of {shown(path)} is {'too large' if value == math.inf else shown(value)}. "
        f"Use a whole number from 0 to {MAX_CLASSES - 1}, a class name, or a list of numbers."
    )


def _kind(label: Label) -> str:
    if isinstance(label, tuple):
        return f"a list of {len(label)}"
    return "a number" if isinstance(label, int) else "a name"


def _classes_by_name(names: list[str], file: Entry) -> np.ndarray:
    seen: dict[str, str] = {}
    for name in sorted(set(names)):
        if (other := seen.setdefault(re.sub(r"\s+", " ", name.casefold()), name)) != name:
            raise InputError(
                f"{file} has the classes {shown(other)} and {shown(name)}. Spell them alike, or rename one."
            )
    return _numbered(names)
