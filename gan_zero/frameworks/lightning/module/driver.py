"""The callback that a `GANZeroModule` adds to its trainer."""

import warnings
from typing import TYPE_CHECKING, Any

from gan_zero import activity
from gan_zero.checkpoint.sums import LIGHTNING_SUMS
from gan_zero.frameworks.lightning import private
from gan_zero.frameworks.lightning.module.schedulers import Schedulers
from gan_zero.frameworks.lightning.module.trainer_loop import TrainerLoop
from gan_zero.frameworks.lightning.module.trainer_options import TrainerOptions
from gan_zero.frameworks.lightning.monitoring import log_metrics, ranges_of
from gan_zero.frameworks.lightning.namespace import lightning
from gan_zero.frameworks.lightning.strategy.base import StrategyBase, sharded_state
from gan_zero.schedule import Schedule
from gan_zero.training.graphs.conditions import SYNCHRONISED, Obstacle, check_cuda_graph
from gan_zero.training.plain_updates import PlainUpdates
from gan_zero.training.players import name_optimizers
from gan_zero.training.runner import Runner
from gan_zero.training.sharded_updates import ShardedUpdates
from gan_zero.training.updates import Updates
from gan_zero.zero.state_dict.sums import load_whole_sums, save_whole_sums

if TYPE_CHECKING:
    from pytorch_lightning import Callback as Base
else:
    Base = object

# Hooks of automatic optimization whose job the schedule does, and what to use in their place.
_REPLACED_HOOKS = {
    "optimizer_step": 'For a warm-up, use a scheduler with `interval: "update"`. To skip an update, return `None` from '
    "the loss. Put other code in `on_before_optimizer_step`, or for after the step in `on_before_zero_grad`.",
    "optimizer_zero_grad": "Gradients are set to `None` after each update. Put other code in `on_before_zero_grad`.",
}


