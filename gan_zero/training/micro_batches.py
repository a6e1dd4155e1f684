"""Splitting a batch for `micro_batches`: its tensors, and with them each list that has an item for each sample."""

import functools
from collections.abc import Iterator, Sequence, Sized
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor, nn

from gan_zero.schedule import Phase, ScheduleError
from gan_zero.schedule.errors import fault
from gan_zero.training.nested import LOOK_INSIDE, contents, is_collection, replace

Place = tuple[Any, ...]  # The keys that lead from a batch to a value in it.


class Splitter:
    """Splits a phase's batches.

    A list or an array may have an item for each sample, or be a constant such as `(height, width)`. If a batch happens
    to be as long as a constant, the earlier batches tell which it is, by its place in them.
    """

    def __init__(self, phase: Phase) -> None:
        self._phase = phase
        self._is_cut: dict[Place, bool] = {}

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
        lists = set(self._lists_of_samples(batch, size, (), ())) if count > 1 else set()
        for index in range(count):
            rows = slice(start, start := start + size // count + (index < size % count))
            part = batch if count == 1 else replace(batch, functools.partial(self._cut, size, lists, rows))
            yield part, (rows.stop - rows.start) / size

    def _cut(self, size: int, lists: set[int], rows: slice, value: Any) -> Any:
        """Return these rows of a tensor, or of a value whose `id` is in `lists`. The batch has `size` samples."""
        if id(value) in lists or (isinstance(value, Tensor) and value.dim()):
            return value[rows]
        if is_collection(value):
            return LOOK_INSIDE
        if not isinstance(value, Tensor | np.ndarray):
            # It is not split, as it may have recorded the size of what it holds, as a distribution does.
            is_long = isinstance(value, Sized) and not isinstance(value, nn.Module) and len(value) == size
            if is_long or size in _rows(value, in_objects=True):
                problem = f"it can't split the samples inside its {type(value).__name__}"
                raise self._refusal(problem, "Put them in a list, a tuple, a dict or a dataclass")
        return value

    def _lists_of_samples(self, value: Any, size: int, place: Place, outer: tuple[int, ...]) -> Iterator[int]:
        """Yield the `id` of each list or array in a value that has an item for each sample. `outer` hold the value."""
        if _may_be_samples(value) and self._are_samples(value, size, place):
            yield id(value)
        elif is_collection(value) and id(value) not in outer:
            for key, item in contents(value):
                yield from self._lists_of_samples(item, size, (*place, key), (*outer, id(value)))

    def _are_samples(self, items: Sequence[Any], size: int, place: Place) -> bool:
        """Return whether there is an item for each sample. Raises if that is unclear, or earlier cuts were wrong."""
        was_cut, name = self._is_cut.get(place), "batch" + "".join(f"[{key!r}]" for key in place)
        if was_cut and len(items) != size:
            problem = f"{name} has {len(items)} items for {size} samples, so it was wrong to cut it in earlier batches"
            raise self._refusal(problem, "Put a constant's items in a dict")
        if (
            was_cut is None
            and len(items) == size == 2
            and _is_list(items)
            and all(isinstance(n, Number) for n in items)
        ):
            problem = f"its {items} may have a number for each of the {size} samples, or be the same for all"
            raise self._refusal(problem, "Put the samples' numbers in a tensor, or a constant in a dict")
        is_cut = self._is_cut.setdefault(place, len(items) == size)
        if is_cut and all(_is_list(item) and len(item) == size for item in items):
            problem = f"it has {size} lists of {size} items, and either the lists or their items may be the samples"
            raise self._refusal(problem, "Put the lists in a dict or a tensor")
        return is_cut

    def _refusal(self, problem: str, fix: str) -> ScheduleError:
        return fault(
            self._phase.where,
            f'phase "{self._phase.name}" splits the batch along dimension 0, but {problem}.',
            f"{fix}, or use `accumulate` and smaller batches in place of `micro_batches`.",
        )


def _is_list(value: Any) -> bool:
    """Return whether it is a list or a plain tuple. A named tuple's items are no samples."""
    return isinstance(value, list) or type(value) is tuple


def _may_be_samples(value: Any) -> bool:
    """Return whether it is an array, or a list without tensors. An empty one says nothing about its place."""
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and len(value) > 0
    return _is_list(value) and len(value) > 0 and not _rows(value, in_objects=False)


def _rows(batch: Any, *, in_objects: bool) -> set[int]:
    """Return the lengths of the tensors in a batch's collections, and if asked in its other objects."""
    sizes: set[int] = set()

    def note(value: Any) -> Any:
        if isinstance(value, Tensor):
            sizes.update(value.shape[:1])
        return LOOK_INSIDE if in_objects or is_collection(value) else value

    replace(batch, note)
    return sizes
