"""Keeping the trainer out of compiled and captured code: what a loss logs is noted, and passed on afterwards."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor

from gan_zero.frameworks.lightning import private
from gan_zero.training.loop import LogEntry

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule as Base
else:
    Base = object


class Deferring(Base):
    """A `LightningModule` that can collect what it logs, and note which of the trainer's counters it reads."""

    _deferred_logs: list[LogEntry] | None = None
    _counters_read: dict[str, bool] | None = None

    def __init__(self) -> None:
        super().__init__()
        self._deferred_logs = self._counters_read = None

    def log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """Lightning's `log`. With `compile` or `cuda_graph` the value reaches the logger once the loss has run."""
        if self._deferred_logs is None:
            super().log(name, value, *args, **kwargs)
        else:
            self._deferred_logs.append((name, _snapshot(value), args, kwargs))

    @property
    def global_step(self) -> int:
        """The number of iterations done, across epochs and resumes."""
        if self._counters_read is not None:
            self._counters_read["self.global_step"] = True
        trainer = private.trainer_of(self)  # The compiler can't follow `super()` to a property.
        return trainer.global_step if trainer else 0

    @property
    def current_epoch(self) -> int:
        """The number of epochs done."""
        if self._counters_read is not None:
            self._counters_read["self.current_epoch"] = False
        trainer = private.trainer_of(self)
        return trainer.current_epoch if trainer else 0

    @contextlib.contextmanager
    def _deferring_logs(self) -> Iterator[list[LogEntry]]:
        """Yield a list that gets what the module logs in this block, in the logger's place."""
        entries: list[LogEntry] = []
        outer, self._deferred_logs = self._deferred_logs, entries
        try:
            yield entries
        finally:
            self._deferred_logs = outer

    @contextlib.contextmanager
    def _watching_counters(self) -> Iterator[dict[str, bool]]:
        """Yield a dict that gets the counters that are read in this block. See `Loop.watching_counters`."""
        counters: dict[str, bool] = {}
        outer, self._counters_read = self._counters_read, counters
        try:
            yield counters
        finally:
            self._counters_read = outer


def emit(module: Deferring, entries: Iterable[LogEntry]) -> None:
    """Log the entries that were deferred."""
    for name, value, args, kwargs in entries:
        Deferring.log(module, name, value, *args, **kwargs)  # A subclass's own `log` has seen them already.


def _snapshot(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value
