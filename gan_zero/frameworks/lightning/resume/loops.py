"""Lightning's training loops, made to resume exactly and to stop together.

Lightning infers from its counters where a checkpoint was saved, and from some places it then repeats or skips a batch,
a validation or an epoch. These loops write the place down, and on resuming do just what was left to do.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from gan_zero.frameworks.lightning import private
from gan_zero.frameworks.lightning.extending import extend
from gan_zero.frameworks.lightning.resume import signals
from gan_zero.frameworks.lightning.resume.data_position import DataPosition
from gan_zero.frameworks.lightning.resume.logged_values import LoggedValues
from gan_zero.zero.state_dict import random_state

# The places. Checkpoints hold these strings.
BETWEEN_EPOCHS = "between epochs"
IN_BATCH = "in a batch"
AFTER_BATCH = "after a batch"  # Its validation is still to come.
BETWEEN_BATCHES = "between batches"
AFTER_EPOCH = "after an epoch"  # Its hooks have run, and its plateau schedulers have not.

_UNFINISHED = "You're resuming from a checkpoint that ended before the epoch ended"  # Lightning's words, for filters.
_STOP = 1 << signals.WIDTH


@contextlib.contextmanager
def extended_loops(trainer: Any, position: dict[str, Any] | None) -> Iterator[None]:
    """Extend the trainer's loops for one `fit`, which resumes from `position` if there is one.

    The loops keep their overrides afterwards, because a save after `fit` asks them where training stopped.
    """
    loop = trainer.fit_loop
    extend(loop, FitLoop)
    extend(loop.epoch_loop, EpochLoop)
    loop.prepare(position)
    try:
        yield
    finally:
        loop.release_loaders()  # Not in the loop's `teardown`, which Lightning skips if a validation fails.


class FitLoop(private.FitLoopHooks):
    """Lightning's loop over epochs, which also records its position and can resume from one."""

    trainer: Any
    epoch_loop: "EpochLoop"
    epoch_progress: Any
    place: str
    data: DataPosition | None
    logged: LoggedValues
    generators: dict[str, Any] | None  # As they were before the part of the loop that a resumed run would do again.
    continues_epoch: bool
    _resumed: dict[str, Any] | None  # Until training starts.
    _fixed: dict[str, Any] | None  # The position to save, when the loop's own state no longer or not yet tells it.

    def prepare(self, position: dict[str, Any] | None) -> None:
        """Reset the loop for a new `fit`."""
        self.place, self.data, self.generators = BETWEEN_EPOCHS, None, None
        self.logged = LoggedValues(self.trainer)
        self._resumed = self._fixed = position
        self.continues_epoch = False
        self.epoch_loop.prepare()

    def release_loaders(self) -> None:
        if self.data is not None:
            self.data.close()

    def position(self) -> dict[str, Any] | None:
        """Return all that this rank needs to go on from here."""
        if self._fixed is not None or self.data is None or self.fetcher is None:
            return self._fixed
        progress, place = self.epoch_loop.batch_progress, self.place
        if place == IN_BATCH and progress.current.processed == progress.current.ready:  # type: ignore[attr-defined]
            place = AFTER_BATCH
        return {
            "place": place,
            "epoch": self.epoch_progress.current.processed - (place == AFTER_EPOCH),
            "batches": progress.current.ready,
            "last_batch": private.is_last_batch(self.trainer),
            "layout": self._layout(),
            "loaded_in_epoch": self.loaded_in_epoch,
            "data": self.data.capture(self.fetcher),
            "generators": self.generators or self.data.generators(),
            "logged": self.logged.capture(),
        }

    def run(self) -> None:
        if self._resumed is not None:
            self._set_counters(self._resumed)
        super().run()

    def setup_data(self) -> None:
        first = self.data is None
        super().setup_data()
        if first and self.data is not None and self._resumed is not None:
            self._restore_data(self.data, self._resumed)

    def on_run_start(self) -> None:
        super().on_run_start()
        saved, self._resumed, self._fixed = self._resumed, None, None
        if saved is None or self.data is None or saved["generators"] is None:
            return
        if saved["layout"] == self._layout():
            self.data.set_generators(saved["generators"])
        else:
            random_state.restore(saved["generators"]["process"], self.trainer.strategy.root_device)

    def on_advance_start(self) -> None:
        if not self.continues_epoch:
            self.generators = self.data.generators() if self.data else None
            super().on_advance_start()
            self.generators = None
        elif (bar := self.trainer.progress_bar_callback) is not None:
            bar.on_train_epoch_start(self.trainer, self.trainer.lightning_module)

    def on_advance_end(self) -> None:
        assert self.data is not None and self.fetcher is not None
        # At `max_steps` Lightning ends the epoch early. A longer run would have gone on with it.
        unfinished = not (private.is_last_batch(self.trainer) or self.fetcher.done)
        self._fixed = self.position() if unfinished else None
        self.place = AFTER_EPOCH
        self.data.end_epoch()
        self.logged.before_epoch_end()
        super().on_advance_end()
        self.logged.after_epoch_end()
        self.place = BETWEEN_EPOCHS

    def on_run_end(self) -> None:
        self._fixed = self.position()  # Teardown resets the loaders.
        super().on_run_end()
        received = self.trainer.strategy.group.agree("ending training", signals.received(self.trainer))
        # A requeued job would train on after an early stop.
        signals.stop_if_signalled(self.trainer, received & signals.TERMINATE if self.trainer.should_stop else received)

    def teardown(self) -> None:
        super().teardown()
        self.data = None

    def on_save_checkpoint(self) -> dict[str, Any]:
        """Return rank 0's loader state, for Lightning's own strategies to resume from."""
        states = (position := self.position()) and position["data"]["states"]
        return {"combined_loader": states} if states else {}

    @contextlib.contextmanager
    def loading_states(self) -> Iterator[None]:
        """Start tracking new loaders, around Lightning's last step before it makes their first iterator."""
        self.release_loaders()
        first, self.data = self.data is None, DataPosition(self.combined_loader, self.trainer.strategy.root_device)
        epoch = self.epoch_progress.current.processed
        if first and epoch:  # Lightning sets the epoch only later, when workers have the order of epoch 0.
            self.data.set_epoch(epoch)
        yield
        self.data.before_iter(epoch)

    def _layout(self) -> list[Any]:
        assert self.data is not None
        return [self.trainer.world_size, self.data.layout]

    def _set_counters(self, saved: dict[str, Any]) -> None:
        """Set Lightning's progress counters to a saved position, in place of its own resuming."""
        epoch_loop, place = self.epoch_loop, saved["place"]
        for loop in (self, epoch_loop, *(getattr(epoch_loop, name) for name in _INNER_LOOPS)):
            loop.on_iteration_done()  # Turns off Lightning's own resuming.
        self.continues_epoch = place not in (BETWEEN_EPOCHS, AFTER_EPOCH)
        self.place = AFTER_BATCH if place == IN_BATCH else place
        self.logged.restore(saved["logged"], totals=self.continues_epoch)
        for epochs in (self.epoch_progress.total, self.epoch_progress.current):
            _set(epochs, saved["epoch"])
            epochs.ready = epochs.started = saved["epoch"] + (place != BETWEEN_EPOCHS)
        _set(epoch_loop.batch_progress.total, epoch_loop.batch_progress.total.ready)
        _set(epoch_loop.batch_progress.current, saved["batches"])
        epoch_loop.batch_progress.is_last_batch = saved["last_batch"]
        if place == IN_BATCH:
            self._warn(
                "The checkpoint was saved in the middle of a batch, and that batch is not run again. For an exact "
                "resume, save in `on_train_batch_end`."
            )
        if place == AFTER_EPOCH:
            self.epoch_progress.increment_processed()
            epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            self.epoch_progress.increment_completed()
            self.place = BETWEEN_EPOCHS
            self._fixed = saved | {"place": BETWEEN_EPOCHS, "epoch": saved["epoch"] + 1}

    def _restore_data(self, data: DataPosition, saved: dict[str, Any]) -> None:
        """Move the loaders to a saved position, or warn if it does not fit them. Collective."""
        progress = self.epoch_loop.batch_progress
        mid_epoch = self.continues_epoch and not saved["last_batch"]
        self.loaded_in_epoch = saved["loaded_in_epoch"]
        if not self.continues_epoch and self.reloads_data:
            return
        self.epoch_loop.retry_from = None
        if self.trainer.strategy.group.agree("comparing the loaders", saved["layout"] != self._layout()):
            if mid_epoch or data.spans_epochs:
                self._warn(
                    f"{_UNFINISHED if mid_epoch else 'You are resuming'}, with {_difference(saved, self._layout())}. "
                    "The saved position in the data does not carry over, so the loader starts from its first batch."
                )
            if mid_epoch and self.max_batches != float("inf"):
                progress.reset_on_run()
                self.place = BETWEEN_BATCHES
            elif self.continues_epoch and self.max_batches != float("inf"):
                _set(progress.current, int(self.max_batches))
            return
        data.restore(saved["data"], self.fetcher, saved["batches"] if mid_epoch else 0)
        if not self.continues_epoch:
            data.end_epoch()
        if not mid_epoch:
            self.epoch_loop.retry_from = {}
        elif limitation := data.limitation():
            self._warn(
                f"{_UNFINISHED}, and the training loader has no state to restore. {limitation}. Use "
                "`torchdata.stateful_dataloader.StatefulDataLoader` (`pip install torchdata`), "
                "or resume from the end of an epoch."
            )

    def _warn(self, message: str) -> None:
        if self.trainer.is_global_zero:
            warnings.warn(message, stacklevel=2)


