"""One rank's place in its training data.

A loader's state dict is not enough: the order also depends on the sampler's epoch, and on the random generators as they
were when the iterator was made. So resuming makes the iterator again under those conditions, and then moves it on.
"""

import collections
import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gan_zero.frameworks.lightning.namespace import lightning
from gan_zero.zero.saving import loaders


class DataPosition:
    """Follows one `CombinedLoader`."""

    def __init__(self, combined: Any, device: torch.device) -> None:
        self._combined, self._device = combined, device
        self._loaders = list(combined.flattened)
        self._stateful = [loader for loader in self._loaders if loaders.is_stateful(loader)]
        self._start: dict[str, Any] = {}
        self._held: dict[str, Any] | None = None  # Stands in for the loaders' present state, where that misleads.
        self._draws = [
            _Draw(sampler.dataset, self)
            for loader in self._loaders
            for sampler in loaders.samplers(loader)
            if hasattr(getattr(sampler, "dataset", None), "_sampler_list")
        ]

    @property
    def layout(self) -> list[Any]:
        return [loaders.describe(loader) for loader in self._loaders]

    @property
    def spans_epochs(self) -> bool:
        """Whether a loader may go on where the last epoch left it."""
        return not all(map(loaders.is_indexed, self._stateful))

    def generators(self) -> dict[str, Any]:
        return loaders.capture_generators(self._loaders, self._device)

    def set_generators(self, state: dict[str, Any]) -> None:
        loaders.restore_generators(state, self._loaders, self._device)

    def before_iter(self, epoch: int) -> None:
        self._start, self._held = {"epoch": epoch, "generators": self.generators()}, None

    def before_fetch(self, fetcher: Any) -> None:
        """Lightning reads a loader of unknown length one batch ahead, and that batch must be read again."""
        self._held = None
        if self._stateful and _reads_ahead(fetcher):
            self._held = {"states": self._states(), "before_fetch": self.generators()}

    def capture(self, fetcher: Any) -> dict[str, Any]:
        held = self._held or {"states": [] if _reads_ahead(fetcher) else self._states(), "before_fetch": None}
        return {"start": self._start, "draws": [draw.generators for draw in self._draws], **held}

    def restore(self, saved: dict[str, Any], fetcher: Any, batches: int) -> None:
        """Give `fetcher` the saved iterator, with `batches` read."""
        if not self._stateful and not any(map(_can_skip, self._loaders)):
            return  # A second iterator could only lose the batch that the first has read ahead.
        self._combined.reset()
        for loader in self._loaders:
            self.set_epoch(loader, saved["start"]["epoch"])
        for loader, state in zip(self._stateful, saved["states"], strict=False):
            loader.load_state_dict(copy.deepcopy(state))
        self.set_generators(saved["start"]["generators"])
        with contextlib.ExitStack() as stack:
            for draw, generators in zip(self._draws, saved["draws"], strict=False):
                draw.generators, draw.repeats = generators, generators is not None
                stack.callback(setattr, draw, "repeats", False)
            for loader in filter(_can_skip, self._loaders):
                if batches and len(loader):
                    cycles = self._combined._mode == "max_size_cycle"
                    stack.enter_context(_skipping(loader, (batches - 1) % len(loader) + 1 if cycles else batches))
            if (before_fetch := saved["before_fetch"]) is not None:
                stack.callback(setattr, fetcher, "_start_profiler", fetcher._start_profiler)
                fetcher._start_profiler = lambda: self.set_generators(before_fetch)
            iter(fetcher)
        self._start = saved["start"]
        self._held = {"states": saved["states"], "before_fetch": before_fetch}

    def end_epoch(self) -> None:
        for loader in self._stateful:
            loaders.forget_position(loader)

    def limitation(self) -> str | None:
        """What a resume in the middle of an epoch can't bring back."""
        plain = [loader for loader in self._loaders if not loaders.is_stateful(loader)]
        if not all(map(_can_skip, plain)):
            return "It starts from its first batch again, so some samples are repeated and others missed"
        if plain:
            return "Its sampler goes on where it was, but any state in the dataset or the workers starts afresh"
        return None

    def set_epoch(self, loader: Any, epoch: int) -> None:
        lightning(self._combined, "loops.fit_loop")._set_sampler_epoch(loader, epoch)

    def _states(self) -> list[Any]:
        return [copy.deepcopy(loader.state_dict()) for loader in self._stateful]


class _Draw:
    """Lightning draws a sampler into a list to distribute it, and torchdata has that done several times over."""

    def __init__(self, wrapped: Any, position: DataPosition) -> None:
        self._wrapped, self._position = wrapped, position
        self.generators: dict[str, Any] | None = None  # As they were before the latest draw.
        self.repeats = False
        wrapped.reset = self._draw

    def _draw(self) -> None:
        if self.repeats and self.generators is not None:
            self._position.set_generators(self.generators)
        else:
            self.generators = self._position.generators()
        type(self._wrapped).reset(self._wrapped)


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
    """Lazily, as a sampler draws its order only after the loader has drawn its seed."""
    action()
    yield from items


@contextlib.contextmanager
def _skipping(loader: Any, count: int) -> Iterator[None]:
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    sampler = getattr(loader, name)
    vars(loader)[name] = skipper = _Skipper(sampler, count)
    try:
        yield
        skipper.skip()
    finally:
        vars(loader)[name] = sampler


def _can_skip(loader: Any) -> bool:
    """A sampler of the user's own may have moved on by itself."""
    return (
        loaders.is_indexed(loader)
        and not loaders.is_stateful(loader)
        and type(loader).__iter__ is torch.utils.data.DataLoader.__iter__
        and all(type(each).__module__.startswith(("torch.", "lightning")) for each in loaders.samplers(loader))
    )


def _reads_ahead(fetcher: Any) -> bool:
    return fetcher.length is None and hasattr(fetcher, "prefetch_batches")
