"""The watcher: it ends this rank's wait for another rank that will never come, and says why.

| The other rank            | How that shows                                | What happens                            |
|---------------------------|-----------------------------------------------|-----------------------------------------|
| Has ended                 | Gloo's sockets close, or the `PeerSockets`.   | This rank raises, and quotes its error. |
| Has failed, but stays     | Its "stopped" notice on the store.            | The same.                               |
| Is in a barrier, say      | More collectives than the "waiting" notice.   | Its watcher joins the agreement for it. |
| Is further in the trace   | A higher count than the "waiting" notice.     | The same.                               |
| Is in a barrier in a pass | More collectives than the "in pass" notice.   | Its watcher begins an agreement.        |
| Is slow                   | Its heartbeat has lower counts.               | This rank warns, and waits.             |
| Is silent                 | Its heartbeat stops.                          | A warning. With a time limit, an exit.  |

A rank posts and reads notices only once it has made no progress for a few seconds.

Under NCCL the watcher prints the cause and ends the process in place of raising, as NCCL's own watchdog does. A
collective that a rank never joins can't be ended without leaving arbitrary numbers in its results, which the program
might then save.
"""

import contextlib
import dataclasses
import logging
import math
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist

from gan_zero import torch_private
from gan_zero.comm import backends, liveness
from gan_zero.comm.errors import CollectiveError, is_lost_connection, quote
from gan_zero.comm.liveness import EXITED, Diagnosis, Heartbeats, PeerSockets, StoreTimeoutError, TimedStore
from gan_zero.comm.trace import TRACED, Trace
from gan_zero.comm.tree import Tree

MAIN = "main"  # The series of agreements of the thread that trains.
SAVE_THREAD = "gan-zero-save"  # The name of a background save's thread, which an exit waits for.
WARNING_SECONDS = 30.0  # Each further warning comes after four times as long.
_STALL_SECONDS = 3.0  # Without progress, before a rank looks for evidence that there will be none.
_GRACE_SECONDS = 15.0  # Beyond `collective_timeout`, so that an agreement, which can raise, gives up first.
_DRAIN_SECONDS = 5.0  # For the GPU of a rank that has failed to finish its collectives.
_SHORTEST_SILENCE = 4.0  # The least that counts, however short the time limit.
_log = logging.getLogger(__name__)
_exiting = threading.Lock()  # Several threads may find the same cause.


@dataclasses.dataclass
class Stall:
    """For how long a measure of progress has stayed the same."""

    progress: Any = None
    seconds: float = 0.0
    warnings: int = 0

    def tick(self, progress: Any) -> bool:
        """Count one heartbeat, unless `progress` is `None` or new. Returns whether a warning is now due."""
        if progress is None or progress != self.progress:
            self.progress, self.seconds, self.warnings = progress, 0.0, 0
            return False
        self.seconds += liveness.BEAT_SECONDS
        is_due = self.seconds >= WARNING_SECONDS * 4**self.warnings
        self.warnings += is_due
        return is_due

    @property
    def is_long(self) -> bool:
        return self.seconds > _STALL_SECONDS


@dataclasses.dataclass
class Series:
    """What the watcher knows of an `Agreement`."""

    name: str
    tree: Tree
    answer: Callable[[int, bool], None]  # `Agreement.answer`
    what: str | None = None  # The call that this rank is waiting in.
    stall: Stall = dataclasses.field(default_factory=Stall)


class Notice(NamedTuple):
    """Where a rank has stalled or stopped."""

    rounds: dict[str, int]  # Of each series in which it will get no further by itself.
    collectives: dict[str, int]  # See `backends.count_collectives`.
    cause: Diagnosis | None = None


