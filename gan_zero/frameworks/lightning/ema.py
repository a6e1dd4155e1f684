"""`EMA`: the moving average as a callback."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from gan_zero.checkpoint.keys import ema_callback_key
from gan_zero.frameworks.lightning.strategy.base import sharded_state
from gan_zero.frameworks.lightning.strategy.resuming import Resuming
from gan_zero.training.ema import MovingAverage

if TYPE_CHECKING:
    from pytorch_lightning import Callback as Base
else:
    Base = object


class AveragingCallback(MovingAverage, Base):
    """Attaches, updates and loads a `MovingAverage` from the hooks of a `Trainer`."""

    _last_step = 0
    _saved: Mapping[str, Tensor] | None = None  # A checkpoint's values, until there is an average to fill.
    _saved_step: int | None = None

    @property
    def state_key(self) -> str:
        return ema_callback_key(self.label or "")

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        label = self.find_in(pl_module)
        if sum(isinstance(other, MovingAverage) and other.label == label for other in trainer.callbacks) > 1:
            raise ValueError(f'Two EMA callbacks average "{label}". Keep one for each submodule.')

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        state = sharded_state(trainer)
        if self._average is None or state is None or self._average.state is not state:
            self.attach(pl_module, state)
            if (saved := self._saved) is not None:
                self._saved = None
                self.restore(saved, self.updates)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # A checkpoint from an earlier callback's `on_train_batch_end` lacks that batch's update.
        saved_step, self._saved_step = self._saved_step, None
        self._last_step = trainer.global_step if saved_step is None else saved_step
        self.on_train_batch_end(trainer, pl_module)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn != "fit":
            self._saved_step = None
            AveragingCallback.on_fit_start(self, trainer, pl_module)

    on_test_start = on_predict_start = on_validation_start

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        if self._average is not None and trainer.global_step != self._last_step:  # Else gradients are accumulating.
            self._last_step = trainer.global_step
            self.update()

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"iterations": self.updates, "step": self._last_step}
        if self._average is not None and self._average.state is None:
            state["weights"] = {name: self._average.whole(name) for name in self._average.names}
        return state

    def __getstate__(self) -> dict[str, Any]:
        """Return the attributes, with the average as whole tensors. The copy goes on from them when it next trains."""
        if self._average is None:
            return vars(self)
        if self._average.state is not None:
            raise TypeError("An `EMA` that is sharded can't be pickled or copied. Checkpoints hold its weights already")
        return vars(self) | {"_average": None, "_saved": self.state_dict()["weights"]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._iterations, self._saved_step = state_dict.get("iterations", 0), state_dict.get("step")
        self._last_step = self._saved_step or 0
        self._saved = state_dict.get("weights", self._saved)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        strategy, label, self._average = trainer.strategy, self.label or "", None
        self._saved = strategy.read_average(label, checkpoint) if isinstance(strategy, Resuming) else None
        self._iterations, self._saved_step = 0, None
        if self._saved is None and "weights" not in checkpoint.get("callbacks", {}).get(self.state_key, {}):
            self._warn_of_fresh_start(trainer.global_rank)
