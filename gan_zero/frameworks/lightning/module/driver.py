"""The callback that a `GANZeroModule` adds to its trainer."""

import warnings
from typing import TYPE_CHECKING, Any

from gan_zero.frameworks.lightning import private
from gan_zero.frameworks.lightning.module.schedulers import Schedulers
from gan_zero.frameworks.lightning.module.trainer_loop import TrainerLoop
from gan_zero.frameworks.lightning.namespace import lightning
from gan_zero.frameworks.lightning.strategy.base import StrategyBase, sharded_state
from gan_zero.schedule import Schedule
from gan_zero.training.graphs.conditions import SYNCHRONISED, Obstacle, check_cuda_graph
from gan_zero.training.players import name_optimizers
from gan_zero.training.runner import Runner
from gan_zero.training.updates import PlainUpdates, ShardedUpdates, Updates

if TYPE_CHECKING:
    from pytorch_lightning import Callback as Base
else:
    Base = object


class Driver(Base):
    """Checks a `GANZeroModule`'s schedule, builds its runner, and steps its schedulers."""

    _module: Any = None
    _updates: Updates | None = None
    _joined = False

    def join(self, trainer: Any) -> None:
        """Become the first callback until the run ends. `configure_callbacks` would put it after the user's."""
        self._joined, trainer.callbacks = True, [self, *trainer.callbacks]

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._module = self._updates = None
        if stage == "fit" and hasattr(pl_module, "_driver_class"):
            self._module = pl_module
            self._checked_schedule()  # So that a faulty one is refused before anything is built.
            self._schedulers = Schedulers(pl_module)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._module is None:
            return
        schedule = self._checked_schedule()  # A `setup` hook may have replaced it.
        loop, optimizers = TrainerLoop(pl_module), name_optimizers(pl_module, trainer.optimizers)
        state = sharded_state(trainer)
        self._updates = ShardedUpdates(loop, schedule, state) if state else PlainUpdates(loop, schedule, optimizers)
        self._shared_forward = pl_module.shared_forward if pl_module._has_shared_forward else None  # noqa: SLF001
        self._runner = Runner(loop, self._updates, shares_graphs=self._shared_forward is not None)

    def run_iteration(self, batch: Any) -> None:
        """Run the phases that are due, count them as one step, and step the schedulers."""
        # Lightning would count each optimizer's steps. These bypass it, and the iteration counts as one.
        progress = self._module.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
        progress.increment_ready()
        updates, optimizers = self._updates, self._module.trainer.optimizers
        if isinstance(updates, PlainUpdates) and list(updates.optimizers.values()) != optimizers:
            updates.optimizers = name_optimizers(self._module, optimizers)  # Our strategy follows them by itself.
        self._runner.run_iteration(batch, self._shared_forward)
        progress.increment_completed()
        self._schedulers.after_iteration()

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if isinstance(self._updates, PlainUpdates):
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            self._updates.before_step(optimizer, scaler_skips=scaler is not None)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._module is not None:
            self._schedulers.after_epoch()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._leave(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._leave(trainer)

    def _leave(self, trainer: Any) -> None:
        """Undo all changes to the trainer and the module, and drop the run's state."""
        if "_schedulers" in vars(self):
            self._schedulers.unwrap()
        if self._joined:  # In a new list, as Lightning is going through this one.
            trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self]
        vars(self).clear()

    def _checked_schedule(self) -> Schedule:
        module = self._module
        methods = [name for name in dir(module) if name.endswith("_loss") and callable(getattr(module, name))]
        (schedule := module.schedule).check(module.players, [name.removesuffix("_loss") for name in methods])
        _check_strategy(module, schedule)
        return schedule


def _check_strategy(module: Any, schedule: Schedule) -> None:
    """Raise if a phase's `cuda_graph` can't work under this trainer, and warn of a compiled module."""
    if private.is_compiled(module) and module.trainer.is_global_zero:
        warnings.warn(
            "`torch.compile` around a `GANZeroModule` compiles only its `forward`. To compile a loss, give its phase "
            "`compile: true` in the schedule.",
            stacklevel=1,
        )
    strategy = module.trainer.strategy
    stage = strategy.settings.stage if isinstance(strategy, StrategyBase) else None
    check_cuda_graph(schedule, module, stage, module.trainer.world_size, _obstacle_to_graphs(module.trainer))


def _obstacle_to_graphs(trainer: Any) -> Obstacle | None:
    strategy, strategies = trainer.strategy, lightning(trainer, "strategies")
    whole = isinstance(strategy, strategies.SingleDeviceStrategy | strategies.DDPStrategy)
    if not whole or isinstance(strategy, strategies.DeepSpeedStrategy):
        return f"under {type(strategy).__name__}", "Use `GANZeroStrategy` or DDP"
    if not isinstance(strategy, StrategyBase) and getattr(trainer.precision_plugin, "scaler", None) is not None:
        return "with Lightning's own loss scaler", 'Use `GANZeroStrategy`, or "bf16-mixed"'
    return SYNCHRONISED if private.layer_sync(strategy) and trainer.world_size > 1 else None
