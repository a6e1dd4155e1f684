"""Splitting a batch for `micro_batches`: its tensors, and with them each list that has an item for each sample."""

import functools
from collections.abc import Iterator, Sequence, Sized
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor, nn

from gan_zero.schedule import Phase, ScheduleError
from gan_zero.schedule.errors import fault
from gan_zero.training.nested import LOOK_INSIDE, is_collection, replace


class Splitter:
    """Splits a phase's batches.

    A list of numbers may have one for each sample, or be a constant such as `(height, width)`. If a batch happens to
    be as long as such a list, the earlier batches tell which it is.
    """

    def __init__(self, phase: Phase) -> None:
        self._phase = phase
        self._constant_lengths: set[int] = set()
        self._has_cut_numbers = False

    def split(self, batch: Any) -> Iterator[tuple[Any, float]]:
        """Yield the parts of the batch, each with its share of the samples."""
        if self._phase.micro_batches == 1:
            yield batch, 1.0
            return
        sizes = _rows(batch, in_objects=False)
        if len(sizes) != 1:
            found = f"its tensors have {sorted(sizes)} rows" if sizes else "it holds no tensor"
            raise self._refusal(found, "Give every tensor one row for each sample")
        size = sizes.pop()
        count, start = min(self._phase.micro_batches, size), 0
        for index in range(count):
            rows = slice(start, start := start + size // count + (index < size % count))
            part = batch if count == 1 else replace(batch, functools.partial(self._cut, size, rows))
            yield part, (rows.stop - rows.start) / size

    def _cut(self, size: int, rows: slice, value: Any) -> Any:
        """Return these rows of a value that has one for each of the batch's `size` samples."""
        if isinstance(value, Tensor | np.ndarray):
            return value[rows] if value.shape[:1] == (size,) else value
        if not is_collection(value):
            # It is not split, as it may have recorded the size of what it holds, as a distribution does.
            is_long = isinstance(value, Sized) and not isinstance(value, nn.Module) and len(value) == size
            if is_long or size in _rows(value, in_objects=True):
                problem = f"it can't split the samples inside its {type(value).__name__}"
                raise self._refusal(problem, "Put them in a list, a tuple, a dict or a dataclass")
            return value
        if not _is_list(value) or _rows(value, in_objects=False):
            return LOOK_INSIDE
        if all(isinstance(item, Number) for item in value):
            return value[rows] if self._are_samples(value, size) else LOOK_INSIDE
        if len(value) != size:
            return LOOK_INSIDE
        if all(_is_list(item) and len(item) == size for item in value):
            problem = f"it has {size} lists of {size} items, and either the lists or their items may be the samples"
            raise self._refusal(problem, "Put the lists in a dict or a tensor")
        return value[rows]

    def _are_samples(self, numbers: Sequence[Number], size: int) -> bool:
        """Return whether a list has one number for each sample. Raises if it may as well be a constant."""
        if len(numbers) != size:
            self._constant_lengths.add(len(numbers))
            return False
        was_constant = size in self._constant_lengths
        if was_constant and not self._has_cut_numbers:
            return False
        if was_constant or (size == 2 and not self._has_cut_numbers):
            problem = f"its {numbers} may have a number for each of the {size} samples, or be the same for all"
            raise self._refusal(problem, "Put the samples' numbers in a tensor, or a constant in a dict")
        self._has_cut_numbers = True
        return True

    def _refusal(self, problem: str, fix: str) -> ScheduleError:
        return fault(
            self._phase.where,
            f'phase "{self._phase.name}" splits the batch along dimension 0, but {problem}.',
            f"{fix}, or use `accumulate` and smaller batches in place of `micro_batches`.",
        )


def _is_list(value: Any) -> bool:
    """Return whether it is a list or a plain tuple. A named tuple's items are no samples."""
    return isinstance(value, list) or type(value) is tuple


def _rows(batch: Any, *, in_objects: bool) -> set[int]:
    """Return the lengths of the tensors in a batch's collections, and if asked in its other objects."""
    sizes: set[int] = set()

    def note(value: Any) -> Any:
        if isinstance(value, Tensor):
            sizes.update(value.shape[:1])
        return LOOK_INSIDE if in_objects or is_collection(value) else value

    replace(batch, note)
    return sizes
