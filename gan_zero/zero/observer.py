"""The moments of training that can be watched. `memory.peaks` measures at them."""

import contextlib

from torch import Tensor

Watch = contextlib.AbstractContextManager[None]


class Observer:
    """This one does nothing."""

    def watching(self, phase: str) -> Watch:
        return contextlib.nullcontext()

    def watching_backward(self, loss: Tensor) -> Watch:
        return contextlib.nullcontext()

    def watching_step(self, player: str) -> Watch:
        return contextlib.nullcontext()

    def note_gradients(self) -> None:
        """A player's gradients are complete."""

    def sample(self) -> None:
        """Memory may be at its fullest."""
