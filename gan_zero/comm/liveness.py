"""The one watcher of the other ranks: it names a rank that was lost, and stops this one from waiting for it.

| What happened to it   | The sign                                                | What this rank does          |
|-----------------------|---------------------------------------------------------|------------------------------|
| Its process ended     | Gloo's sockets close. Under NCCL, so do the lifelines.  | Raises, with its last words. |
| Its node went silent  | Its heartbeat on the store stops.                       | Raises, or exits if stuck.   |
| It is in a barrier    | It has entered more collectives, and fewer agreements.  | That rank's watcher answers. |
"""

import contextlib
import json
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from gan_zero import torch_private
from gan_zero.comm.heartbeats import BEAT_SECONDS, LEFT, Heartbeats, Verdict, describe
from gan_zero.comm.interruption import Interruption, abort_communicator
from gan_zero.comm.lifelines import Lifelines

_TICK_SECONDS = 0.1
_PATIENCE_SECONDS = 3.0  # Without progress, before a rank asks whether it is stuck in a barrier.
_GRACE_SECONDS = 15.0  # Beyond `collective_timeout`, so that an agreement, which can raise, gives up first.
_DRAIN_SECONDS = 5.0
_READINGS = 8  # Of all ranks' beats, within the silence that is allowed.
_STUCK = "Its GPU is stuck in a collective."


