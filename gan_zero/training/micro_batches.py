"""Splitting a batch for `micro_batches`: its tensors, and with them each list that has an item for each sample."""

import functools
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
from torch import Tensor, nn

from gan_zero.schedule import Phase, ScheduleError
from gan_zero.schedule.errors import fault
from gan_zero.training.nested import LOOK_INSIDE, is_collection, replace


def micro_batches(phase: Phase, batch: Any) -> Iterator[tuple[Any, float]]:
    """Yield the parts of the batch, each with its share of the samples."""
    if phase.micro_batches == 1:
        yield batch, 1.0
        return
    sizes = _rows(batch, in_objects=False)
    if len(sizes) != 1:
        found = f"its tensors have {sorted(sizes)} rows" if sizes else "it holds no tensor"
        raise _refusal(phase, found, "Give every tensor one row for each sample")
    size = sizes.pop()
    count, start = min(phase.micro_batches, size), 0
    for index in range(count):
        rows = slice(start, start := start + size // count + (index < size % count))
        part = batch if count == 1 else replace(batch, functools.partial(_cut, phase, size, rows))
        yield part, (rows.stop - rows.start) / size


def _cut(phase: Phase, size: int, rows: slice, value: Any) -> Any:
    """Return these rows of a value that has one for each of the batch's `size` samples."""
    if isinstance(value, Tensor | np.ndarray):
        return value[rows] if value.shape[:1] == (size,) else value
    if not is_collection(value):
        # It is not split, as it may have recorded the size of what it holds, as a distribution does.
        is_long = isinstance(value, Sized) and not isinstance(value, nn.Module) and len(value) == size
        if is_long or size in _rows(value, in_objects=True):
            problem = f"it can't split the samples inside its {type(value).__name__}"
            raise _refusal(phase, problem, "Put them in a list, a tuple, a dict or a dataclass")
        return value
    if not _is_list(value, size) or _rows(value, in_objects=False):
        return LOOK_INSIDE
    if all(_is_list(item, size) for item in value):
        problem = f"it has {size} lists of {size} items, and either the lists or their items may be the samples"
        raise _refusal(phase, problem, "Put the lists in a dict or a tensor")
    return value[rows]


def _is_list(value: Any, length: int) -> bool:
    """Return whether it is a list or a plain tuple of this length. A named tuple's items are no samples."""
    return (isinstance(value, list) or type(value) is tuple) and len(value) == length


def _rows(batch: Any, *, in_objects: bool) -> set[int]:
    """Return the lengths of the tensors in a batch's collections, and if asked in its other objects."""
    sizes: set[int] = set()

    def note(value: Any) -> Any:
        if isinstance(value, Tensor):
            sizes.update(value.shape[:1])
        return LOOK_INSIDE if in_objects or is_collection(value) else value

    replace(batch, note)
    return sizes


def _refusal(phase: Phase, problem: str, fix: str) -> ScheduleError:
    return fault(
        phase.where,
        f'phase "{phase.name}" splits the batch along dimension 0, but {problem}.',
        f"{fix}, or use `accumulate` and smaller batches in place of `micro_batches`.",
    )
