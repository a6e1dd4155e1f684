"""The callback that a `GANZeroModule` brings along: it checks the schedule, and runs each iteration."""

import json
from typing import TYPE_CHECKING, Any

from gan_zero.trainer.fast.obstacles import check_fast_paths
from gan_zero.trainer.module.phases import PhaseRunner
from gan_zero.trainer.module.schedulers import Schedulers
from gan_zero.trainer.module.shared import SharedBatch
from gan_zero.trainer.module.updates import PlainUpdates, Updates, ZeroUpdates
from gan_zero.trainer.players import name_optimizers
from gan_zero.zero.comm.process_group import require_same

if TYPE_CHECKING:
    from pytorch_lightning import Callback as Base
else:
    Base = object


class Driver(Base):
    _module: Any = None
    _updates: Updates | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._module = self._updates = None
        if stage == "fit" and hasattr(pl_module, "_driver_class"):
            self._module, self._shares = pl_module, pl_module._has_shared_forward
            self._read_schedule()  # So that a faulty one is refused before anything is built.
            self._schedulers = Schedulers(pl_module)

    def _read_schedule(self) -> None:
        module = self._module
        self._schedule = module.schedule
        methods = [name for name in dir(module) if name.endswith("_loss") and callable(getattr(module, name))]
        self._schedule.check(module.players, [name.removesuffix("_loss") for name in methods])
        check_fast_paths(module, self._schedule)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._module is None:
            return
        self._read_schedule()  # A `setup` hook, which knows the device and the data, may have replaced it.
        optimizers = name_optimizers(pl_module, trainer.optimizers)
        if (zero := getattr(trainer.strategy, "_zero", None)) is not None:
            described = self._schedule.to_dict()
            facts = [json.dumps(entry) for entry in (*described["phases"], described.get("players", {}))]
            require_same("schedule", facts)
            self._updates = ZeroUpdates(pl_module, optimizers, self._schedule, zero)
        else:
            self._updates = PlainUpdates(pl_module, optimizers, self._schedule)
        self._runner = PhaseRunner(pl_module, self._updates, shares_graphs=self._shares)
        self._owners = {
            id(param): name for name, o in optimizers.items() for group in o.param_groups for param in group["params"]
        }

    def run_iteration(self, batch: Any) -> None:
        trainer = self._module.trainer
        # Lightning would count each optimizer's steps. These bypass it, and the iteration counts as one.
        progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
        due = self._schedule.due(trainer.global_step)
        progress.increment_ready()
        if self._shares:
            shared = SharedBatch(self._module.shared_forward(batch), due, self._owners)
            for index, phase in enumerate(due):
                self._runner.run(phase, *shared.take(index))
        else:
            for phase in due:
                self._runner.run(phase, batch)
        progress.increment_completed()
        self._schedulers.after_iteration()

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self._updates is not None:
            self._updates.before_step(optimizer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._module is not None:
            self._schedulers.after_epoch()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        vars(self).clear()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if "_schedulers" in vars(self):
            self._schedulers.stop_listening()