class Driver(Base):
    """Checks a `GANZeroModule`'s schedule, builds its runner, and steps its schedulers."""

    _module: Any = None
    _updates: Updates | None = None
    _options: TrainerOptions | None = None  # From `join` to the end of the run.
    # Partial sums, as an ordinary checkpoint has them: loaded for a run that has yet to start, or left by its end.
    _whole_sums: dict[str, Any] | None = None

    def join(self, trainer: Any) -> None:
        """Become the first callback until the run ends. `configure_callbacks` would put it after the user's."""
        self._options = self._options or TrainerOptions.take_from(trainer)
        trainer.callbacks = [self, *(callback for callback in trainer.callbacks if callback is not self)]

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._module = self._updates = None
        if stage == "fit":
            self._whole_sums = None
        if stage == "fit" and hasattr(pl_module, "_driver_class"):
            self._module = pl_module
            _check_hooks(pl_module)
            self._module_clips = _overrides(pl_module, "configure_gradient_clipping")
            self._checked_schedule()  # So that a faulty one is refused before anything is built.
            self._schedulers = Schedulers(pl_module)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._module is None:
            return
        schedule = self._checked_schedule()  # A `setup` hook may have replaced it.
        loop, optimizers = TrainerLoop(pl_module, self._schedulers), name_optimizers(pl_module, trainer.optimizers)
        state, scaler = sharded_state(trainer), getattr(trainer.precision_plugin, "scaler", None)
        self._updates = ShardedUpdates(loop, state) if state else PlainUpdates(loop, optimizers, scaler)
        self._shared_forward = pl_module.shared_forward if pl_module._has_shared_forward else None  # noqa: SLF001
        self._runner = Runner(loop, self._updates, schedule, shares_graphs=self._shared_forward is not None)
        self._load_whole_sums()

    def run_iteration(self, batch: Any) -> None:
        """Run the phases that are due, count them as one step, and step the schedulers."""
        if (assigned := self._module.schedule) is not self._assigned and assigned != self._assigned:
            self._runner.use(self._checked_schedule())
        # Lightning would count each optimizer's steps. These bypass it, and the iteration counts as one.
        progress = self._module.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
        progress.increment_ready()
        updates, optimizers = self._updates, self._module.trainer.optimizers
        if isinstance(updates, PlainUpdates) and list(updates.optimizers.values()) != optimizers:
            updates.optimizers = name_optimizers(self._module, optimizers)  # Our strategy follows them by itself.
        with private.clipping_by(self._module.trainer, self._clip):
            if isinstance(updates, PlainUpdates):  # Our strategy tells the profiler and the loggers by itself.
                with activity.also_shown_by(ranges_of(self._module.trainer)):
                    self._runner.run_iteration(batch, self._shared_forward)
                log_metrics(self._module.trainer, updates.new_metrics())
            else:
                self._runner.run_iteration(batch, self._shared_forward)
        progress.increment_completed()
        self._schedulers.after_iteration()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Add the partial sums under Lightning's own strategies. Ours saves them in shards."""
        if "optimizer_states" in checkpoint and (sums := self._plain_sums()):
            checkpoint[LIGHTNING_SUMS] = sums

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._module is not None:
            self._whole_sums = checkpoint.get(LIGHTNING_SUMS)
            self._load_whole_sums()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._module is not None:
            self._schedulers.after_epoch()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._leave(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._leave(trainer)

    def _leave(self, trainer: Any) -> None:
        """Undo all changes to the trainer and the module, and drop the run's state.

        It stays among the callbacks only if it has partial sums to add to a later `save_checkpoint`.
        """
        if "_schedulers" in vars(self):
            self._schedulers.unwrap()
        if self._options is not None:
            self._options.give_back(trainer)
        sums = self._plain_sums()
        vars(self).clear()
        if sums:
            self._whole_sums = sums
        else:  # In a new list, as Lightning is going through this one.
            trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self]

    def _clip(self, optimizer: Any) -> None:
        """Run the module's clipping, and then the schedule's, which a sharded optimizer does by itself."""
        if self._module_clips and (options := self._options):
            values = {"gradient_clip_val": options.clip, "gradient_clip_algorithm": options.clip_algorithm}
            private.call_hook(self._module.trainer, "configure_gradient_clipping", optimizer, **values)
        if isinstance(self._updates, PlainUpdates):
            self._updates.before_step(optimizer)

    def _plain_sums(self) -> dict[str, Any] | None:
        if isinstance(self._updates, PlainUpdates):
            return save_whole_sums(self._updates.sums, self._module)
        return self._whole_sums

    def _load_whole_sums(self) -> None:
        if self._updates is not None:
            load_whole_sums(self._updates.sums, self._whole_sums or {}, self._module)
            self._whole_sums = None

    def _checked_schedule(self) -> Schedule:
        """Return the module's schedule, with what the trainer's options add to it."""
        module = self._module
        methods = [name for name in dir(module) if name.endswith("_loss") and callable(getattr(module, name))]
        (schedule := module.schedule).check(module.players, [name.removesuffix("_loss") for name in methods])
        _check_strategy(module, schedule)
        self._assigned = schedule
        clipped = () if self._module_clips else module.players  # The module's hook gets the trainer's value instead.
        return self._options.added_to(schedule, clipped) if self._options else schedule


def _overrides(module: Any, hook: str) -> bool:
    return lightning(module, "utilities.model_helpers").is_overridden(hook, module)


def _check_hooks(module: Any) -> None:
    """Raise if the module overrides a hook that would never be called."""
    for hook, fix in _REPLACED_HOOKS.items():
        if _overrides(module, hook):
            raise TypeError(f"A `GANZeroModule` never calls `{hook}`, so remove it from {type(module).__name__}. {fix}")


def _check_strategy(module: Any, schedule: Schedule) -> None:
    """Raise if a callback or a phase's `cuda_graph` can't work under this trainer, and warn of a compiled module."""
    if private.is_compiled(module) and module.trainer.is_global_zero:
        warnings.warn(
            "`torch.compile` around a `GANZeroModule` compiles only its `forward`. To compile a loss, give its phase "
            "`compile: true` in the schedule.",
            stacklevel=1,
        )
    changing = lightning(module, "callbacks").GradientAccumulationScheduler
    if any(isinstance(callback, changing) for callback in module.trainer.callbacks):
        raise ValueError(
            "A `GANZeroModule` can't use `GradientAccumulationScheduler`. Give its phases `accumulate` in the "
            "schedule, and to change that during the run, assign a new `self.schedule`."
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
