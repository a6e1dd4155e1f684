"""What Lightning adds to a place in the data: it reads a batch ahead, and draws a sampler into a list."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from gan_zero.frameworks.lightning import private
from gan_zero.patching import patched
from gan_zero.zero.state_dict import loaders
from gan_zero.zero.state_dict.loader_position import LoaderPosition


class DataPosition(LoaderPosition):
    """Tracks the position in one `CombinedLoader`, until `close`."""

    def __init__(self, combined: Any, device: torch.device) -> None:
        super().__init__(combined.flattened, device)
        self._combined = combined
        self._start: dict[str, Any] = {}
        self._held: dict[str, Any] | None = None  # Stands in for the loaders' present state, where that misleads.
        self._changes = contextlib.ExitStack()
        self._draws: list[_Draw] = []
        for loader in self.loaders:
            for sampler in filter(private.draws_into_list, loaders.samplers(loader)):
                self._draws.append(draw := _Draw(sampler.dataset, self))
                self._changes.enter_context(patched(sampler.dataset, reset=draw))

    def close(self) -> None:
        self._changes.close()

    def before_iter(self, epoch: int) -> None:
        """Record the epoch and the generators with which the next iterator is made."""
        self._start, self._held = {"epoch": epoch, "generators": self.generators()}, None

    def before_fetch(self, fetcher: Any) -> None:
        """Record the state before a batch that Lightning reads ahead, since a resumed run must read it again."""
        self._held = None
        if self.stateful and _reads_ahead(fetcher):
            self._held = {"states": self.states(), "before_fetch": self.generators()}

    def capture(self, fetcher: Any) -> dict[str, Any]:
        """Return the position, for `restore`."""
        held = self._held or {"states": [] if _reads_ahead(fetcher) else self.states(), "before_fetch": None}
        return {"start": self._start, "draws": [draw.generators for draw in self._draws], **held}

    def restore(self, saved: dict[str, Any], fetcher: Any, batches: int) -> None:
        """Give `fetcher` the saved iterator, with `batches` read."""
        if not self.can_restore:
            return  # A second iterator could only lose the batch that the first has read ahead.
        self._combined.reset()
        self.set_epoch(saved["start"]["epoch"])
        with contextlib.ExitStack() as stack:
            for draw, generators in zip(self._draws, saved["draws"], strict=False):
                stack.enter_context(draw.repeating(generators))
            if (before_fetch := saved["before_fetch"]) is not None:
                stack.enter_context(private.before_each_fetch(fetcher, lambda: self.set_generators(before_fetch)))
            self.reopen(
                saved["states"],
                lambda: iter(fetcher),
                generators=saved["start"]["generators"],
                batches=batches,
                cycles=private.cycles(self._combined),
            )
        self._start = saved["start"]
        self._held = {"states": saved["states"], "before_fetch": before_fetch}


class _Draw:
    """Draws a sampler into a list for Lightning, and can repeat a draw, since torchdata asks for several."""

    def __init__(self, wrapped: Any, position: LoaderPosition) -> None:
        self._wrapped, self._position = wrapped, position
        self.generators: dict[str, Any] | None = None  # As they were before the latest draw.
        self._repeats = False

    @contextlib.contextmanager
    def repeating(self, generators: dict[str, Any] | None) -> Iterator[None]:
        """Start every draw in this block from these generators, if there are any."""
        self.generators, self._repeats = generators, generators is not None
        try:
            yield
        finally:
            self._repeats = False

    def __call__(self) -> None:
        if self._repeats and self.generators is not None:
            self._position.set_generators(self.generators)
        else:
            self.generators = self._position.generators()
        type(self._wrapped).reset(self._wrapped)


def _reads_ahead(fetcher: Any) -> bool:
    return fetcher.length is None and hasattr(fetcher, "prefetch_batches")
