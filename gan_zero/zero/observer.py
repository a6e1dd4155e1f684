"""The moments of training that can be watched. `memory.peaks` and `timing.timeline` measure at them."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

from torch import Tensor

Watch = contextlib.AbstractContextManager[None]
_T = TypeVar("_T", bound="Observer")


class Observer:
    """This one does nothing."""

    def watching(self, phase: str) -> Watch:
        return contextlib.nullcontext()

    def watching_late_update(self, phase: str) -> Watch:
        """Return a context around a simultaneous phase's update, which belongs to that phase's last run."""
        return self.watching(phase)

    def watching_batch(self) -> Watch:
        """Return a context around a framework's training step."""
        return contextlib.nullcontext()

    def watching_shared_forward(self) -> Watch:
        return contextlib.nullcontext()

    def watching_backward(self, loss: Tensor) -> Watch:
        return contextlib.nullcontext()

    def watching_step(self, player: str) -> Watch:
        return contextlib.nullcontext()

    def note_gradients(self) -> None:
        """A player's gradients are complete."""

    def note_pause(self) -> None:
        """Something other than training has just ended, such as a save or a validation."""

    def sample(self) -> None:
        """Memory may be at its fullest."""

    def close(self) -> None:
        """The training has ended."""

    def find(self, kind: type[_T]) -> _T:
        """Return the observer of this class."""
        assert isinstance(self, kind)
        return self


class Observers(Observer):
    """Passes each moment on to two observers."""

    def __init__(self, outer: Observer, inner: Observer) -> None:
        self._both = outer, inner

    def watching(self, phase: str) -> Watch:
        return _nested(*(each.watching(phase) for each in self._both))

    def watching_late_update(self, phase: str) -> Watch:
        return _nested(*(each.watching_late_update(phase) for each in self._both))

    def watching_batch(self) -> Watch:
        return _nested(*(each.watching_batch() for each in self._both))

    def watching_shared_forward(self) -> Watch:
        return _nested(*(each.watching_shared_forward() for each in self._both))

    def watching_backward(self, loss: Tensor) -> Watch:
        return _nested(*(each.watching_backward(loss) for each in self._both))

    def watching_step(self, player: str) -> Watch:
        return _nested(*(each.watching_step(player) for each in self._both))

    def note_gradients(self) -> None:
        for each in self._both:
            each.note_gradients()

    def note_pause(self) -> None:
        for each in self._both:
            each.note_pause()

    def sample(self) -> None:
        for each in self._both:
            each.sample()

    def close(self) -> None:
        for each in self._both:
            each.close()

    def find(self, kind: type[_T]) -> _T:
        return next(each for each in self._both if isinstance(each, kind))


@contextlib.contextmanager
def _nested(outer: Watch, inner: Watch) -> Iterator[None]:
    with outer, inner:
        yield
