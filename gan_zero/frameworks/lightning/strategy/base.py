"""What the strategy's mixins share."""

import contextlib
from typing import TYPE_CHECKING, Any

from torch import Tensor

from gan_zero.comm.group import Group
from gan_zero.core import GANZero, state_of
from gan_zero.frameworks.serving import serve_readers
from gan_zero.training.players import name_optimizers
from gan_zero.zero.settings import Settings
from gan_zero.zero.state import ShardedState

if TYPE_CHECKING:
    from pytorch_lightning.strategies import DDPStrategy
else:
    DDPStrategy = object


class StrategyBase(DDPStrategy):
    """The state and the accessors that the strategy's mixins use."""

    settings: Settings
    requested_checkpoint: Any = ""  # The `ckpt_path` of this run, before Lightning has resolved it.
    _zero: GANZero | None = None
    _changes: contextlib.ExitStack  # To the user's objects. Closing it, at the end of each run, undoes them.

    @property
    def zero(self) -> GANZero:
        """The `GANZero` that trains the module, from the start of `fit`."""
        if self._zero is None:
            raise RuntimeError("Nothing is sharded yet. Call `fit`, `validate`, `test` or `predict` first.")
        return self._zero

    @property
    def is_sharded(self) -> bool:
        return self._zero is not None

    @property
    def sharded(self) -> ShardedState:
        return state_of(self.zero)

    def shard_changes(self) -> None:
        """Shard any optimizers that the user has replaced or given other parameters. Collective, if so."""
        if self._zero is None or (state := self.sharded).closed or not state.players:
            return
        if list(state.optimizers.values()) != list(self.optimizers):
            state.replace_optimizers(name_optimizers(self._module, self.optimizers))
            self._update_wrappers()
        state.shard_changes()

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        serve_readers()
        super().barrier(*args, **kwargs)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        serve_readers()
        return super().broadcast(obj, src)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        serve_readers(group)
        return super().all_gather(tensor, group, sync_grads)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if isinstance(tensor, Tensor):
            serve_readers(group)
        return super().reduce(tensor, group, reduce_op)

    def _update_wrappers(self) -> None:
        """Give Lightning's wrappers the methods of the sharded optimizers, in place, as the user may hold one."""
        wrappers = self._module.optimizers()
        for wrapper in wrappers if isinstance(wrappers, list) else [wrappers]:
            cls = type(wrapper)
            wrapper.__class__ = type(cls.__name__, (cls.__bases__[0], type(wrapper.optimizer)), {})

    @property
    def group(self) -> Group:
        """Lightning's ranks. It is not kept, as the strategy is pickled before they start."""
        return Group(self.settings.collective_timeout)

    @property
    def _module(self) -> Any:
        assert self.lightning_module is not None
        return self.lightning_module


def sharded_state(trainer: Any) -> ShardedState | None:
    """Return the trainer's sharded state, or `None` under Lightning's own strategies."""
    strategy = trainer.strategy
    return strategy.sharded if isinstance(strategy, StrategyBase) and strategy.is_sharded else None
