"""`KeepingAlive`: a network keeps its `ShardedState` alive, so that the user need not keep the `GANZero`."""

import weakref
from collections.abc import Set
from typing import Any

from torch import Tensor, nn

from gan_zero.torch_private import own_parameters

_ATTRIBUTE = "_sharded_state"


class KeepingAlive:
    """A reference to the state, which each module with a trained parameter holds as an attribute.

    The garbage collector could not free a cycle through a parameter or its hooks. A frozen network holds none, as it
    may serve many runs.
    """

    def __init__(self, state: object) -> None:
        self._state = state
        self._modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def hold_in(self, model: nn.Module, trained: Set[Tensor]) -> None:
        """Put the reference in the modules that own any of these parameters, and in no others."""
        self.release()
        for module in model.modules():
            if not trained.isdisjoint(own_parameters(module).values()):
                vars(module)[_ATTRIBUTE] = self
                self._modules.add(module)

    def release(self) -> None:
        while self._modules:
            vars(self._modules.pop()).pop(_ATTRIBUTE, None)

    def __reduce__(self) -> tuple[Any, ...]:
        """Be copied and pickled as an empty tuple, so that a copy of a network has nothing of gan_zero's."""
        return tuple, ()
