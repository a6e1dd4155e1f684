"""Signs of life, through the process group's store: to name a rank that was lost, and to stop waiting for it.

A process that dies closes its sockets, so the others fail at once, but learn neither who it was nor why. A node that
loses power closes nothing, and they would wait out the process group's timeout. So each rank beats from a thread, and
leaves last words when it can. NCCL does not fail even when a process dies, so there `Lifelines` watch for that.
"""

import atexit
import contextlib
import functools
import json
import multiprocessing.util
import os
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from gan_zero.ranks import name_ranks
from gan_zero.zero.comm.interruption import Interruption, abort_communicator
from gan_zero.zero.comm.lifelines import Lifelines

_BEAT_SECONDS = 0.5
_LISTEN_SECONDS = 0.1
_DIAGNOSIS_SECONDS = 3.0
_GRACE_SECONDS = 15.0  # Beyond `collective_timeout`, so that a roll call, which can raise, gives up first.
_DRAIN_SECONDS = 5.0
_READINGS = 8  # Of all ranks' beats, within the silence that is allowed.
_WORDS_CHARACTERS = 1000
_LEFT = "left"
_STUCK = "Its GPU is stuck in a collective."
_DIED = "died without an error: killed, out of host memory, or cut off with the node"


class Pulse:
    """Collective to construct. It beats until its process group is destroyed, or the process ends."""

    def __init__(self, lifelines: Lifelines | None) -> None:
        self.rank, self._size = dist.get_rank(), dist.get_world_size()
        self._world = weakref.ref(dist.group.WORLD)
        store: Any = dist.distributed_c10d._get_default_store()
        self._store = dist.PrefixStore("gan_zero/pulse", store.clone())
        self._run: weakref.ref[Any] | None = None
        self._beats, self._words = 0, ""
        self._verdict: str | None = None
        self.breakdown: str | None = None  # Why collectives that are queued may never end.
        self._latest: list[Any] = []  # Every rank's host, beats and words, as last read.
        self._read_at = 0
        self._ticks = 0  # The clock. It stops when the whole job is suspended, as real time would not.
        self._silence_ticks: int | None = None
        self._closing = threading.Event()
        self._lock, self._process = threading.Lock(), os.getpid()
        self._store.delete_key("verdict")  # The store may have served an earlier process group.
        self._publish()
        # Apart, because a store whose host has vanished blocks its caller.
        targets: list[Callable[[], None]] = [self._beat, self._judge]
        self._interruption: Interruption | None = None
        if lifelines is not None:
            self._interruption = Interruption(self._explain_interruption)
            # It still knows its count of collectives once the process group has been destroyed.
            self._nccl: Any = dist.group.WORLD._get_backend(torch.device("cuda"))  # type: ignore[union-attr]
            self._drained = 0  # That count when the device was last known to be idle.
            targets.append(functools.partial(self._listen, lifelines))
        self._threads = [threading.Thread(target=target, name="gan_zero pulse", daemon=True) for target in targets]
        for thread in self._threads:
            thread.start()
        atexit.register(self.close)
        self._finalizer = multiprocessing.util.Finalize(self, self.close, exitpriority=0)  # A forked rank has no other.

    def guard(self, run: Any, timeout: float) -> None:
        """Until `run` is closed, end this process if another has been silent for somewhat over `timeout` seconds."""
        self._run, self._words = weakref.ref(run), ""
        self._silence_ticks = max(int(min(timeout + _GRACE_SECONDS, 1e9) / _BEAT_SECONDS), _READINGS)

    def leave_words(self, error: BaseException) -> None:
        self._words = f"{type(error).__name__}: {error}"[:_WORDS_CHARACTERS]
        with contextlib.suppress(RuntimeError):
            self._publish()

    def diagnose(self, advice: str = "") -> str:
        """A collective has just lost its connection: say which ranks are gone, and why.

        `advice` is added unless a death or an error explains it, as the ranks may then have done different things.
        """
        if self._interruption is not None:
            self._interruption.is_noticed.set()
        verdict = self.breakdown = self._find_verdict()
        return verdict if " failed with " in verdict or _DIED in verdict else f"{verdict} {advice}".rstrip()

    @contextlib.contextmanager
    def draining(self) -> Iterator[None]:
        """Around a wait for the device. After a breakdown, it may have a collective that another rank never joins."""
        if self._interruption is None:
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
        self._drained = self._nccl._get_sequence_number_for_group()

    def interrupt(self) -> None:
        """From a thread of ours: raise in the main thread and abort NCCL, or failing that end the process."""
        if (interruption := self._interruption) is None:
            return
        if not (interruption.request() and interruption.is_noticed.wait(_DRAIN_SECONDS)):
            self._exit(f"{_STUCK} {self.breakdown or self._find_verdict()}")

    def _explain_interruption(self) -> str:
        return f"Rank {self.rank} had to give up a collective on its GPU. {self.breakdown or self.diagnose()}"

    def _listen(self, lifelines: Lifelines) -> None:
        is_interrupted = False
        while not self._closing.is_set() and self._world() is dist.group.WORLD is not None:
            lifelines.listen(_LISTEN_SECONDS)
            if not is_interrupted and self._nccl._get_sequence_number_for_group() > max(lifelines.limit, self._drained):
                is_interrupted = True
                self.interrupt()
        # A process that ends with a traceback takes the collectives that it has only queued with it.
        lifelines.leave(self._drained if hasattr(sys, "last_value") else self._nccl._get_sequence_number_for_group())

    def _find_verdict(self) -> str:
        try:
            before = self._read()
            for _ in range(int(_DIAGNOSIS_SECONDS / 0.1)):
                time.sleep(0.1)
                if self._verdict is not None:
                    return self._verdict
                now = self._read()
                others = (rank for rank in range(self._size) if rank != self.rank)
                silent = [rank for rank in others if now[rank] == before[rank] or now[rank][2]]
            if not silent:
                return "All ranks are alive, so one has left the process group, or the network has failed."
            # The first verdict stands. Later ones would also blame the ranks that stopped because of it.
            verdict = self._store.compare_set("verdict", "", _describe(silent, now)).decode()
            time.sleep(2 * _BEAT_SECONDS)  # The others must fetch it before the store's host exits.
        except RuntimeError:
            if failed := [rank for rank, entry in enumerate(self._latest) if entry[2] and rank != self.rank]:
                return self._verdict or _describe(failed, self._latest)
            return self._verdict or "Rank 0, or the launcher on its node, has ended. Look in its log for the cause."
        self._verdict = verdict
        return verdict

    def close(self) -> None:
        atexit.unregister(self.close)
        self._finalizer.cancel()
        if self._closing.is_set() or os.getpid() != self._process:
            return
        if not self._words:
            error = getattr(sys, "last_value", None)  # Set if the process is ending with a traceback.
            self._words = _LEFT if error is None else f"{type(error).__name__}: {error}"[:_WORDS_CHARACTERS]
        self._closing.set()
        for thread in self._threads:
            thread.join(timeout=2)

    def _publish(self) -> None:
        with self._lock:
            self._store.set(str(self.rank), json.dumps([socket.gethostname(), self._beats, self._words]))

    def _read(self) -> list[Any]:
        keys = [str(rank) for rank in range(self._size)]
        if self._latest or self._store.check(keys):
            self._latest = [json.loads(entry) for entry in self._store.multi_get(keys)]
        return self._latest or [["", 0, ""]] * self._size

    def _beat(self) -> None:
        try:
            while not self._closing.wait(_BEAT_SECONDS) and self._world() is dist.group.WORLD is not None:
                self._beats += 1
                self._publish()
                if self._verdict is None and self._store.check(["verdict"]):
                    self._verdict = self._store.get("verdict").decode()
                if self._silence_ticks and self._ticks - self._read_at >= self._silence_ticks // _READINGS:
                    self._read()
                    self._read_at = self._ticks
            self._words = self._words or _LEFT
            self._publish()
            if self.rank == 0 and self._words != _LEFT:  # Its words would go down with the store.
                self._store.compare_set("verdict", "", _describe([0], self._read()))
                time.sleep(2 * _BEAT_SECONDS)
        except RuntimeError:  # The store's host closed its sockets, which the collectives will notice too.
            pass
        finally:
            self._silence_ticks, self._run = None, None

    def _judge(self) -> None:
        seen: list[Any] = [None] * self._size
        heard = [0] * self._size
        while not self._closing.wait(_BEAT_SECONDS) and self._threads[0].is_alive():
            self._ticks += 1
            latest, allowed = self._latest, self._silence_ticks
            if allowed is None or not self._is_training():
                heard = [self._ticks] * self._size
                continue
            for rank, entry in enumerate(latest):
                if entry != seen[rank] or entry[2] == _LEFT:
                    seen[rank], heard[rank] = entry, self._ticks
            if silent := [rank for rank in range(self._size) if self._ticks - heard[rank] > allowed]:
                if self._ticks - self._read_at > allowed // 2:
                    cause = "The store on rank 0's node has stopped answering: that node or the network is down."
                else:
                    cause = self._verdict or _describe(silent, latest)
                advice = "Resume from the last checkpoint. If a rank was merely paused, raise `collective_timeout`."
                self._exit(f"No sign of life for {allowed * _BEAT_SECONDS:g} s. {cause} {advice}")

    def _is_training(self) -> bool:
        run = None if (reference := self._run) is None else reference()
        return run is not None and not run._closed

    def _exit(self, cause: str) -> None:
        """For a wait that can't be interrupted: end the process, as NCCL's own watchdog does."""
        os.write(2, f"gan_zero: rank {self.rank} is stopping. {cause}\n".encode())
        os._exit(1)


def _describe(ranks: list[int], entries: list[Any]) -> str:
    groups: dict[tuple[str, str], list[int]] = {}
    for rank in ranks:
        groups.setdefault((entries[rank][0], entries[rank][2]), []).append(rank)
    sentences = []
    for (host, words), group in list(groups.items())[:4]:
        who = f"{name_ranks(group).capitalize()} on {host}"
        if words == _LEFT:
            sentences.append(f"{who} has exited or left the process group; if that was early, look in its log.")
        elif words:
            sentences.append(f"{who} failed with {words.rstrip('.')}.")
        else:
            sentences.append(f"{who} {_DIED}.")
    return " ".join(sentences)
