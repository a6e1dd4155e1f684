"""Looking into one data loader: its samplers, its generators, and how far it can be moved on."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

# Where Lightning's `DistributedSamplerWrapper` keeps the sampler. A loop without Lightning may use that wrapper too.
WRAPPED_SAMPLER = "_sampler"


def is_stateful(loader: Any) -> bool:
    """Whether it has `state_dict` and `load_state_dict`."""
    return callable(getattr(loader, "state_dict", None)) and callable(getattr(loader, "load_state_dict", None))


def is_indexed(loader: Any) -> bool:
    """Whether it is a `DataLoader` of a map-style dataset."""
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def samplers(loader: Any) -> Iterator[Any]:
    """Yield the loader's samplers, from the outermost down to one that Lightning has wrapped to distribute it."""
    sampler = _first(getattr(loader, "batch_sampler", None), getattr(loader, "sampler", None))
    while sampler is not None:
        yield sampler
        wrapped = getattr(getattr(sampler, "dataset", None), WRAPPED_SAMPLER, None)
        sampler = _first(getattr(sampler, "sampler", None), wrapped)


def describe(loader: Any) -> list[Any]:
    """Return what must be the same for a saved position to mean the same samples."""
    try:
        length = len(loader)
    except (TypeError, NotImplementedError):
        length = None
    if not is_stateful(loader):
        return [length]
    return [length, getattr(loader, "batch_size", None), getattr(loader, "num_workers", None)]


def generators(loader: Any) -> list[torch.Generator]:
    """Return the random generators that the loader and its samplers own."""
    found = (getattr(owner, "generator", None) for owner in (loader, *samplers(loader)))
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def set_epoch(loader: Any, epoch: int) -> None:
    """Call `set_epoch` once on each sampler that a trainer would call it on. A wrapper passes it on by itself."""
    found = (getattr(owner, "sampler", None) for owner in (loader, getattr(loader, "batch_sampler", None)))
    for sampler in {id(sampler): sampler for sampler in found}.values():
        if callable(tell := getattr(sampler, "set_epoch", None)):
            tell(epoch)


def forget_position(loader: Any) -> None:
    """Clear the loaded position of torchdata's distributed sampler, which would apply it an epoch later."""
    for sampler in samplers(loader):
        if getattr(sampler, "next_yielded", None) is not None:
            sampler.next_yielded = None


def require_stateful(loader: Any) -> None:
    if not is_stateful(loader):
        raise TypeError(
            f"A {type(loader).__name__} can't resume, as it has no `state_dict` and `load_state_dict`. Use "
            "`torchdata.stateful_dataloader.StatefulDataLoader` (`pip install torchdata`), "
            "or leave out `loader=`."
        )


def can_skip(loader: Any) -> bool:
    """Whether resuming can skip batches of this loader. A sampler of the user's may have moved on by itself."""
    return (
        is_indexed(loader)
        and not is_stateful(loader)
        and type(loader).__iter__ is DataLoader.__iter__
        and all(type(each).__module__.startswith(("torch.", "lightning")) for each in samplers(loader))
    )


class _Skipper:
    """A sampler that once leaves out its first indices, so that their samples are not loaded."""

    def __init__(self, sampler: Any, count: int) -> None:
        self._sampler, self._count = sampler, count

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        self._indices = iter(self._sampler)
        return _after(self.skip, self._indices)

    def skip(self) -> None:
        collections.deque(itertools.islice(self._indices, self._count), maxlen=0)
        self._count = 0


def _after(action: Callable[[], None], items: Iterator[Any]) -> Iterator[Any]:
    """Yield the items after running `action`. It runs late, as a loader draws its seed before its sampler's order."""
    action()
    yield from items


@contextlib.contextmanager
def skipping(loader: Any, count: int) -> Iterator[None]:
    """Make any iterator that is created in this block start after `count` batches."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    sampler = getattr(loader, name)
    vars(loader)[name] = skipper = _Skipper(sampler, count)
    try:
        yield
        skipper.skip()
    finally:
        vars(loader)[name] = sampler


def _first(preferred: Any, other: Any) -> Any:
    return other if preferred is None else preferred  # Not `or`, which would ask a sampler for its length.
