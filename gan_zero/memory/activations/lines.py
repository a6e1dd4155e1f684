"""Naming the line of the user's code that is running, or that raised an error."""

import linecache
import os
import sysconfig
import traceback
from pathlib import Path

import torch

_OURS = tuple(str(path) + os.sep for path in (Path(__file__).parents[2], Path(torch.__file__).parent))
_INSTALLED = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), sysconfig.get_path("scripts"))


def users_line(error: BaseException | None = None) -> str | None:
    """Return the innermost line that is the user's, as "train.py, line 3: `code`", or failing that a library's."""
    frames = reversed(list(traceback.walk_tb(error.__traceback__))) if error else traceback.walk_stack(None)
    places: list[tuple[str, int]] = []
    for frame, number in frames:
        if (file := frame.f_code.co_filename) == str(Path(__file__).with_name("dry_run.py")) and places:
            break  # What lies beyond it has called the plan.
        if not file.startswith((*_OURS, "<", sysconfig.get_path("stdlib") + os.sep + "contextlib")):
            places.append((file, number))
    for file, number in sorted(places, key=lambda place: place[0].startswith(_INSTALLED)):
        shown = os.path.relpath(file) if Path(file).is_relative_to(Path.cwd()) else file
        return f"{shown}, line {number}: `{linecache.getline(file, number).strip()}`"
    return None
