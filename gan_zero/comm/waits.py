"""How long this rank has stood still, and the warning that names the ranks that hold it up."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

from gan_zero.comm import activity, threads
from gan_zero.comm.heartbeats import Heartbeats, describe
from gan_zero.comm.store import SilentStoreError
from gan_zero.comm.trace import STEPS

MAIN = "main"  # The series of the thread that trains.
WARNING_SECONDS = 30.0  # Each further warning comes after four times as long.
_PATIENCE_SECONDS = 3.0  # Without progress, before a rank looks for evidence that there will be none.
_log = logging.getLogger(__name__)


class Standstill:
    """For how long a position has stayed the same."""

    def __init__(self) -> None:
        self.seconds, self.warnings = 0.0, 0
        self.position: Any = None

    def tick(self, position: Any, seconds: float) -> None:
        """A position of `None` does not count as standing."""
        if position is None or position != self.position:
            self.position, self.seconds, self.warnings = position, 0.0, 0
        else:
            self.seconds += seconds

    @property
    def is_long(self) -> bool:
        return self.seconds > _PATIENCE_SECONDS

    def take_warning(self) -> bool:
        """True once for each warning that is due."""
        is_due = self.seconds >= WARNING_SECONDS * 4**self.warnings
        self.warnings += is_due
        return is_due


@dataclasses.dataclass
class Series:
    """What the watcher knows of a series of agreements."""

    name: str
    hang_up: Callable[[], None]
    what: str | None = None  # The call that this rank is waiting in.
    standstill: Standstill = dataclasses.field(default_factory=Standstill)


class Waits:
    def __init__(self, heartbeats: Heartbeats, limit: float) -> None:
        """`limit` is the process group's timeout."""
        self.series: dict[str, Series] = {}
        self.standstill = Standstill()  # Of the rank as a whole, which may wait in a collective of the user's.
        self.limit, self._heartbeats = limit, heartbeats

    def tick(self, seconds: float) -> None:
        rounds, all_series = self._heartbeats.rounds, list(self.series.values())
        self.standstill.tick((rounds.get(MAIN), activity.count_collectives(), self._heartbeats.words), seconds)
        for series in all_series:
            series.standstill.tick(rounds[series.name] if series.what else None, seconds)
            if series.standstill.take_warning():
                threads.start(self._warn, series.standstill, series)
        if self.standstill.take_warning() and not any(series.what for series in all_series):
            threads.start(self._warn, self.standstill, None)

    def _warn(self, standstill: Standstill, series: Series | None) -> None:
        """The first rank to ask speaks for all, so that only one reads every rank's beats."""
        heartbeats, position, seconds = self._heartbeats, standstill.position, standstill.seconds
        doing = f"has waited {seconds:.0f} s in {series.what}" if series else f"has stood still for {seconds:.0f} s"
        occasion = (
            f"{series.name}/{position}" if series else f"{heartbeats.rounds.get(MAIN)}/{heartbeats.rounds[STEPS]}"
        )
        try:
            speaker = heartbeats.store.set_default(f"speaker/{occasion}/{standstill.warnings}", heartbeats.rank)
            cause = self._name_the_late(series) if speaker == heartbeats.rank else ""
        except SilentStoreError as error:
            cause = str(error) if heartbeats.rank == 1 else ""
        except RuntimeError:  # The store's host has ended, which a collective would have noticed.
            return
        if cause and standstill.position == position:
            log_long_wait(heartbeats.rank, doing, cause, self.limit)

    def _name_the_late(self, series: Series | None) -> str:
        """The ranks that are silent, or have not begun this rank's round or step. It takes a few beats."""
        silent = self._heartbeats.find_silent()
        behind = sorted(set(self._heartbeats.behind(series.name if series else STEPS)) - set(silent))
        beats = self._heartbeats.latest
        slow = describe(behind, beats, "did not arrive yet, but gave signs of life")
        return slow.followed_by(describe(silent, beats).text).text


def log_long_wait(rank: int, doing: str, cause: str, limit: float) -> None:
    _log.warning("gan_zero: warning: rank %d %s. %s The process group's timeout is %g s.", rank, doing, cause, limit)
