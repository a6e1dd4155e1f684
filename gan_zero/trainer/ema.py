"""`EMA`: a moving average of weights, as a callback."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from gan_zero.checkpoint import CheckpointError, ema_key
from gan_zero.checkpoint.keys import group_keys
from gan_zero.ranks import Ranks
from gan_zero.trainer.strategy.checkpoints import READER
from gan_zero.zero.averaging import Average
from gan_zero.zero.state.optimizer_state import source_of

if TYPE_CHECKING:
    from pytorch_lightning import Callback as Base
else:
    Base = object


class MovingAverage(Base):
    """Keeps an exponential moving average of a submodule's weights, sharded like the optimizer state.

    It is updated after each iteration, and buffers are copied. Give either `decay` or `half_life`.

    Args:
        submodule: Its path in the module, such as "generator", or the submodule itself.
        decay: The share of the average that each update keeps.
        half_life: The number of iterations after which a weight's share has halved.
        ramp_up: Caps the half-life at this fraction of the iterations averaged so far. StyleGAN uses 0.05.
        start: Before this iteration the average equals the live weights.
    """

    def __init__(
        self,
        submodule: str | nn.Module,
        *,
        decay: float | None = None,
        half_life: float | None = None,
        ramp_up: float | None = None,
        start: int = 0,
    ) -> None:
        if (decay is None) == (half_life is None):
            raise ValueError("Give EMA either `decay`, such as 0.999, or `half_life` in iterations.")
        if decay is not None and not 0 <= decay < 1:
            raise ValueError(f"`decay` must be at least 0 and below 1, such as 0.999, not {decay}.")
        for name, value in {"half_life": half_life, "ramp_up": ramp_up}.items():
            if value is not None and not value > 0:
                raise ValueError(f"`{name}` must be above 0, not {value}.")
        if start < 0:
            raise ValueError(f"`start` must be an iteration, 0 or later, not {start}.")
        self._submodule, self._ramp_up, self._start = submodule, ramp_up, start
        self._decay = decay if half_life is None else 0.5 ** (1 / half_life)
        self._label = submodule if isinstance(submodule, str) else None
        self._average: Average | None = None
        self._iterations = 0
        self._last_step = 0
        self._saved: Any = None
        self._saved_step: int | None = None

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Collective: a context in which the submodule has the averaged weights, whole, on every rank."""
        if self._average is None:
            raise RuntimeError("There is no average yet. Pass this EMA in `Trainer(callbacks=...)`, and start it.")
        with self._average.applied():
            yield

    @property
    def state_key(self) -> str:
        return f"EMA({self._label or ''})"

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if not isinstance(self._submodule, str):
            self._label = next((n for n, module in pl_module.named_modules() if module is self._submodule), None)
            if self._label is None:
                raise ValueError("EMA was given a module that is not part of the one being trained. Pass its path.")
        if sum(isinstance(other, MovingAverage) and other._label == self._label for other in trainer.callbacks) > 1:
            raise ValueError(f'Two EMA callbacks average "{self._label}". Keep one for each submodule.')

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._attach(trainer, pl_module)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # A checkpoint from an earlier callback's `on_train_batch_end` lacks that batch's update.
        saved_step, self._saved_step = self._saved_step, None
        self._last_step = trainer.global_step if saved_step is None else saved_step
        self.on_train_batch_end(trainer, pl_module)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn != "fit":
            self._saved_step = None
            self._attach(trainer, pl_module)

    on_test_start = on_predict_start = on_validation_start

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        if self._average is not None and trainer.global_step != self._last_step:  # Else gradients are accumulating.
            self._last_step = trainer.global_step
            self._average.update(self._current_decay())
            self._iterations += 1

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"iterations": self._iterations, "step": self._last_step}
        if self._average is not None and self._average.zero is None:
            state["weights"] = {name: self._average.whole(name) for name in self._average.names}
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._iterations, self._saved_step = state_dict.get("iterations", 0), state_dict.get("step")
        self._last_step = self._saved_step or 0
        self._saved = state_dict.get("weights", self._saved)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._saved, self._average = checkpoint.get(READER), None
        self._iterations, self._saved_step = 0, None
        stored = group_keys(self._saved.tensors, "ema") if self._saved else {}
        found = self._label in stored or "weights" in checkpoint.get("callbacks", {}).get(self.state_key, {})
        if not found and trainer.is_global_zero:
            warnings.warn(
                f'The checkpoint has no EMA of "{self._label}", so the average starts from its live weights.',
                stacklevel=2,
            )

    def _current_decay(self) -> float:
        assert self._decay is not None
        averaged = self._iterations - self._start
        if averaged < 0 or (self._ramp_up is not None and averaged == 0):
            return 0.0
        return self._decay if self._ramp_up is None else min(self._decay, 0.5 ** (1 / (self._ramp_up * averaged)))

    def _attach(self, trainer: Any, module: nn.Module) -> None:
        """Lay the average out like the weights, and fill it from a checkpoint, an earlier run, or the weights."""
        assert self._label is not None
        zero, earlier = getattr(trainer.strategy, "_zero", None), self._average
        if earlier is not None and zero is not None and earlier.zero is zero:
            return
        try:
            module.get_submodule(self._label)
        except AttributeError:
            children = ", ".join(name for name, _ in module.named_children())
            raise ValueError(f'EMA: the module has no submodule "{self._label}". Name one of: {children}.') from None
        self._average = average = Average(module, self._label, zero)
        saved, self._saved = self._saved, None
        with torch.no_grad():
            if earlier is not None and earlier.model is module:
                for name in average.names:
                    average.write(name, source_of(earlier.whole(name)))
            elif isinstance(saved, dict):
                for name in average.names:
                    average.write(name, source_of(saved[name]))
            elif saved is not None:
                with (zero._ranks if zero else Ranks()).together("loading the EMA", error_type=CheckpointError):
                    for name in average.names:
                        if (key := ema_key(self._label, name)) in saved.tensors:
                            average.write(name, functools.partial(saved.read_into, key))
