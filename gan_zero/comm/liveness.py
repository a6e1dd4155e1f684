"""The one watcher of the other ranks: it names a rank that was lost, and stops this one from waiting for it.

| What happened to it    | The sign                                               | What this rank does              |
|------------------------|--------------------------------------------------------|----------------------------------|
| Its process ended      | Gloo's sockets close. Under NCCL, so do the lifelines. | Raises, with its last words.     |
| It failed, but stays   | Its notice on the store; see `deadlocks`.              | Raises, with its last words.     |
| It is in a barrier     | It has entered more collectives, and fewer agreements. | That rank's watcher answers.     |
| It has left the trace  | It waits in an agreement, and has taken fewer steps.   | This rank's watcher answers.     |
| It is slow             | It has begun fewer agreements or steps.                | Warns, and waits.                |
| It is silent           | Its heartbeat on the store stops.                      | Warns. With a time limit, exits. |

Under NCCL it prints the cause and ends the process in place of raising, as NCCL's own watchdog does. A collective that
a rank never joins can't be ended without leaving arbitrary numbers in its results, which the program might then save.
"""

import contextlib
import logging
import math
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import NoReturn

import torch
import torch.distributed as dist

from gan_zero import torch_private
from gan_zero.comm import threads
from gan_zero.comm.backends import hang_up, nccl_of
from gan_zero.comm.deadlocks import Deadlocks
from gan_zero.comm.errors import is_lost_connection
from gan_zero.comm.heartbeats import BEAT_SECONDS, LEFT, Heartbeats, Verdict, describe, wait_until_fetched
from gan_zero.comm.lifelines import NO_COLLECTIVE, Lifelines
from gan_zero.comm.silence import Silences
from gan_zero.comm.store import SilentStoreError, Store
from gan_zero.comm.trace import Trace
from gan_zero.comm.waits import Waits

_log = logging.getLogger(__name__)
_TICK_SECONDS = 0.1
_GRACE_SECONDS = 15.0  # Beyond `collective_timeout`, so that an agreement, which can raise, gives up first.
_DRAIN_SECONDS = 5.0  # For the GPU of a rank that has failed to finish its collectives.
_LEAST_SILENCE = 8 * BEAT_SECONDS
_exiting = threading.Lock()  # Several threads may find the same cause.


class Liveness:
    """It runs until its process group is destroyed, or the process ends."""

    def __init__(self, store: dist.Store, world: dist.ProcessGroup, lifelines: Lifelines | None) -> None:
        self.rank, self.size = world.rank(), world.size()
        self.heartbeats = Heartbeats(Store(store), self.rank, self.size)
        self.waits = Waits(self.heartbeats, torch_private.timeout_of(world).total_seconds())
        self.trace = Trace(self.heartbeats.rounds, self._count_queued)
        self.deadlocks = Deadlocks(self.heartbeats, self.waits, self.trace, self._exit)
        self.subgroups: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()  # Those that gan_zero has made.
        self.at_end: Callable[[], None] = lambda: None
        self.is_diagnosed = False  # Whether an error has already said why the collectives fail.
        self._world, self._lifelines, self._process = weakref.ref(world), lifelines, os.getpid()
        self._silences = Silences(self.heartbeats)
        self._clock = self._watched_since = 0.0  # It stops when the whole job is suspended, as real time would not.
        self._allowed_silences: list[float] = []  # Of those who are watching.
        self._guard: tuple[Callable[[], bool], float] | None = None
        self._parting_words, self._parting = "", threading.RLock()
        # Rank 0's store would go down with the process group, as in a `finally` block, before the error is on it.
        self._finalizer = weakref.finalize(world, lambda store: self._part(), torch_private.default_store())
        self._finalizer.atexit = False
        self._closing = threading.Event()
        # NCCL's backend still knows its count of collectives once the process group has been destroyed.
        self._nccl = nccl_of(world)
        self._drained = NO_COLLECTIVE  # `_count_all` when the device was last known to be idle.
        self._drain_deadline = math.inf
        # Two threads, because a silent store holds up its caller.
        self._store_thread = threads.start(self._use_the_store)
        self._clock_thread = threads.start(self._keep_time)

    # What the rest of `comm` asks.

    def exit_on_silence(self, is_training: Callable[[], bool], timeout: float) -> None:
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

    def diagnose(self) -> Verdict:
        """Say which ranks are gone, and why, after a connection has closed."""
        self.is_diagnosed = True
        return self.heartbeats.find_verdict()

    @contextlib.contextmanager
    def draining(self) -> Iterator[None]:
        """Around a wait for the whole device. The collectives so far then need no other rank."""
        yield
        self._drained = self._count_all()

    def exit_under_nccl(self, cause: str) -> None:
        """End the process if its GPU may hold a collective that never ends. Under gloo, return."""
        if self._nccl is not None:
            self._exit(cause)

    def hang_up_subgroups(self) -> None:
        """Under gloo, a rank that waits for this one in a gather would not notice that it has given up."""
        for group in list(self.subgroups) if self._nccl is None else ():
            hang_up(group)

    def close(self) -> None:
        if self._closing.is_set():
            return
        self._finalizer.detach()
        self._part()
        self._drain_after_a_failure()
        self._closing.set()
        for thread in (self._store_thread, self._clock_thread):
            thread.join(timeout=2)

    def _drain_after_a_failure(self) -> None:
        """Let the GPU finish its collectives. The others, which may be handling the same error, then need not stop."""
        if self._nccl is not None and self._is_running() and self.deadlocks.activity.fatal_error() is not None:
            self._drain_deadline = time.monotonic() + _DRAIN_SECONDS
            with contextlib.suppress(RuntimeError), self.draining():  # The failure may be CUDA's.
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
            self._drain_deadline = math.inf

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
                if self._count_all() > max(self._lifelines.limit, self._drained):
                    self._exit(self.diagnose().text)
                if time.monotonic() > self._drain_deadline:
                    self._exit("It has failed, and its GPU waits in a collective.")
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
        self._exit(f"No sign of life for {seconds:g} s. {cause} {advice}", finishes_saving=False)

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
            if is_lost_connection(error) and not self.is_diagnosed:  # In a collective of the user's own.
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

    def _exit(self, cause: str, *, finishes_saving: bool = True) -> NoReturn:
        """Print the cause and end the process, without running the program's handlers."""
        with _exiting:
            try:
                if (error := self.deadlocks.activity.error_in_flight()) and not is_lost_connection(error):
                    os.write(2, "".join(traceback.format_exception(error)).encode(errors="replace"))
                os.write(2, f"gan_zero: rank {self.rank} is stopping. {cause}\n".encode(errors="replace"))
                self.heartbeats.propose(Verdict([], cause))  # Or the others would blame this rank.
                if finishes_saving:
                    self._finish_saving()
                if self.rank == 0:
                    wait_until_fetched()
                sys.stdout.flush()
            finally:
                os._exit(1)

    def _finish_saving(self) -> None:
        """Wait for a background save. It has its own copy from before the fault, and needs no GPU."""
        deadline = time.monotonic() + self.waits.limit
        while threads.is_saving() and time.monotonic() < deadline:
            with contextlib.suppress(RuntimeError):
                self.heartbeats.beat()  # This may be the thread that beats.
            time.sleep(BEAT_SECONDS)
