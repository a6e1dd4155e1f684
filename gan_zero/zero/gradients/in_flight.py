"""What `p.grad` holds at stage 0 while backward goes on beside the all-reduce of its bucket."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version

from gan_zero.zero.gradients.storage import GradientStorage
from gan_zero.zero.layout import Slot
from gan_zero.zero.tensor import ShardedTensor


class GradientInFlight(GradientStorage):
    """A whole gradient that an all-reduce is writing to. Any use waits for that, and puts it back in `p.grad`."""

    is_mean = True  # Unless its backward has failed, as other ranks may then have sent zeros and kept their own.

    def __init__(self, slot: Slot, owner: Any, gradient: Tensor, wait: Callable[[], None]) -> None:
        super().__init__(slot, owner)
        self._gradient, self._wait = gradient, wait

    def describe(self) -> str:
        return f"gradient of {self.name}, being averaged"

    def result(self) -> Tensor:
        """Wait for the mean, and return it."""
        self._wait()
        self.whole = self._gradient
        return self.whole

    def _whole_values(self) -> Tensor:
        if self.whole is None and (owner := self.owner()) is not None and (slot := self.slot()) is not None:
            owner.receive(slot, self)
        return self.result()

    def local(self) -> Tensor:
        return self._whole_values().reshape(-1)

    def after_write(self, *, was_whole: bool) -> None:
        increment_version(self._gradient)  # Operators don't, inside `__torch_dispatch__`.


def is_in_flight(gradient: Tensor | None) -> bool:
    return type(gradient) is ShardedTensor and type(gradient.sharded_storage) is GradientInFlight
