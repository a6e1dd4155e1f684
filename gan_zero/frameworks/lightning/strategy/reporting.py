"""The part of the strategy that logs the players' metrics, prints the reports, and explains failures."""

from typing import Any

from gan_zero import activity
from gan_zero.comm import launch
from gan_zero.frameworks.lightning import private
from gan_zero.frameworks.lightning.monitoring import log_metrics, ranges_of
from gan_zero.frameworks.lightning.namespace import lightning
from gan_zero.frameworks.lightning.strategy.base import StrategyBase
from gan_zero.memory import report as memory
from gan_zero.memory.out_of_memory import AT_START, explain
from gan_zero.memory.peaks import peaks_of
from gan_zero.timing import report as timing
from gan_zero.timing.timeline import WARM_UPS, Timeline

_LATEST_REPORT = 16  # Iterations after the first update, for a player that starts late.
_TIMED_UPDATES = 16  # Of any one phase, after its warm-up, before the time report is printed.


class Reporting(StrategyBase):
    """Logs each update, and adds advice to an error.

    It prints the memory report once every player has stepped, and the time report once the run has warmed up.
    """

    _report_within: int | None = None  # None once the report is out, or if none is wanted.
    _wants_time_report = False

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
        self._wants_time_report = wanted
        self._changes.enter_context(activity.also_shown_by(ranges_of(trainer)))
        self.sharded.observer.note_pause()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        self._print_time_report_after(WARM_UPS + _TIMED_UPDATES)
        if self._report_within is None or not (stepped := peaks_of(self.sharded).stepped):
            return
        self._report_within -= 1
        # An update that was skipped, as the first are under fp16, has made no optimizer state.
        players = self.sharded.players.values()
        if not self._report_within or all(
            p.name in stepped and not p.skips.saved()["skipped_in_a_row"] for p in players
        ):
            self._print_memory_report()

    def on_train_end(self) -> None:
        if self._report_within is not None and peaks_of(self.sharded).stepped:
            self._print_memory_report()
        self._print_time_report_after(WARM_UPS + 1)
        super().on_train_end()

    def on_validation_end(self) -> None:
        super().on_validation_end()
        self.sharded.observer.note_pause()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.sharded.observer.watching_batch():
            result = super().training_step(*args, **kwargs)
        self._log_updates()  # Of optimizers that the user has stepped without Lightning's wrapper.
        return result

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        result = super().optimizer_step(*args, **kwargs)
        self._log_updates()
        return result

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

    def _log_updates(self) -> None:
        """Log the metrics of each player that has had an update since the last call."""
        for player in self.sharded.players.values():
            if player.gradient_norm.take_news():
                log_metrics(self._module.trainer, player.metrics())

    def _print_memory_report(self) -> None:
        self._report_within = None
        self._print(memory.collect_report(self.sharded, lambda mine: self.group.collect("reporting on memory", mine)))

    def _print_time_report_after(self, updates: int) -> None:
        """Print the time report, if it is still wanted and a phase has made this many updates. Collective, if so."""
        if self._wants_time_report and self.sharded.observer.find(Timeline).most_updates >= updates:
            self._wants_time_report = False
            self._print(timing.collect_report(self.sharded, lambda mine: self.group.collect("reporting on time", mine)))

    def _print(self, report: object) -> None:
        if self.is_global_zero:
            bar = self._module.trainer.progress_bar_callback
            (bar.print if bar is not None and bar.is_enabled else print)(f"{report}\n")
