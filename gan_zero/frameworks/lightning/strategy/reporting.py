"""The part of the strategy that prints the memory report, and explains failures."""

from typing import Any

from gan_zero.comm import launch
from gan_zero.frameworks.lightning import private
from gan_zero.frameworks.lightning.namespace import lightning
from gan_zero.frameworks.lightning.strategy.base import StrategyBase
from gan_zero.memory.out_of_memory import AT_START, explain
from gan_zero.memory.peaks import peaks_of
from gan_zero.memory.report import collect_report

_LATEST_REPORT = 16  # Iterations after the first update, for a player that starts late.


class Reporting(StrategyBase):
    """Prints the memory report once every player has stepped, and adds advice to an error."""

    _report_within: int | None = None  # None once the report is out, or if none is wanted.

    def setup_environment(self) -> None:
        with launch.ignoring_earlier_attempts():
            super().setup_environment()
        if self.world_size > 1:
            self.group.connect()  # From now on a rank that fails, as in the `setup` hook, tells the others why.

    def on_train_start(self) -> None:
        super().on_train_start()
        trainer = self._module.trainer
        wanted = any(isinstance(callback, lightning(self, "callbacks").ModelSummary) for callback in trainer.callbacks)
        # Scripts do turn the summary on for rank 0 alone.
        wanted = self.group.from_rank_0("starting to train", wanted)
        self._report_within = _LATEST_REPORT if wanted else None

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        if self._report_within is None or not (stepped := peaks_of(self.sharded).stepped):
            return
        self._report_within -= 1
        # An update that was skipped, as the first are under fp16, has made no optimizer state.
        players = self.sharded.players.values()
        if not self._report_within or all(
            p.name in stepped and not p.skips.saved()["skipped_in_a_row"] for p in players
        ):
            self._print_report()

    def on_train_end(self) -> None:
        if self._report_within is not None and peaks_of(self.sharded).stepped:
            self._print_report()
        super().on_train_end()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with peaks_of(self.sharded).watching_batch():
            return super().training_step(*args, **kwargs)

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        # Under spawn this also runs in the launching process, where the module has no trainer.
        trainer = None if self.lightning_module is None else private.trainer_of(self.lightning_module)
        stage = trainer and trainer.state.stage
        sharded = self.sharded if self.is_sharded and not self.sharded.closed else None
        if sharded is None:
            where = AT_START
        else:
            where = f"outside the phases, in Lightning's {stage.value if stage else 'main'} loop"
        explain(exception, where, self.settings, self.root_device, sharded)
        self.group.report_failure(exception)

    def _print_report(self) -> None:
        self._report_within = None
        report = collect_report(self.sharded, lambda mine: self.group.collect("reporting on memory", mine))
        if self.is_global_zero:
            bar = self._module.trainer.progress_bar_callback
            (bar.print if bar is not None and bar.is_enabled else print)(f"{report}\n")