class Watcher:
    """Watches the other ranks on daemon threads, until its process group is destroyed or the process ends."""

    def __init__(self, store: dist.Store, world: dist.ProcessGroup, sockets: PeerSockets | None) -> None:
        self.rank, self.size = world.rank(), world.size()
        self._store = TimedStore(store)
        self.heartbeats = Heartbeats(self._store, self.rank, self.size)
        self.trace = Trace(self.heartbeats.rounds, self._count_queued)
        self.series: dict[str, Series] = {}
        self.subgroups: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()  # Those that gan_zero has made.
        self.is_diagnosed = False  # Whether an error has already said why the collectives fail.
        self._world, self._process = weakref.ref(world), os.getpid()
        self._timeout = torch_private.timeout_of(world).total_seconds()
        self._stall = Stall()  # Of the rank as a whole, which may wait in a collective of the user's.
        self._silence_limit: tuple[Callable[[], bool], float] = (lambda: False), math.inf

        self._training_thread = threading.get_ident()  # The latest to have made a collective call.
        self._earlier_error = getattr(sys, "last_value", None)  # As a notebook has, from any cell that failed.
        self._stopped_at: dict[str, int] | None = None  # The counts of collectives, until this rank goes on.
        self._is_stop_posted = self._stopped_by_itself = False
        self._stop_lock = threading.RLock()
        self._announced, self._announce_lock = "", threading.RLock()  # The reason that `_announce_exit` has given.

        self._nccl = backends.nccl_of(world)  # It keeps its count of collectives after the group is destroyed.
        self._drained = liveness.NO_COLLECTIVE  # `_count_started` when the device was last known to be idle.
        self._drain_deadline = math.inf

        # Rank 0's store would go down with the process group, as in a `finally` block, before the error is on it.
        self._finalizer = weakref.finalize(world, lambda store: self._announce_exit(), torch_private.default_store())
        self._finalizer.atexit = False
        self._closing = threading.Event()
        self._threads = [liveness.start_daemon(self._watch_store)]
        if sockets is not None:
            self._threads.append(liveness.start_daemon(self._watch_sockets, sockets))

    def close(self) -> None:
        """Tell the other ranks that this one is leaving, and stop watching them."""
        if self._closing.is_set():
            return
        self._finalizer.detach()
        self._announce_exit()
        if self._nccl is not None and self._is_running() and self._fatal_error() is not None:
            # Let the GPU finish its collectives. The others, which may be handling the same error, then need not stop.
            self._drain_deadline = time.monotonic() + _DRAIN_SECONDS
            with contextlib.suppress(RuntimeError), self.draining():  # The error may be CUDA's.
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
            self._drain_deadline = math.inf
        self._closing.set()
        for thread in self._threads:
            thread.join(timeout=2)

    def _is_running(self) -> bool:
        return not self._closing.is_set() and torch_private.is_alive(self._world())

    def is_healthy(self) -> bool:
        """Whether this rank has its process group, and has neither failed nor lost another rank."""
        has_failed = self.heartbeats.stop_reason or self._fatal_error() or self.error_in_flight() or self.is_diagnosed
        return self._is_running() and not has_failed

    # Questions about the other ranks.

    def late_ranks(self, series: str, first: int | None = None) -> list[int]:
        """`Heartbeats.late_ranks`, but it never raises, and names none once the watcher has closed."""
        try:
            return self.heartbeats.late_ranks(series, first) if self._is_running() else []
        except RuntimeError as error:
            return [0] if isinstance(error, StoreTimeoutError) else []

    def silent_ranks(self, seconds: float) -> list[int]:
        """`Heartbeats.silent_ranks`, for at least the time that a few heartbeats take."""
        return self.heartbeats.silent_ranks(max(seconds, _SHORTEST_SILENCE))

    def diagnose(self) -> Diagnosis:
        """Say which ranks are gone, and why, after a connection has closed."""
        self.is_diagnosed = True
        return self.heartbeats.diagnose()

    def record_timeout(self, series: str) -> None:
        """Blame the late ranks for the process group's timeout. The others would take its effects for a death."""
        ended = f"The process group's timeout of {self._timeout:g} s has run out. Raise it if a rank was only slow."
        self.heartbeats.record(self.heartbeats.describe(self.late_ranks(series), "did not arrive").followed_by(ended))

    # This rank stops, and may go on again, as when the script catches an error from `fit`.

    def report_stop(self, error: BaseException | None) -> None:
        """Mark this rank as stopped by this error, or as finished. Ranks that wait for it will give up."""
        with self._stop_lock:
            self.heartbeats.stop_reason = EXITED if error is None else quote(error)
            self._stopped_at = backends.count_collectives()
            lost_another = error.missing if isinstance(error, CollectiveError) else is_lost_connection(error)
            self._stopped_by_itself = not lost_another
        self.heartbeats.publish()

    def before_collective(self) -> None:
        """Note that this thread trains, and is about to enter an agreement or a traced collective."""
        self._training_thread = threading.get_ident()
        if self.heartbeats.stop_reason:
            self._withdraw_stop()  # First, so that no rank that sees this one in the collective still finds its notice.

    def after_agreement(self) -> None:
        """Forget why this rank had stopped, as all ranks have agreed again."""
        if self.heartbeats.stop_reason:
            self._withdraw_stop()
            self.heartbeats.stop_reason, self._stopped_by_itself = "", False
            self.heartbeats.publish()  # Or a rank that is lost before its next beat would be blamed for the old error.

    def _post_stop(self) -> None:
        with self._stop_lock:
            if self._stopped_at is None:
                return
            rounds = dict(self.heartbeats.rounds)
            # A background save goes on after its rank has failed, as does any thread that is not a daemon.
            if any(not each.daemon and each is not threading.main_thread() for each in threading.enumerate()):
                rounds = {MAIN: rounds.get(MAIN, 0)}
            self._is_stop_posted = True
            self.heartbeats.publish()
            self._store.set("stopped", Notice(rounds, self._stopped_at, self.heartbeats.describe([self.rank])))

    def _withdraw_stop(self) -> None:
        with self._stop_lock, contextlib.suppress(RuntimeError):
            self._stopped_at = None
            if self._is_stop_posted:
                self._store.set("stopped", None)
                self._store.get("stopped")  # A `set` does not wait for the store.
                self._is_stop_posted = False

    def _announce_exit(self) -> None:
        """Say why this rank leaves the process group. A later error replaces a normal end, and nothing replaces it."""
        if os.getpid() != self._process:
            return
        with self._announce_lock, contextlib.suppress(RuntimeError):
            error = self._fatal_error() or self.error_in_flight()
            if self._announced and (error is None or self._announced != EXITED):
                return
            if is_lost_connection(error) and not self.is_diagnosed:  # In a collective of the user's own.
                _log.error("gan_zero: rank %d lost another rank. %s", self.rank, self.diagnose().text)
            if error is not None or not self.heartbeats.stop_reason:
                self.report_stop(error)
            self._announced = self.heartbeats.stop_reason
            if self._announced != EXITED:
                self._post_stop()
                self.heartbeats.record(self.heartbeats.describe([self.rank]))
                if self.rank == 0:
                    self.heartbeats.wait_for_readers()

    # What the training thread is doing. Python has no hook for any of this, so another thread has to look.

    def error_in_flight(self) -> BaseException | None:
        """The error whose `except` or `finally` block is running. That alone does not show that the rank has failed."""
        error: Any = sys._current_exceptions().get(self._training_thread)  # noqa: SLF001
        error = error[1] if isinstance(error, tuple) else error  # A tuple before Python 3.12.
        if isinstance(error, SystemExit):
            return (error.__context__ or error) if error.code else None
        return None if isinstance(error, GeneratorExit) else error

    def recent_error(self) -> str | None:
        """The error that may have put this rank out of step: one that it is handling, or that has stopped it."""
        if (error := self.error_in_flight()) is not None:
            return quote(error)
        return None if self.heartbeats.stop_reason in ("", EXITED) else self.heartbeats.stop_reason

    def _fatal_error(self) -> BaseException | None:
        """The error whose traceback the process is ending with."""
        error = getattr(sys, "last_value", None)
        return None if error is self._earlier_error else error

    def _has_script_ended(self) -> bool:
        """Whether the process only stays to wait for a thread, or for NCCL's other ranks in `destroy_process_group`."""
        if self._fatal_error() is not None and not threading.main_thread().is_alive():
            return True
        innermost = sys._current_frames().get(self._training_thread)  # noqa: SLF001
        for frame, _ in () if innermost is None else traceback.walk_stack(innermost):
            place = frame.f_globals.get("__name__"), frame.f_code.co_name
            if place == ("threading", "_shutdown"):  # After a background save, the rank still serves the others' reads.
                others = (each for each in threading.enumerate() if each is not threading.main_thread())
                return any(not each.daemon and each.name != SAVE_THREAD for each in others)
            if place == (dist.destroy_process_group.__module__, "destroy_process_group"):
                return frame.f_locals.get("group") in (None, dist.group.WORLD)
        return False

    # The thread that watches the store.

    def _watch_store(self) -> None:
        has_store = True
        while not self._closing.wait(liveness.BEAT_SECONDS) and self._is_running():
            try:
                if has_store:
                    self._tick()
            except RuntimeError:  # The store's host has closed its sockets, which the collectives will notice too.
                has_store = False
        if has_store and not self._announced:
            self._announce_exit()
        if not self._closing.is_set() and MAIN in self.series:
            # The process stays after `destroy_process_group`, which knows nothing of these connections.
            self.series[MAIN].tree.close()
            self.disconnect_subgroups()

    def _tick(self) -> None:
        """Beat once, and act on any stall or silence."""
        rounds, all_series = self.heartbeats.rounds, list(self.series.values())
        for series in all_series:
            if series.stall.tick(rounds[series.name] if series.what else None):
                self._warn(series.stall, series.name, f"has waited {series.stall.seconds:.0f} s in {series.what}")
        progress = rounds.get(MAIN), backends.count_collectives(), self.heartbeats.stop_reason
        if self._stall.tick(progress) and not any(series.what for series in all_series):
            self._warn(self._stall, TRACED, f"has stood still for {self._stall.seconds:.0f} s")
        with contextlib.suppress(StoreTimeoutError):
            self.heartbeats.beat()
            self._exchange_notices(all_series)
        is_training, seconds = self._silence_limit
        if is_training() and self.silent_ranks(seconds):
            cause = f"No sign of life for {seconds:g} s. {self.heartbeats.describe_silence(seconds)}"
            advice = "Resume from the last checkpoint. If a rank was merely paused, raise `collective_timeout`."
            self._exit(f"{cause} {advice}", finishes_saving=False)

    def exit_on_silence(self, is_training: Callable[[], bool], timeout: float) -> None:
        """While `is_training()`, end the process if another rank is silent for somewhat longer than `timeout`."""
        self._silence_limit = is_training, timeout + _GRACE_SECONDS

    def _warn(self, stall: Stall, series: str, doing: str) -> None:
        """Log which ranks hold this one up. Only the first rank to ask does, as it has to read every heartbeat."""
        heartbeats, cause = self.heartbeats, ""
        occasion = f"{series}/{heartbeats.rounds[series]}/{heartbeats.rounds.get(MAIN) if series == TRACED else ''}"
        try:
            if self._store.set_default(f"warning/{occasion}/{stall.warnings}", self.rank) == self.rank:
                late, silent = heartbeats.late_ranks(series), heartbeats.silent_ranks()
                slow = heartbeats.describe(sorted({*late} - {*silent}), "did not arrive yet, but gave signs of life")
                cause = slow.followed_by(heartbeats.describe(silent).text).text
        except StoreTimeoutError as error:
            cause = str(error) if self.rank == 1 else ""
        if cause:
            log_long_wait(self.rank, doing, cause, self._timeout)

    def _exchange_notices(self, all_series: list[Series]) -> None:
        """If this rank has stalled, post where, and look for proof that it or another waits in vain."""
        with self._stop_lock:
            if self._stopped_at != backends.count_collectives():
                self._withdraw_stop()
        if self._stall.is_long and (main := self.series.get(MAIN)) is not None:
            mine = Notice(dict(self.heartbeats.rounds), backends.count_collectives())
            if main.what:
                self._post_waiting(mine)
            else:
                self._answer_if_stuck(main, mine)
            if self._stopped_at is None and not main.what and self._has_script_ended():
                self.report_stop(self._fatal_error() or self.error_in_flight())
            self._post_stop()
        waiting = [series for series in all_series if series.stall.is_long and series.what]
        if self._stall.is_long or waiting:
            self._give_up_on_a_stopped_rank(waiting)

    def _read_notice(self, key: str) -> Notice | None:
        return None if (found := self._store.get(key)) is None else Notice(*found)

    def _post_waiting(self, mine: Notice) -> None:
        """Post that this rank waits in an agreement, unless a rank that is earlier in the trace has posted so."""
        other = self._read_notice("waiting")
        if other is None or (other.rounds[MAIN], -other.rounds[TRACED]) <= (mine.rounds[MAIN], -mine.rounds[TRACED]):
            self._store.set("waiting", mine)

    def _answer_if_stuck(self, main: Series, mine: Notice) -> None:
        """Take part in an agreement for the training thread, if it is in a collective that another rank won't enter.

        That takes proof from the other's notice, so a slow rank is never taken for stuck.
        """
        rounds, traced = mine.rounds[MAIN], mine.rounds[TRACED]
        # The answer gets a thread of its own, because it waits for every rank and the heartbeats must go on.
        if (other := self._read_notice("waiting")) is not None and other.rounds[MAIN] > rounds:
            if (is_ahead := traced > other.rounds[TRACED]) or self._is_in_a_stray_collective(other):
                liveness.start_daemon(main.answer, rounds, is_ahead)
        elif self.trace.is_open:
            other = self._read_notice("in pass")
            if other is None or other.rounds[MAIN] != rounds or other.rounds[TRACED] < traced:
                self._store.set("in pass", mine)
            elif other.rounds[TRACED] > traced and self._is_in_a_stray_collective(other):
                liveness.start_daemon(main.answer, rounds, False)

    def _is_in_a_stray_collective(self, other: Notice) -> bool:
        return not self.trace.is_waiting and bool(backends.ahead_of(other.collectives))

    def _give_up_on_a_stopped_rank(self, waiting: list[Series]) -> None:
        """End any wait in an agreement or a collective that a rank with a "stopped" notice has not entered."""
        # Read before the notice, which a rank withdraws before it lets this one get any further.
        rounds, before = dict(self.heartbeats.rounds), backends.count_collectives()
        # If an error has stopped this rank too, then the script catches it, and the other may be merely slow.
        if self._stopped_by_itself or (notice := self._read_notice("stopped")) is None:
            return
        assert notice.cause is not None
        if (cause := Diagnosis(*notice.cause)).ranks == [self.rank]:
            return
        awaited = [each for each in waiting if rounds[each.name] > notice.rounds.get(each.name, rounds[each.name])]
        stuck = backends.ahead_of(notice.collectives) if before == backends.count_collectives() else []
        if awaited or stuck:
            text = self.heartbeats.record(cause).text
            for series in awaited:
                series.tree.disconnect()
            self.abort_collectives(stuck, text)

    # The thread that watches the sockets, under NCCL.

    def _watch_sockets(self, sockets: PeerSockets) -> None:
        while self._is_running():
            sockets.poll()
            if self._count_started() > max(sockets.limit, self._drained):
                self._exit(self.diagnose().text)
            if time.monotonic() > self._drain_deadline:
                self._exit("It has failed, and its GPU waits in a collective.")
        # A process that ends with a traceback never finishes the collectives that it has only queued.
        sockets.leave(self._count_started() if self._fatal_error() is None else self._drained)

    @contextlib.contextmanager
    def draining(self) -> Iterator[None]:
        """A context around a wait for the whole device. Afterwards, the collectives so far need no other rank."""
        yield
        self._drained = self._count_started()

    def _count_queued(self) -> int | None:
        """The number of collectives on the process group, or `None` under gloo, where a stray one blocks its rank."""
        return None if self._nccl is None else torch_private.count_collectives(self._nccl)

    def _count_started(self) -> int:
        return (self._count_queued() or 0) + self.trace.traced

    # Ending a wait, on any thread.

    def abort_collectives(self, stuck: list[Any], cause: str) -> None:
        """End the waits in these backends. Gloo then raises an error of its own, so the cause is logged."""
        if any(map(backends.is_nccl, stuck)):
            self._exit(cause)
        if stuck:
            _log.error("gan_zero: rank %d is giving up a collective. %s", self.rank, cause)
        for backend in stuck:
            backends.disconnect(backend)

    def disconnect_subgroups(self) -> None:
        """Under gloo, make the ranks raise that wait for this one in a gather or a reduction."""
        for group in list(self.subgroups) if self._nccl is None else ():
            backends.disconnect(group)

    def exit_under_nccl(self, cause: str) -> None:
        """End the process, as its GPU may hold a collective that never ends. Under gloo, do nothing."""
        if self._nccl is not None:
            self._exit(cause)

    def _exit(self, cause: str, *, finishes_saving: bool = True) -> NoReturn:
        """Print the cause and end the process, without running the program's handlers."""
        with _exiting:
            try:
                if (error := self.error_in_flight()) and not is_lost_connection(error):
                    os.write(2, "".join(traceback.format_exception(error)).encode(errors="replace"))
                os.write(2, f"gan_zero: rank {self.rank} is stopping. {cause}\n".encode(errors="replace"))
                self.heartbeats.record(Diagnosis([], cause))  # Or the others would blame this rank.
                if finishes_saving:
                    self._finish_saving()
                if self.rank == 0:
                    self.heartbeats.wait_for_readers()
                sys.stdout.flush()
            finally:
                os._exit(1)

    def _finish_saving(self) -> None:
        """Wait for a background save. It has its own copy from before the fault, and needs no GPU."""
        deadline = time.monotonic() + self._timeout
        while any(thread.name == SAVE_THREAD for thread in threading.enumerate()) and time.monotonic() < deadline:
            self.heartbeats.publish()  # The thread that usually beats may be this one, or be waiting to exit too.
            time.sleep(liveness.BEAT_SECONDS)


def log_long_wait(rank: int, doing: str, cause: str, timeout: float) -> None:
    """Warn that this rank has waited for long. `timeout` is the process group's."""
    _log.warning("gan_zero: warning: rank %d %s. %s The process group's timeout is %g s.", rank, doing, cause, timeout)
