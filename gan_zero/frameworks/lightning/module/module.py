"""`GANZeroModule`: losses as methods, and their alternation as a schedule."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from gan_zero.frameworks.lightning import private
from gan_zero.frameworks.lightning.module.deferring import Deferring
from gan_zero.frameworks.lightning.module.driver import Driver
from gan_zero.frameworks.lightning.namespace import mixed_namespaces, package_of
from gan_zero.frameworks.lightning.strategy.base import sharded_state
from gan_zero.schedule import Schedule
from gan_zero.training.players import declared_players
from gan_zero.uncompiled import uncompiled
from gan_zero.zero.freezing import input_gradients


class Module(Deferring):
    """A `LightningModule` whose training step comes from a schedule. The phase NAME calls `NAME_loss(batch)`.

    A loss method returns a scalar, or a dict of named ones; or `None` on every rank, to skip the phase; or it yields
    several such results, each of which is backpropagated at once. It runs under `GANZeroStrategy` and under
    Lightning's own strategies.

    Args:
        schedule: A YAML file, a mapping or a `Schedule`. With none, the players run last to first.
    """

    players: Sequence[str] = ("generator", "discriminator")
    _driver_class: type[Driver]

    def __init__(self, schedule: str | os.PathLike[str] | Mapping[str, Any] | Schedule | None = None) -> None:
        super().__init__()
        self.automatic_optimization = False
        self._schedule = None if schedule is None else Schedule.load(schedule)

    @property
    def schedule(self) -> Schedule:
        """The given schedule, or else the default one for `players`. A new one applies from the next iteration."""
        if (players := declared_players(self)) is None:
            raise TypeError(f'`players` must be names, such as ("generator", "discriminator"), not {self.players!r}.')
        return self._schedule or Schedule.default(players)

    @schedule.setter
    def schedule(self, source: str | os.PathLike[str] | Mapping[str, Any] | Schedule | None) -> None:
        self._schedule = None if source is None else Schedule.load(source)

    def shared_forward(self, batch: Any) -> Any:
        """Return the batch that the phases get. It runs once per iteration, with the due players trainable."""
        return batch

    @property
    def _has_shared_forward(self) -> bool:
        return getattr(self.shared_forward, "__func__", None) is not Module.shared_forward

    def grad(self, output: Tensor, inputs: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Return the differentiable gradients of `output.sum()`, for a penalty. Under fp16 they use the loss scale."""
        if private.trainer_of(self) is None:
            return input_gradients(output, inputs, 1.0)
        if sharded_state(self.trainer) is not None:
            return self.trainer.strategy.zero.grad(output, inputs)
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        return input_gradients(output, inputs, scaler.get_scale() if scaler else 1.0)

    @uncompiled
    def training_step(self, batch: Any, batch_idx: int = 0) -> None:
        driver = next(callback for callback in self.trainer.callbacks if isinstance(callback, Driver))
        driver.run_iteration(batch)

    @property
    def trainer(self) -> Any:
        return private.trainer_of(self) or super().trainer  # The compiler can't follow `super()` to a property.

    @trainer.setter
    def trainer(self, trainer: Any) -> None:
        """Also add the driver to the trainer's callbacks. A subclass may override any hook, but not this."""
        super(Module, type(self)).trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if hasattr(trainer, "callbacks"):
            if package_of(trainer) != package_of(self):
                raise mixed_namespaces(self, package_of(trainer))
            drivers = (callback for callback in trainer.callbacks if isinstance(callback, Driver))
            (next(drivers, None) or self._driver_class()).join(trainer)
