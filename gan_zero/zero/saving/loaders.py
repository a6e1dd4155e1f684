"""What a data loader's order depends on besides its state dict."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from gan_zero.zero.saving import random_state


def is_stateful(loader: Any) -> bool:
    return callable(getattr(loader, "state_dict", None)) and callable(getattr(loader, "load_state_dict", None))


def is_indexed(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def samplers(loader: Any) -> Iterator[Any]:
    """Outermost first, down to one that Lightning has wrapped to distribute it."""
    sampler = _first(getattr(loader, "batch_sampler", None), getattr(loader, "sampler", None))
    while sampler is not None:
        yield sampler
        wrapped = getattr(getattr(sampler, "dataset", None), "_sampler", None)
        sampler = _first(getattr(sampler, "sampler", None), wrapped)


def describe(loader: Any) -> list[Any]:
    """What must be the same for a saved position to mean the same samples."""
    try:
        length = len(loader)
    except (TypeError, NotImplementedError):
        length = None
    if not is_stateful(loader):
        return [length]
    return [length, getattr(loader, "batch_size", None), getattr(loader, "num_workers", None)]


def capture_generators(loaders: Sequence[Any], device: torch.device) -> dict[str, Any]:
    """The process's random generators, and those that the loaders and their samplers own."""
    return {"process": random_state.capture(device), "own": [each.get_state() for each in _generators(loaders)]}


def restore_generators(state: dict[str, Any], loaders: Sequence[Any], device: torch.device) -> None:
    random_state.restore(state["process"], device)
    if len(generators := _generators(loaders)) == len(state["own"]):
        for generator, saved in zip(generators, state["own"], strict=True):
            generator.set_state(saved)


def forget_position(loader: Any) -> None:
    """torchdata's distributed sampler applies a loaded position when it is next read, which may be an epoch later."""
    for sampler in samplers(loader):
        if getattr(sampler, "next_yielded", None) is not None:
            sampler.next_yielded = None


def capture(loader: Any, world_size: int) -> dict[str, Any]:
    """The position of a loader in a loop without Lightning."""
    require_stateful(loader)
    return {
        "layout": [world_size, describe(loader)],
        "state": loader.state_dict(),
        "epochs": [getattr(sampler, "epoch", None) for sampler in samplers(loader)],
        "generators": [generator.get_state() for generator in _generators([loader])],
    }


def restore(loader: Any, saved: dict[str, Any]) -> None:
    for sampler, epoch in zip(samplers(loader), saved["epochs"], strict=False):
        if epoch is not None and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
    loader.load_state_dict(saved["state"])
    # torchdata makes its iterator now and keeps it for the next `iter`, which would otherwise draw a seed.
    loader.state_dict()
    if isinstance(saved["state"], dict) and saved["state"].get("_iterator_finished"):
        forget_position(loader)
    for generator, state in zip(_generators([loader]), saved["generators"], strict=False):
        generator.set_state(state)


def require_stateful(loader: Any) -> None:
    if not is_stateful(loader):
        raise TypeError(
            f"A {type(loader).__name__} can't resume, as it has no `state_dict` and `load_state_dict`. Use "
            "`torchdata.stateful_dataloader.StatefulDataLoader` (`pip install torchdata`), "
            "or leave out `loader=`."
        )


def _generators(loaders: Sequence[Any]) -> list[torch.Generator]:
    found = (getattr(owner, "generator", None) for loader in loaders for owner in (loader, *samplers(loader)))
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def _first(preferred: Any, other: Any) -> Any:
    return other if preferred is None else preferred  # Not `or`, which would ask a sampler for its length.
