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
        self._outer, self._inner = self._both = outer, inner

    def watching(self, phase: str) -> Watch:
        return _nested(self._outer.watching(phase), self._inner.watching(phase))

    def watching_late_update(self, phase: str) -> Watch:
        return _nested(self._outer.watching_late_update(phase), self._inner.watching_late_update(phase))

    def watching_batch(self) -> Watch:
        return _nested(self._outer.watching_batch(), self._inner.watching_batch())

    def watching_shared_forward(self) -> Watch:
        return _nested(self._outer.watching_shared_forward(), self._inner.watching_shared_forward())

    def watching_backward(self, loss: Tensor) -> Watch:
        return _nested(self._outer.watching_backward(loss), self._inner.watching_backward(loss))

    def watching_step(self, player: str) -> Watch:
        return _nested(self._outer.watching_step(player), self._inner.watching_step(player))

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
