"""Lightning's trainer, as the loop around a schedule."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gan_zero.frameworks.lightning import private
from gan_zero.frameworks.lightning.module import deferring
from gan_zero.frameworks.lightning.module.schedulers import Schedulers
from gan_zero.frameworks.lightning.namespace import lightning
from gan_zero.frameworks.lightning.strategy.base import StrategyBase
from gan_zero.schedule import Phase
from gan_zero.training.loop import LogEntry, Loop, Results

_HOOKS_ON_GRADIENTS = ("on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping", "backward")


class TrainerLoop(Loop):
    """The `Loop` of a `Trainer`. Backwards and steps go through the strategy, so that Lightning's hooks run."""

    def __init__(self, module: Any, schedulers: Schedulers) -> None:
        self.model = self._module = module
        self._schedulers = schedulers
        self._strategy = module.trainer.strategy
        self.device = self._strategy.root_device

    @property
    def iteration(self) -> int:
        return self._module.trainer.global_step

    def loss_function(self, phase: Phase) -> Callable[[Any], Any]:
        return getattr(self._module, f"{phase.name}_loss")

    def name_loss(self, phase: Phase) -> str:
        return f"`{phase.name}_loss`"

    def backward(self, loss: Tensor, *, average_now: bool, **options: Any) -> None:
        if isinstance(self._strategy, StrategyBase):
            options["average_now"] = average_now
        self._strategy.backward(loss, None, **options)

    def step(self, optimizer: Optimizer) -> None:
        self._strategy.optimizer_step(optimizer, lambda: None)

    def before_zero_grad(self, optimizer: Optimizer) -> None:
        private.call_hook(self._module.trainer, "on_before_zero_grad", optimizer)

    def scheduler_steps(self, optimizer: Optimizer) -> list[Callable[[], None]]:
        return self._schedulers.after_updates_of(optimizer)

    def watches_gradients(self) -> bool:
        is_overridden = lightning(self._module, "utilities.model_helpers").is_overridden
        callbacks = (
            each for each in self._module.trainer.callbacks if type(each).__module__.split(".")[0] != "gan_zero"
        )
        return any(
            hasattr(watcher, hook) and is_overridden(hook, watcher)
            for watcher in (self._module, *callbacks)
            for hook in _HOOKS_ON_GRADIENTS
        )

    def finish_phase(self, phase: Phase, results: Results) -> None:
        for name, value in results.items():
            self._module.log(f"loss/{name}", value, batch_size=1)

    def deferring_logs(self) -> contextlib.AbstractContextManager[list[LogEntry]]:
        return self._module._deferring_logs()  # noqa: SLF001

    def emit(self, entries: Iterable[LogEntry]) -> None:
        deferring.emit(self._module, entries)

    def watching_counters(self) -> contextlib.AbstractContextManager[dict[str, bool]]:
        return self._module._watching_counters()  # noqa: SLF001

    def read_counter(self, name: str) -> int:
        return getattr(self._module.trainer, name.removeprefix("self."))