class EpochLoop(private.EpochLoopHooks):
    """Lightning's loop over batches, in which the ranks agree on stopping and a resumed epoch goes on."""

    trainer: Any
    _deferred: list[Callable[[], None]]
    _validation_is_due: bool | None = None  # Decided once for each batch.
    retry_from: dict[str, Any] | None  # Not None while a loader may still hold the position of a finished epoch.

    @property
    def _outer(self) -> Any:
        return self.trainer.fit_loop

    def prepare(self) -> None:
        self._deferred, self.retry_from = [], None

    def defer(self, action: Callable[[], None]) -> None:
        """Run `action` once the module's hooks too have had their turn for this batch or validation."""
        self._deferred.append(action)

    def reset(self) -> None:
        if not self._outer.continues_epoch:
            super().reset()

    def on_run_start(self, data_fetcher: Any) -> None:
        outer = self._outer
        if not outer.continues_epoch:
            if self.trainer.current_epoch > 0 and not outer.is_resuming and not self.restarting:
                outer.data.before_iter(outer.epoch_progress.current.processed)
            if self.retry_from is not None:
                self.retry_from = outer.data.generators()
            super().on_run_start(data_fetcher)
            outer.place = BETWEEN_BATCHES
            return
        outer.continues_epoch, self.restarting = False, True  # So that Lightning keeps the iterator.
        super().on_run_start(data_fetcher)
        self.restarting = False
        if outer.place == AFTER_BATCH:
            self.on_advance_end(data_fetcher)

    def advance(self, data_fetcher: Any) -> None:
        outer = self._outer
        outer.place, outer.generators = IN_BATCH, None
        retry_from, self.retry_from = self.retry_from, None
        try:
            super().advance(data_fetcher)
        except StopIteration:
            if not retry_from or self.batch_progress.current.ready:
                raise
            # The loader applied the last epoch's position to this one, and found nothing left.
            outer.data.set_generators(retry_from)
            iter(data_fetcher)
            super().advance(data_fetcher)

    def on_advance_end(self, data_fetcher: Any) -> None:
        outer, trainer = self._outer, self.trainer
        outer.place = AFTER_BATCH
        outer.logged.merge()
        # Lightning's own strategies know a checkpoint of this place by a batch that is not yet counted as completed.
        self._count_completed(-1)
        try:
            self._run_deferred()
            flags = signals.received(trainer) | _STOP * bool(trainer.should_stop)
            flags = trainer.strategy.group.agree("ending a batch", flags)
            trainer.should_stop = bool(flags & _STOP)
            stops = trainer.should_stop and outer.can_stop_early
            if not (stops or self.global_step >= self.max_steps >= 0 or private.is_accumulating(trainer)):
                signals.stop_if_signalled(trainer, flags)
        finally:
            self._count_completed(1)

        if trainer.enable_validation:
            self._validation_is_due = self.should_validate(data_fetcher)
            outer.generators = outer.data.generators() if self._validation_is_due else None
        scheduled = not stops or self._validation_is_scheduled(data_fetcher)
        try:
            super().on_advance_end(data_fetcher)
        finally:
            self._validation_is_due = None
        outer.place = BETWEEN_BATCHES
        if scheduled or private.is_last_batch(trainer):  # A longer run would not have validated here otherwise.
            outer.generators = None
        self._run_deferred()

    def should_validate(self, data_fetcher: Any) -> bool:
        """Whether to validate after this batch, with the same answer on all ranks."""
        if self._validation_is_due is not None:
            return self._validation_is_due
        due = self.lightning_would_validate(data_fetcher)
        if private.validates_by_clock(self.trainer):  # Each rank has asked its own clock.
            return bool(self.trainer.strategy.group.agree("deciding whether to validate", due))
        return due

    def _validation_is_scheduled(self, data_fetcher: Any) -> bool:
        """Whether Lightning would validate here even if the run were not stopping."""
        self.trainer.should_stop = False
        scheduled = self.lightning_would_validate(data_fetcher)
        self.trainer.should_stop = True
        return scheduled

    def before_fetch(self) -> None:
        self._outer.data.before_fetch(self._outer.fetcher)

    def _run_deferred(self) -> None:
        while self._deferred:
            self._deferred.pop(0)()

    def _count_completed(self, change: int) -> None:
        self.batch_progress.total.completed += change
        self.batch_progress.current.completed += change


_INNER_LOOPS = ("val_loop", "automatic_optimization", "manual_optimization")


def _set(tracker: Any, count: int) -> None:
    tracker.reset()
    tracker.increment_by(count)


def _difference(saved: dict[str, Any], layout: list[Any]) -> str:
    if (before := saved["layout"][0]) != layout[0]:
        return f"{layout[0]} rank(s) in place of {before}"
    return "a loader of another kind, length, batch size or number of workers"
