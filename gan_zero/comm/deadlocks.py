"""Evidence that a wait can never end, though every process is still there.

A rank that has stood still for a few seconds puts one of these notices on the store, and reads the others':

| Notice    | Who puts it                             | Who acts on it                                                 |
|-----------|-----------------------------------------|----------------------------------------------------------------|
| "waiting" | A rank that waits in an agreement.      | One in a step or collective that it has not entered answers.   |
| "in pass" | A rank that has followed the trace.     | One that has entered another collective instead calls a round. |
| "stopped" | A rank that has failed or has finished. | One that waits for it gives up, with its words.                |
"""

import contextlib
import logging
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from gan_zero.comm import activity, backends
from gan_zero.comm.backends import hang_up
from gan_zero.comm.errors import CollectiveError, is_lost_connection, quote
from gan_zero.comm.heartbeats import LEFT, Heartbeats, Verdict
from gan_zero.comm.trace import STEPS, Trace
from gan_zero.comm.waits import MAIN, Series, Waits

_log = logging.getLogger(__name__)


class Notice(NamedTuple):
    rounds: dict[str, int]  # Of the series in which the rank will get no further by itself.
    collectives: dict[str, int]
    cause: Verdict | None = None


class Deadlocks:
    def __init__(self, heartbeats: Heartbeats, waits: Waits, trace: Trace, exit: Callable[[str], NoReturn]) -> None:
        """`exit` prints a cause and ends the process, which is the only way out of a wait on the GPU."""
        self.activity = activity.Activity()
        self.answer: Callable[[int, bool], object] = lambda rounds, is_ahead: None
        self._trace = trace
        self._heartbeats, self._store, self._waits, self._exit = heartbeats, heartbeats.store, waits, exit
        self._stopped_at: dict[str, int] | None = None  # The counts of collectives, until this rank goes on.
        self._is_posted = self._stopped_by_itself = False
        self._lock = threading.RLock()

    # This rank stops, and may go on again, as when the script catches an error from `fit`.

    def stop(self, error: BaseException | None) -> None:
        with self._lock:
            self._heartbeats.words = LEFT if error is None else quote(error)
            self._stopped_at = activity.count_collectives()
            lost_another = error.missing if isinstance(error, CollectiveError) else is_lost_connection(error)
            self._stopped_by_itself = not lost_another
        self._heartbeats.publish()

    def enter(self) -> None:
        """This thread is about to take part in an agreement of the main series, or in a step."""
        self.activity.thread = threading.get_ident()
        if self._heartbeats.words:
            self._go_on()

    def _go_on(self) -> None:
        """Before a round, so that nobody who sees this rank in it can still find its notice."""
        with self._lock:
            self._stopped_at = None
            if self._is_posted:
                with contextlib.suppress(RuntimeError):
                    self._store.set("stopped", None)
                    self._store.get("stopped")  # A `set` does not wait for the store.
                    self._is_posted = False

    def recover(self) -> None:
        """All ranks have agreed again."""
        if self._heartbeats.words:
            self._go_on()
            self._heartbeats.words, self._stopped_by_itself = "", False

    def post_stop(self) -> None:
        with self._lock:
            if self._stopped_at is not None:
                rounds = self._heartbeats.rounds
                # A background save goes on after its rank has failed.
                rounds = {MAIN: rounds.get(MAIN, 0)} if activity.has_other_threads() else dict(rounds)
                self._is_posted = True
                self._store.set("stopped", Notice(rounds, self._stopped_at, self._heartbeats.describe_self()))

    def give_up_all(self, cause: str) -> None:
        """End all of gloo's collectives, as some that don't match have been started."""
        self._give_up([backend for backend in backends.watched().values() if not backends.is_nccl(backend)], cause)

    def _give_up(self, stuck: list[Any], cause: str) -> None:
        """End the waits in these backends. Gloo then raises an error of its own, so the cause is logged."""
        if any(map(backends.is_nccl, stuck)):
            self._exit(cause)
        if stuck:
            _log.error("gan_zero: rank %d is giving up a collective. %s", self._heartbeats.rank, cause)
        for backend in stuck:
            hang_up(backend)

    def recent_error(self) -> str | None:
        """What may have put this rank out of step."""
        if (error := self.activity.error_in_flight()) is not None:
            return quote(error)
        return None if self._heartbeats.words in ("", LEFT) else self._heartbeats.words

    # On the watcher's thread.

    def look(self) -> None:
        with self._lock:
            if self._stopped_at != activity.count_collectives():
                self._go_on()
        series, is_standing = dict(self._waits.series), self._waits.standstill.is_long
        if is_standing and MAIN in series:
            if series[MAIN].what:
                self._post_wait()
            else:
                self._answer_if_awaited()
            if self._stopped_at is None and self.activity.has_ended():
                self.stop(self.activity.fatal_error() or self.activity.error_in_flight())
            self.post_stop()
        waiting = [each for each in series.values() if each.standstill.is_long and each.what]
        if is_standing or waiting:
            self._give_up_on_a_stopped_rank(waiting)

    def _post_wait(self) -> None:
        """The notice of the rank with the fewest steps stands, as it concerns the most others."""
        mine, other = self._own_notice(), self._read("waiting")
        if other is None or (other.rounds[MAIN], -other.rounds[STEPS]) <= (mine.rounds[MAIN], -mine.rounds[STEPS]):
            self._store.set("waiting", mine)

    def _answer_if_awaited(self) -> None:
        """A slow rank is not mistaken for stuck, however slow."""
        mine = self._own_notice()
        rounds, steps = mine.rounds[MAIN], mine.rounds[STEPS]
        if (other := self._read("waiting")) is not None and other.rounds[MAIN] > rounds:
            if (is_ahead := steps > other.rounds[STEPS]) or self._is_in_a_stray_collective(other):
                self.answer(rounds, is_ahead)
        elif self._trace.is_open:
            other = self._read("in pass")
            if other is None or other.rounds[MAIN] != rounds or other.rounds[STEPS] < steps:
                self._store.set("in pass", mine)
            elif other.rounds[STEPS] > steps and self._is_in_a_stray_collective(other):
                self.answer(rounds, False)

    def _is_in_a_stray_collective(self, other: Notice) -> bool:
        return not self._trace.is_waiting and bool(activity.ahead_of(other.collectives))

    def _own_notice(self) -> Notice:
        return Notice(dict(self._heartbeats.rounds), activity.count_collectives())

    def _read(self, key: str) -> Notice | None:
        return None if (found := self._store.get(key)) is None else Notice(*found)

    def _give_up_on_a_stopped_rank(self, waiting: list[Series]) -> None:
        # Read before the notice, which a rank takes down before it lets this one get any further.
        rounds, before = dict(self._heartbeats.rounds), activity.count_collectives()
        # If an error has stopped this rank too, then the script catches it, and the other may be merely slow.
        if self._stopped_by_itself or (notice := self._read("stopped")) is None:
            return
        assert notice.cause is not None
        if (cause := Verdict(*notice.cause)).ranks == [self._heartbeats.rank]:
            return
        awaited = [each for each in waiting if rounds[each.name] > notice.rounds.get(each.name, rounds[each.name])]
        stuck = activity.ahead_of(notice.collectives) if before == activity.count_collectives() else []
        if not awaited and not stuck:
            return
        text = self._heartbeats.propose(cause).text
        for series in awaited:
            series.hang_up()
        self._give_up(stuck, text)
