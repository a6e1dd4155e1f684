"""Signs of life, through the process group's store: to name a rank that was lost, and to stop waiting for it.

A process that dies closes its sockets, so the others fail at once, but learn neither who it was nor why. A node that
loses power closes nothing, and they would wait out the process group's timeout. So each rank beats from a thread, and
leaves last words when it can.
"""

import atexit
import contextlib
import json
import multiprocessing.util
import os
import socket
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from gan_zero.ranks import name_ranks

_BEAT_SECONDS = 0.5
_DIAGNOSIS_SECONDS = 3.0
_GRACE_SECONDS = 15.0  # Beyond `collective_timeout`, so that a roll call, which can raise, gives up first.
_DRAIN_SECONDS = 5.0
_READINGS = 8  # Of all ranks' beats, within the silence that is allowed.
_WORDS_CHARACTERS = 1000
_LEFT = "left"
_DIED = "died without an error: killed, out of host memory, or cut off with the node"


class Pulse:
    """Collective to construct. It beats until its process group is destroyed, or the process ends."""

    def __init__(self) -> None:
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
        # Two, because a store whose host has vanished blocks its caller.
        self._threads = [
            threading.Thread(target=target, name="gan_zero pulse", daemon=True) for target in (self._beat, self._judge)
        ]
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
        verdict = self.breakdown = self._find_verdict()
        return verdict if " failed with " in verdict or _DIED in verdict else f"{verdict} {advice}".rstrip()

    @contextlib.contextmanager
    def giving_up_after_breakdown(self) -> Iterator[None]:
        """For a wait on the device, where a collective that another rank never joins would not end."""
        timer = threading.Timer(_DRAIN_SECONDS, self._abort, [f"Its device is stuck in a collective. {self.breakdown}"])
        if self.breakdown is not None:
            timer.start()
        try:
            yield
        finally:
            timer.cancel()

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
                self._abort(f"No sign of life for {allowed * _BEAT_SECONDS:g} s. {cause} {advice}")

    def _is_training(self) -> bool:
        run = None if (reference := self._run) is None else reference()
        return run is not None and not run._closed

    def _abort(self, cause: str) -> None:
        """A collective can't be interrupted, so this ends the process, as NCCL's own watchdog does."""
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
