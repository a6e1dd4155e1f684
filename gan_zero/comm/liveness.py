"""The one watcher of the other ranks: it names a rank that was lost, and stops this one from waiting for it.

| What happened to it    | The sign                                               | What this rank does              |
|------------------------|--------------------------------------------------------|----------------------------------|
| Its process ended      | Gloo's sockets close. Under NCCL, so do the lifelines. | Raises, with its last words.     |
| It failed, but stays   | Its notice on the store; see `deadlocks`.              | Raises, with its last words.     |
| It is in a barrier     | It has entered more collectives, and fewer agreements. | That rank's watcher answers.     |
| It has left the trace  | It waits in an agreement, and has taken fewer steps.   | This rank's watcher answers.     |
| It is slow             | It has begun fewer agreements or steps.                | Warns, and waits.                |
| It is silent           | Its heartbeat on the store stops.                      | Warns. With a time limit, exits. |
"""

import contextlib
import logging
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from gan_zero import torch_private
from gan_zero.comm import threads
from gan_zero.comm.deadlocks import Deadlocks
from gan_zero.comm.errors import is_lost_connection
from gan_zero.comm.heartbeats import BEAT_SECONDS, LEFT, Heartbeats, Verdict, describe, wait_until_fetched
from gan_zero.comm.interruption import Interruption, abort_communicators, hang_up
from gan_zero.comm.lifelines import Lifelines
from gan_zero.comm.silence import Silences
from gan_zero.comm.store import SilentStoreError, Store
from gan_zero.comm.trace import Trace
from gan_zero.comm.waits import Waits

_log = logging.getLogger(__name__)
_TICK_SECONDS = 0.1
_GRACE_SECONDS = 15.0  # Beyond `collective_timeout`, so that an agreement, which can raise, gives up first.
_DRAIN_SECONDS = 5.0
_LEAST_SILENCE = 8 * BEAT_SECONDS
_STUCK = "Its GPU is stuck in a collective."


