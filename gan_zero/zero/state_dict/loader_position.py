"""One rank's place in its training data, with or without a framework.

A loader's state dict is not enough: the order also depends on the sampler's epoch, and on the random generators as they
were when the iterator was made. So resuming makes the iterator again under those conditions, and then moves it on.
"""

import contextlib
import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from gan_zero.zero.state_dict import loaders, random_state


class LoaderPosition:
    """Reads and sets the position of loaders that are iterated side by side."""

    def __init__(self, followed: Iterable[Any], device: torch.device) -> None:
        self.loaders, self._device = list(followed), device
        self.stateful = [loader for loader in self.loaders if loaders.is_stateful(loader)]

    @property
    def layout(self) -> list[Any]:
        return [loaders.describe(loader) for loader in self.loaders]

    @property
    def spans_epochs(self) -> bool:
        """Whether a loader may go on where the last epoch left it."""
        return not all(map(loaders.is_indexed, self.stateful))

    @property
    def can_restore(self) -> bool:
        return bool(self.stateful) or any(map(loaders.can_skip, self.loaders))

    def limitation(self) -> str | None:
        """Return a sentence on what a resume in the middle of an epoch can't bring back, if anything."""
        plain = [loader for loader in self.loaders if not loaders.is_stateful(loader)]
        if not all(map(loaders.can_skip, plain)):
            return "It starts from its first batch again, so some samples are repeated and others missed"
        if plain:
            return "Its sampler goes on where it was, but any state in the dataset or the workers starts afresh"
        return None

    def states(self) -> list[Any]:
        return [copy.deepcopy(loader.state_dict()) for loader in self.stateful]

    def generators(self) -> dict[str, Any]:
        """Return the states of the process's random generators, and of those that the loaders and samplers own."""
        return {"process": random_state.capture(self._device), "own": self.own_generators()}

    def set_generators(self, state: dict[str, Any]) -> None:
        random_state.restore(state["process"], self._device)
        self.set_own_generators(state["own"])

    def own_generators(self) -> list[Tensor]:
        return [generator.get_state() for generator in self._owned()]

    def set_own_generators(self, states: list[Tensor]) -> None:
        for generator, state in zip(self._owned(), states, strict=False):
            generator.set_state(state)

    def set_epoch(self, epoch: int) -> None:
        for loader in self.loaders:
            loaders.set_epoch(loader, epoch)

    def reopen(
        self,
        states: list[Any],
        make_iterator: Callable[[], object],
        *,
        generators: dict[str, Any] | None = None,
        batches: int = 0,
        cycles: bool = False,
    ) -> None:
        """Have `make_iterator` give the iterator that was saved.

        Args:
            states: Those of the stateful loaders.
            generators: As they were when the saved iterator was made, if that is known.
            batches: How many the other loaders skip.
            cycles: Whether a loader that runs out starts again.
        """
        for loader, state in zip(self.stateful, states, strict=False):
            loader.load_state_dict(copy.deepcopy(state))
        if generators is not None:
            self.set_generators(generators)
        with contextlib.ExitStack() as stack:
            for loader in filter(loaders.can_skip, self.loaders):
                if batches and len(loader):
                    count = (batches - 1) % len(loader) + 1 if cycles else batches
                    stack.enter_context(loaders.skipping(loader, count))
            make_iterator()

    def end_epoch(self) -> None:
        for loader in self.stateful:
            loaders.forget_position(loader)

    def _owned(self) -> list[torch.Generator]:
        return [generator for loader in self.loaders for generator in loaders.generators(loader)]


def capture(loader: Any, world_size: int, device: torch.device) -> dict[str, Any]:
    """Return a checkpoint's `loader` entry, for a loop of the user's own. Only the samplers know that loop's epoch."""
    loaders.require_stateful(loader)
    position = LoaderPosition([loader], device)
    return {
        "layout": [world_size, *position.layout],
        "state": position.states()[0],
        "epochs": [getattr(sampler, "epoch", None) for sampler in loaders.samplers(loader)],
        "generators": position.own_generators(),
    }


def restore(loader: Any, saved: dict[str, Any], device: torch.device) -> None:
    """Move the loader to a position that `capture` returned."""
    position = LoaderPosition([loader], device)
    for sampler, epoch in zip(loaders.samplers(loader), saved["epochs"], strict=False):
        if epoch is not None and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
    # Asked for its state, torchdata makes its iterator and keeps it for the next `iter`, which would else draw a seed.
    position.reopen([saved["state"]], loader.state_dict)
    if isinstance(saved["state"], dict) and saved["state"].get("_iterator_finished"):
        position.end_epoch()
    position.set_own_generators(saved["generators"])
