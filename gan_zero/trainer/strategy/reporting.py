"""The part of the strategy that prints the memory report, and explains failures."""

from typing import Any

from gan_zero.memory.report import collect_report
from gan_zero.trainer.namespace import lightning
from gan_zero.trainer.strategy.base import StrategyBase
from gan_zero.zero.comm.channel import Channel
from gan_zero.zero.failures import AT_START, explain

_LATEST_REPORT = 16  # Iterations after the first update, for a player that starts late.


class Reporting(StrategyBase):
    _report_within: int | None = None  # None once the report is out, or if none is wanted.

    def setup_environment(self) -> None:
        super().setup_environment()
        Channel.current()  # From now on a rank that fails, as in the `setup` hook, leaves word of why.

    def on_train_start(self) -> None:
        super().on_train_start()
        trainer = self._module.trainer
        wanted = any(isinstance(callback, lightning(self, "callbacks").ModelSummary) for callback in trainer.callbacks)
        # Scripts do turn the summary on for rank 0 alone.
        wanted = Channel.current().collect("starting to train", wanted)[0]
        self._report_within = _LATEST_REPORT if wanted else None

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        if self._report_within is None or not (stepped := self.zero._peaks.stepped):
            return
        self._report_within -= 1
        # An update that was skipped, as the first are under fp16, has made no optimizer state.
        players = self.zero._players.values()
        if not self._report_within or all(
            p.name in stepped and not p.skips.saved()["skipped_in_a_row"] for p in players
        ):
            self._print_report()

    def on_train_end(self) -> None:
        if self._report_within is not None and self.zero._peaks.stepped:
            self._print_report()
        super().on_train_end()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.zero._peaks.watching_batch():
            return super().training_step(*args, **kwargs)

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        # Under spawn this also runs in the launching process, where the module has no trainer.
        state = getattr(getattr(self.lightning_module, "_trainer", None), "state", None)
        zero = self._zero if self._zero is not None and not self._zero._closed else None
        if zero is None:
            where = AT_START
        else:
            where = f"outside the phases, in Lightning's {state.stage.value if state and state.stage else 'main'} loop"
        explain(exception, where, self._settings, self.root_device, zero, activations=False)
        if (pulse := Channel.running_pulse()) is not None:
            pulse.leave_words(exception)

    def _print_report(self) -> None:
        self._report_within = None
        report = collect_report(self.zero, lambda mine: Channel.current().collect("reporting on memory", mine))
        if self.is_global_zero:
            bar = self._module.trainer.progress_bar_callback
            (bar.print if bar is not None and bar.is_enabled else print)(f"{report}\n")