class Liveness:
    """It runs until its process group is destroyed, or the process ends."""

    def __init__(self, store: dist.Store, world: dist.ProcessGroup, lifelines: Lifelines | None) -> None:
        self.rank, self.size = world.rank(), world.size()
        self.heartbeats = Heartbeats(Store(store), self.rank, self.size)
        self.waits = Waits(self.heartbeats, torch_private.timeout_of(world).total_seconds())
        self.trace = Trace(self.heartbeats.rounds, self._count_queued)
        self.deadlocks = Deadlocks(self.heartbeats, self.waits, self.trace, self.interrupt)
        self.subgroups: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()  # Those that gan_zero has made.
        self.at_end: Callable[[], None] = lambda: None
        self.breakdown: str | None = None  # Why collectives that are queued may never end.
        self._world, self._lifelines, self._process = weakref.ref(world), lifelines, os.getpid()
        self._silences = Silences(self.heartbeats)
        self._clock = self._watched_since = 0.0  # It stops when the whole job is suspended, as real time would not.
        self._allowed_silences: list[float] = []  # Of those who are watching.
        self._guard: tuple[Callable[[], bool], float] | None = None
        self._is_interrupted = False
        self._parting_words, self._parting = "", threading.RLock()
        # Rank 0's store would go down with the process group, as in a `finally` block, before the error is on it.
        self._finalizer = weakref.finalize(world, lambda store: self._part(), torch_private.default_store())
        self._finalizer.atexit = False
        self._closing = threading.Event()
        self._interruption = None if lifelines is None else Interruption(self._explain_interruption)
        # NCCL's backend still knows its count of collectives once the process group has been destroyed.
        self._nccl = None if lifelines is None else torch_private.backend_of(world, torch.device("cuda"))
        self._drained = 0  # `_count_all` when the device was last known to be idle.
        # Two threads, because a silent store holds up its caller.
        self._store_thread = threads.start(self._use_the_store)
        self._clock_thread = threads.start(self._keep_time)

    # What the rest of `comm` asks.

    def guard(self, is_training: Callable[[], bool], timeout: float) -> None:
        self._guard = (is_training, timeout + _GRACE_SECONDS) if math.isfinite(timeout) else None
        self._watched_since = self._clock

    def behind(self, series: str, first: int | None = None) -> list[int]:
        """See `Heartbeats.behind`. None can be named once this has closed."""
        try:
            return self.heartbeats.behind(series, first) if self._is_running() else []
        except SilentStoreError:
            return [0]
        except RuntimeError:
            return []

    def blame_the_late(self, series: str) -> None:
        """The process group's timeout has closed the connections, which the others must not take for a death."""
        ended = f"The process group's timeout of {self.waits.limit:g} s has run out. Raise it if a rank was only slow."
        late = describe(self.behind(series), self.heartbeats.latest, "did not arrive")
        self.heartbeats.propose(late.followed_by(ended))

    @contextlib.contextmanager
    def watching(self, seconds: float) -> Iterator[None]:
        """In here, `silent(seconds)` can tell."""
        if self._allowed_silence() is None:
            self._watched_since = self._clock
        self._allowed_silences.append(seconds)
        try:
            yield
        finally:
            self._allowed_silences.remove(seconds)

    def silent(self, seconds: float) -> list[int]:
        allowed = max(seconds, _LEAST_SILENCE)
        return self._silences.find(self._clock, allowed) if self._clock - self._watched_since > allowed else []

    def diagnose(self, advice: str = "") -> Verdict:
        """A collective has just lost its connection: say which ranks are gone, and why.

        `advice` is added unless a death or an error explains it, as the ranks may then have done different things.
        """
        if self._interruption is not None:
            self._interruption.is_noticed.set()
        verdict = self.heartbeats.find_verdict()
        self.breakdown = verdict.text
        return verdict if verdict.names_a_cause else verdict.followed_by(advice)

    @contextlib.contextmanager
    def draining(self) -> Iterator[None]:
        if self._nccl is None:
            yield
            return
        timers = [
            threading.Timer(_DRAIN_SECONDS, abort_communicators),
            threading.Timer(2 * _DRAIN_SECONDS, self._exit, [f"{_STUCK} {self.breakdown}"]),
        ]
        for timer in timers if self.breakdown is not None else ():
            timer.start()
        try:
            yield
        finally:
            for timer in timers:
                timer.cancel()
        self._drained = self._count_all()

    def interrupt(self, cause: str | None = None) -> None:
        """From a thread of ours, under NCCL: raise in the main thread and abort, or failing that end the process."""
        if (interruption := self._interruption) is None or self._is_interrupted:
            return
        self._is_interrupted, self.breakdown = True, self.breakdown or cause
        if not (interruption.request() and interruption.is_noticed.wait(_DRAIN_SECONDS)):
            self._exit(f"{_STUCK} {self.breakdown or self.heartbeats.find_verdict().text}")

    def hang_up_subgroups(self) -> None:
        """Under gloo, a rank that waits for this one in a gather would not notice that it has given up."""
        for group in list(self.subgroups) if self._nccl is None else ():
            hang_up(group)

    def close(self) -> None:
        if self._closing.is_set():
            return
        self._finalizer.detach()
        self._part()
        self._closing.set()
        for thread in (self._store_thread, self._clock_thread):
            thread.join(timeout=2)

    # The thread that uses the store.

    def _use_the_store(self) -> None:
        try:
            while not self._closing.wait(BEAT_SECONDS) and self._is_running():
                self.waits.tick(BEAT_SECONDS)
                with contextlib.suppress(SilentStoreError):
                    self.heartbeats.beat()
                    self._silences.listen(self._clock, is_asked=self._allowed_silence() is not None)
                    self.deadlocks.look()
            if not self._parting_words:
                self._part()
        except RuntimeError:  # The store's host closed its sockets, which the collectives will notice too.
            pass
        finally:
            self._guard = None

    # The thread that keeps time.

    def _keep_time(self) -> None:
        while self._is_running():
            if self._lifelines is None:
                self._closing.wait(_TICK_SECONDS)
            else:
                self._lifelines.listen(_TICK_SECONDS)
                completable = max(self._lifelines.limit, self._drained)
                if self._count_all() > completable:
                    self.interrupt()
            if self._store_thread.is_alive():  # Once rank 0 has closed the store, silence says nothing of the others.
                self._clock += _TICK_SECONDS
                self._exit_if_a_node_is_silent()
        if self._lifelines is not None:
            # A process that ends with a traceback takes the collectives that it has only queued with it.
            failed = self.deadlocks.activity.fatal_error() is not None
            self._lifelines.leave(self._drained if failed else self._count_all())
        self._store_thread.join(timeout=2)  # Its last words come first.
        self.at_end()
        if not self._closing.is_set():  # The process stays, and DeepSpeed still holds those groups.
            self.hang_up_subgroups()

    def _exit_if_a_node_is_silent(self) -> None:
        if (guard := self._guard) is None or not guard[0]() or not (silent := self.silent(seconds := guard[1])):
            return
        if self._clock - self._silences.read_at > seconds / 2:
            cause = str(SilentStoreError())
        else:
            cause = (self.heartbeats.verdict or describe(silent, self.heartbeats.latest)).text
        advice = "Resume from the last checkpoint. If a rank was merely paused, raise `collective_timeout`."
        self._exit(f"No sign of life for {seconds:g} s. {cause} {advice}")

    # On any thread.

    def _is_running(self) -> bool:
        return not self._closing.is_set() and torch_private.is_alive(self._world())

    def _count_queued(self) -> int | None:
        """A stray collective blocks under gloo. NCCL returns at once, and would pair it with the others' next."""
        return None if self._nccl is None else torch_private.count_collectives(self._nccl)

    def _count_all(self) -> int:
        return (self._count_queued() or 0) + self.trace.steps

    def _part(self) -> None:
        """Say why this rank leaves the process group. A later error replaces a normal end, and nothing replaces it."""
        if os.getpid() != self._process:
            return
        with self._parting, contextlib.suppress(RuntimeError):
            error = self.deadlocks.activity.fatal_error() or self.deadlocks.activity.error_in_flight()
            if self._parting_words and (error is None or self._parting_words != LEFT):
                return
            if is_lost_connection(error) and self.breakdown is None:  # In a collective of the user's own.
                _log.error("gan_zero: rank %d lost another rank. %s", self.rank, self.diagnose().text)
            if error is not None or not self.heartbeats.words:
                self.deadlocks.stop(error)
            self._parting_words = self.heartbeats.words
            if self._parting_words != LEFT:
                self.deadlocks.post_stop()
                self.heartbeats.propose(self.heartbeats.describe_self())
                if self.rank == 0:
                    wait_until_fetched()

    def _allowed_silence(self) -> float | None:
        guarded = [guard[1]] if (guard := self._guard) is not None and guard[0]() else []
        return min(filter(math.isfinite, [*self._allowed_silences, *guarded]), default=None)

    def _explain_interruption(self) -> str:
        return f"Rank {self.rank} had to give up a collective on its GPU. {self.breakdown or self.diagnose().text}"

    def _exit(self, cause: str) -> None:
        """For a wait that can't be interrupted: end the process, as NCCL's own watchdog does."""
        os.write(2, f"gan_zero: rank {self.rank} is stopping. {cause}\n".encode())
        os._exit(1)