class Liveness:
    """It runs until its process group is destroyed, or the process ends."""

    def __init__(self, store: dist.Store, world: dist.ProcessGroup, lifelines: Lifelines | None) -> None:
        self.rank, self.size = world.rank(), world.size()
        self.heartbeats = Heartbeats(store, self.rank, self.size)
        self.breakdown: str | None = None  # Why collectives that are queued may never end.
        self._store, self._world, self._lifelines = store, weakref.ref(world), lifelines
        self._earlier_error = getattr(sys, "last_value", None)  # As a notebook has, from any cell that failed.
        self._beats_heard = self.heartbeats.latest
        self._clock = self._read_at = 0.0  # It stops when the whole job is suspended, as real time would not.
        self._heard = [0.0] * self.size
        self._allowed_silences: list[float] = []  # Of those who are watching. The beats are read only for them.
        self._guard: tuple[Callable[[], bool], float] | None = None
        self._answer: tuple[Callable[[], bool], Callable[[int], None]] | None = None
        self._closing = threading.Event()
        self._interruption = None if lifelines is None else Interruption(self._explain_interruption)
        # NCCL's backend still knows its count of collectives once the process group has been destroyed.
        self._nccl = None if lifelines is None else torch_private.backend_of(world, torch.device("cuda"))
        self._drained = 0  # That count when the device was last known to be idle.
        # Two threads, because a store whose host has vanished blocks its caller.
        self._store_thread = _start(self._use_the_store)
        self._clock_thread = _start(self._keep_time)

    # What the rest of `comm` asks.

    def guard(self, is_training: Callable[[], bool], timeout: float) -> None:
        self._guard, self.heartbeats.words = (is_training, timeout + _GRACE_SECONDS), ""
        self._heard = [self._clock] * self.size

    def answer_with(self, is_waiting: Callable[[], bool], answer: Callable[[int], None]) -> None:
        self._answer = is_waiting, answer

    def behind(self, series: str) -> list[int]:
        """The ranks that have not begun this rank's current round. None can be named once this has closed."""
        with contextlib.suppress(RuntimeError):
            return self.heartbeats.behind(series) if self._is_running() else []
        return []

    @contextlib.contextmanager
    def watching(self, seconds: float) -> Iterator[None]:
        """In here, `silent(seconds)` can tell."""
        if self._allowed_silence() is None:
            self._heard = [self._clock] * self.size
        self._allowed_silences.append(seconds)
        try:
            yield
        finally:
            self._allowed_silences.remove(seconds)

    def silent(self, seconds: float) -> list[int]:
        allowed = max(seconds, _READINGS * BEAT_SECONDS)
        return [rank for rank, heard in enumerate(self._heard) if self._clock - heard > allowed and rank != self.rank]

    def diagnose(self, advice: str = "") -> Verdict:
        """A collective has just lost its connection: say which ranks are gone, and why.

        `advice` is added unless a death or an error explains it, as the ranks may then have done different things.
        """
        if self._interruption is not None:
            self._interruption.is_noticed.set()
        verdict = self.heartbeats.find_verdict()
        self.breakdown = verdict.text
        return verdict if verdict.names_a_cause else Verdict(verdict.ranks, f"{verdict.text} {advice}".rstrip())

    @contextlib.contextmanager
    def draining(self) -> Iterator[None]:
        if self._nccl is None:
            yield
            return
        timers = [
            threading.Timer(_DRAIN_SECONDS, abort_communicator),
            threading.Timer(2 * _DRAIN_SECONDS, self._exit, [f"{_STUCK} {self.breakdown}"]),
        ]
        for timer in timers if self.breakdown is not None else ():
            timer.start()
        try:
            yield
        finally:
            for timer in timers:
                timer.cancel()
        self._drained = torch_private.count_collectives(self._nccl)

    def interrupt(self) -> None:
        """From a thread of ours, under NCCL: raise in the main thread and abort, or failing that end the process."""
        if (interruption := self._interruption) is None:
            return
        if not (interruption.request() and interruption.is_noticed.wait(_DRAIN_SECONDS)):
            self._exit(f"{_STUCK} {self.breakdown or self.heartbeats.find_verdict().text}")

    def close(self) -> None:
        if self._closing.is_set():
            return
        if not self.heartbeats.words and (error := self._fatal_error()) is not None:
            self.heartbeats.leave_words(error)
        self._closing.set()
        for thread in (self._store_thread, self._clock_thread):
            thread.join(timeout=2)

    # The thread that uses the store.

    def _use_the_store(self) -> None:
        position, since = None, time.monotonic()
        try:
            while not self._closing.wait(BEAT_SECONDS) and (now := self._position()) is not None:
                self.heartbeats.beat()
                if (allowed := self._allowed_silence()) and self._clock - self._read_at >= allowed / _READINGS:
                    self._listen_to_the_beats()
                if now != position:
                    position, since = now, time.monotonic()
                elif time.monotonic() - since > _PATIENCE_SECONDS and self._answer_if_awaited(*now):
                    since = time.monotonic()
            self.heartbeats.end()
        except RuntimeError:  # The store's host closed its sockets, which the collectives will notice too.
            pass
        finally:
            self._guard = None

    def _position(self) -> tuple[int, int] | None:
        if (world := self._world()) is None or world is not dist.group.WORLD:
            return None
        return self.heartbeats.rounds.get("main", 0), torch_private.count_collectives(world)

    def _answer_if_awaited(self, rounds: int, collectives: int) -> bool:
        """A rank that waits in an agreement says where it is. A slow rank is not mistaken for stuck, however slow."""
        if self._answer is None:
            return False
        is_waiting, answer = self._answer
        if is_waiting():
            self._store.set("waiting", json.dumps([rounds, collectives]))
        elif self._store.check(["waiting"]):
            their_rounds, their_collectives = json.loads(self._store.get("waiting"))
            if their_rounds > rounds and their_collectives < collectives:
                _start(lambda: answer(rounds))  # It waits for every rank, and the beats must go on.
                return True
        return False

    def _listen_to_the_beats(self) -> None:
        before, self._beats_heard = self._beats_heard, self.heartbeats.read()
        for rank, beat in enumerate(self._beats_heard):
            if beat != before[rank] or beat.words == LEFT:
                self._heard[rank] = self._clock
        self._read_at = self._clock

    # The thread that keeps time.

    def _keep_time(self) -> None:
        is_interrupted = False
        while self._is_running():
            if self._lifelines is None:
                self._closing.wait(_TICK_SECONDS)
            else:
                self._lifelines.listen(_TICK_SECONDS)
                completable = max(self._lifelines.limit, self._drained)
                if not is_interrupted and torch_private.count_collectives(self._nccl) > completable:
                    is_interrupted = True
                    self.interrupt()
            if self._store_thread.is_alive():  # Once rank 0 has closed the store, silence says nothing of the others.
                self._clock += _TICK_SECONDS
                self._exit_if_a_node_is_silent()
        if self._lifelines is not None:
            # A process that ends with a traceback takes the collectives that it has only queued with it.
            failed = self._fatal_error() is not None
            self._lifelines.leave(self._drained if failed else torch_private.count_collectives(self._nccl))

    def _exit_if_a_node_is_silent(self) -> None:
        if (guard := self._guard) is None or not guard[0]() or not (silent := self.silent(seconds := guard[1])):
            return
        if self._clock - self._read_at > seconds / 2:
            cause = "The store on rank 0's node has stopped answering: that node or the network is down."
        else:
            cause = (self.heartbeats.verdict or describe(silent, self._beats_heard)).text
        advice = "Resume from the last checkpoint. If a rank was merely paused, raise `collective_timeout`."
        self._exit(f"No sign of life for {seconds:g} s. {cause} {advice}")

    # On any thread.

    def _is_running(self) -> bool:
        return not self._closing.is_set() and self._world() is dist.group.WORLD is not None

    def _fatal_error(self) -> BaseException | None:
        """The one whose traceback the process is ending with."""
        error = getattr(sys, "last_value", None)
        return None if error is self._earlier_error else error

    def _allowed_silence(self) -> float | None:
        guarded = [guard[1]] if (guard := self._guard) is not None and guard[0]() else []
        return min([*self._allowed_silences, *guarded], default=None)

    def _explain_interruption(self) -> str:
        return f"Rank {self.rank} had to give up a collective on its GPU. {self.breakdown or self.diagnose().text}"

    def _exit(self, cause: str) -> None:
        """For a wait that can't be interrupted: end the process, as NCCL's own watchdog does."""
        os.write(2, f"gan_zero: rank {self.rank} is stopping. {cause}\n".encode())
        os._exit(1)


def _start(target: Callable[[], Any]) -> threading.Thread:
    thread = threading.Thread(target=target, name="gan_zero liveness", daemon=True)
    thread.start()
    return thread
