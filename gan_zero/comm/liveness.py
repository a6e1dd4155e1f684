"""The two channels on which the `Watcher` learns whether the other ranks are alive.

`Heartbeats` go through the process group's store. They tell how far a rank has got, why it has stopped, and whether it
has gone silent. `PeerSockets` tell at once that a process has ended, which gloo reports by itself but NCCL does not.
"""

import contextlib
import json
import math
import os
import queue
import selectors
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import torch.distributed as dist

from gan_zero.comm.errors import name_ranks

BEAT_SECONDS = 0.5
POLL_SECONDS = 0.1
EXITED = "exited"  # The `stop_reason` of a rank that has had no error.
NO_COLLECTIVE = -1
_QUIET_SECONDS = 2.0  # Without a heartbeat, before a rank is reported to the others.
_STORE_TIMEOUT_SECONDS = 3.0
_DIAGNOSIS_SECONDS = 3.0
_KEEPALIVE_SECONDS = 30
_SILENT = "gave no sign of life: paused, holding Python's GIL, killed, or cut off with the node"
_DIED = "died without an error: killed, out of host memory, or cut off with the node"
_SOCKET_MESSAGE = struct.Struct("!q?")  # `PeerSockets.limit`, and whether the sender is leaving.


def start_daemon(target: Callable[..., Any], *arguments: Any) -> threading.Thread:
    """Start a thread that does not keep the process from exiting."""
    thread = threading.Thread(target=target, args=arguments, name="gan_zero watcher", daemon=True)
    with contextlib.suppress(RuntimeError):  # From Python 3.12 on, once the interpreter is exiting.
        thread.start()
    return thread


class StoreTimeoutError(RuntimeError):
    """The store has not answered, but may yet. Any other `RuntimeError` from it means that its host has ended."""

    def __init__(self) -> None:
        super().__init__(
            "The store on rank 0's node has stopped answering: rank 0 is paused, or its node or the network is down."
        )


class TimedStore:
    """A store of JSON values with a time limit on each call.

    Torch's store blocks for ever if its host is paused or has vanished, so a thread of its own makes the calls.
    """

    def __init__(self, store: dist.Store) -> None:
        self._store = store
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._overdue: Future[Any] | None = None
        self._has_ended = False
        start_daemon(self._serve, self._calls)  # Not an executor, whose thread the interpreter would wait for at exit.
        weakref.finalize(self, self._calls.put, None).atexit = False

    def set(self, key: str, value: Any) -> None:
        self._call(self._store.set, key, json.dumps(value))

    def set_default(self, key: str, value: Any) -> Any:
        """Set the key unless some rank already has, and return its value."""
        return json.loads(self._call(self._store.compare_set, key, "", json.dumps(value)))

    def get(self, key: str) -> Any:
        """Return the value, or `None` if it has not been set."""
        return next(iter(self.get_all([key])), None)

    def get_all(self, keys: list[str]) -> list[Any]:
        """Return the values, or an empty list unless all have been set."""
        if not self._call(self._store.check, keys):
            return []
        return [json.loads(each) for each in self._call(self._store.multi_get, keys)]

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._has_ended:  # Torch would print a stack trace for each further call.
            raise RuntimeError("The store's host has ended.")
        if self._overdue is not None and not self._overdue.done():
            raise StoreTimeoutError
        future: Future[Any] = Future()
        self._calls.put((future, function, arguments))
        for _ in range(int(_STORE_TIMEOUT_SECONDS / POLL_SECONDS)):  # Counted, as this process may itself be paused.
            if wait([future], POLL_SECONDS).done:
                self._has_ended = isinstance(future.exception(), dist.DistNetworkError)
                return future.result()
        self._overdue = future
        raise StoreTimeoutError

    @staticmethod
    def _serve(calls: "queue.SimpleQueue[Any]") -> None:
        for future, function, arguments in iter(calls.get, None):
            try:
                future.set_result(function(*arguments))
            except Exception as error:
                future.set_exception(error)


class Beat(NamedTuple):
    """One heartbeat. See `Heartbeats` for the last two fields."""

    host: str
    number: int
    stop_reason: str
    rounds: dict[str, int]


class Diagnosis(NamedTuple):
    """The ranks that are lost or late, and sentences that say why."""

    ranks: list[int]
    text: str
    has_exited: bool = False  # Whether these ranks ended without an error, and so may have skipped a call.

    def followed_by(self, sentence: str) -> "Diagnosis":
        return self._replace(text=f"{self.text} {sentence}".strip())


class Heartbeats:
    """Publishes this rank's state on the store, and reads the others'. Reading raises the store's errors."""

    def __init__(self, store: TimedStore, rank: int, size: int) -> None:
        self.store, self.rank, self.size = store, rank, size
        self.rounds: dict[str, int] = {}  # How many this rank has begun, for each series of agreements.
        self.stop_reason = ""  # The error that has stopped this rank, or `EXITED`. Empty while it runs.
        self._latest = [Beat("", 0, "", {})] * size
        self._diagnosis: Diagnosis | None = None  # The first that any rank has recorded.
        self._number, self._diagnoses, self._lock = 0, 0, threading.RLock()
        # Time is counted in calls of `beat`, so that it stops while the whole job is suspended.
        self._clock = self._read_at = 0.0
        self._heard: dict[int, tuple[int, float]] = {}  # The number of a rank's last beat, and when it came.
        self._neighbours = 1  # How many of the next ranks this one reads.
        self.publish()

    def beat(self) -> None:
        """Publish a heartbeat, and read a few of the others'. One thread calls it, every `BEAT_SECONDS`."""
        self._clock += BEAT_SECONDS
        self.publish()
        self._fetch_diagnosis()
        self._read_neighbours()

    def publish(self) -> None:
        """Put a new heartbeat on the store, if that still answers."""
        with self._lock, contextlib.suppress(RuntimeError):
            self._number += 1
            self._latest[self.rank] = Beat(socket.gethostname(), self._number, self.stop_reason, dict(self.rounds))
            self.store.set(f"beat/{self.rank}", self._latest[self.rank])

    def _read(self, ranks: Collection[int]) -> dict[int, Beat]:
        """Fetch these ranks' heartbeats. The result is empty until all of them have published one."""
        found = self.store.get_all([f"beat/{rank}" for rank in ranks])
        beats = {rank: Beat(*each) for rank, each in zip(ranks, found, strict=False)}
        for rank in beats.keys() - {self.rank}:
            self._latest[rank] = beats[rank]
        return beats

    def _read_all(self) -> list[Beat]:
        """Fetch every heartbeat. That is costly on many ranks, so it is only for naming one that is late or lost."""
        self._read(range(self.size))
        return list(self._latest)

    # Ranks that are late or silent.

    def late_ranks(self, series: str, first: int | None = None) -> list[int]:
        """The ranks that have not begun round `first` of a series, or if there are none, this rank's current round."""
        self.publish()
        rounds = [beat.rounds.get(series, 0) for beat in self._read_all()]
        bar = first if first is not None and min(rounds) < first else self.rounds[series]
        return [rank for rank, number in enumerate(rounds) if number < bar]

    def silent_ranks(self, seconds: float = 0.0) -> list[int]:
        """All ranks whose heartbeats have stopped, once one has for `seconds`. A silent store makes all seem so."""
        if self._clock - self._read_at > max(seconds, _QUIET_SECONDS):
            return [rank for rank in range(self.size) if rank != self.rank]
        return self._quiet(self._clock) if any(self._clock - at > seconds for _, at in self._heard.values()) else []

    def describe_silence(self, seconds: float) -> str:
        """Say why `silent_ranks(seconds)` has found some."""
        if self._clock - self._read_at > seconds / 2:
            return str(StoreTimeoutError())
        return (self._diagnosis or self.describe(self._quiet(self._clock))).text

    def _read_neighbours(self) -> None:
        """Track the silent ranks, without every rank reading every heartbeat.

        A rank reads the next one, and further on only while those are quiet. It reports the quiet ones on the store,
        each with its last beat. The others believe the report for as long as that beat is still the last.
        """
        clock, known = self._clock, dict(self._heard)
        neighbours = [(self.rank + 1 + step) % self.size for step in range(self._neighbours)]
        must_report = not set(neighbours).isdisjoint(self._quiet(self._read_at))
        for rank, number, seconds in self.store.get("silent") or ():
            # Keep the later beat, and of two reports of one beat the earlier time.
            candidates = known.get(rank, (-1, 0.0)), (number, clock - seconds)
            known[rank] = max(candidates, key=lambda heard: (heard[0], -heard[1]))
        beats = self._read({*neighbours, *known} - {self.rank})
        numbers = {rank: beat.number for rank, beat in beats.items() if beat.stop_reason != EXITED}
        same = {rank: known[rank] for rank in numbers.keys() & known.keys() if known[rank][0] == numbers[rank]}
        self._heard = {rank: (numbers[rank], clock) for rank in neighbours if rank in numbers} | same
        self._read_at = clock
        beating = (step for step, rank in enumerate(neighbours, 1) if rank in numbers and rank in known.keys() - same)
        self._neighbours = next(beating, min(2 * self._neighbours, self.size - 1))
        if must_report:
            self.store.set("silent", [(rank, same[rank][0], clock - same[rank][1]) for rank in self._quiet(clock)])

    def _quiet(self, clock: float) -> list[int]:
        return sorted(rank for rank, (_, at) in self._heard.items() if clock - at > _QUIET_SECONDS)

    # Naming the ranks that were lost.

    def describe(self, ranks: list[int], default: str = _SILENT) -> Diagnosis:
        """Name these ranks and their hosts, each with its `stop_reason`, or with `default` if it gave none."""
        groups: dict[tuple[str, str], list[int]] = {}
        for rank in ranks:
            groups.setdefault((self._latest[rank].host, self._latest[rank].stop_reason), []).append(rank)
        sentences = []
        for (host, reason), group in list(groups.items())[:4]:
            who = f"{name_ranks(group).capitalize()} on {host}"
            if reason == EXITED:
                sentences.append(f"{who} has exited or left the process group; if that was early, look in its log.")
            elif reason:
                sentences.append(f"{who} failed with {reason.rstrip('.')}.")
            else:
                sentences.append(f"{who} {default}.")
        return Diagnosis(ranks, " ".join(sentences), {reason for _, reason in groups} == {EXITED})

    def diagnose(self) -> Diagnosis:
        """Find out why a connection has closed. Unless a rank has recorded why, the first to ask finds out for all."""
        self._diagnoses += 1
        finder, finding = f"finder/{self._diagnoses}", f"finding/{self._diagnoses}"
        try:
            if self.store.set_default(finder, self.rank) != self.rank:
                for _ in range(int(2 * _DIAGNOSIS_SECONDS / POLL_SECONDS)):
                    if found := self._fetch_diagnosis() or self.store.get(finding):
                        return Diagnosis(*found)
                    time.sleep(POLL_SECONDS)
            self.store.set(finding, diagnosis := self._find_lost_ranks())
            return diagnosis
        except RuntimeError as error:
            if stopped := [rank for rank in range(self.size) if rank != self.rank and self._latest[rank].stop_reason]:
                return self._diagnosis or self.describe(stopped)
            ended = "Rank 0, or the launcher on its node, has ended. Look in its log for the cause."
            return self._diagnosis or Diagnosis([0], str(error) if isinstance(error, StoreTimeoutError) else ended)

    def record(self, diagnosis: Diagnosis) -> Diagnosis:
        """Offer a diagnosis to all ranks, and return the first that any has offered.

        Later ones would also blame the ranks that stopped because of the first fault.
        """
        with contextlib.suppress(RuntimeError):
            self._diagnosis = Diagnosis(*self.store.set_default("diagnosis", diagnosis))
        self._diagnosis = self._diagnosis or diagnosis
        return self._diagnosis

    @staticmethod
    def wait_for_readers() -> None:
        """Give the other ranks time to fetch a diagnosis before the store's host exits."""
        time.sleep(2 * BEAT_SECONDS)

    def _find_lost_ranks(self) -> Diagnosis:
        """Read the heartbeats for a while, and blame the ranks whose beats have stopped."""
        now = before = self._read_all()
        for _ in range(int(_DIAGNOSIS_SECONDS / POLL_SECONDS)):
            if (diagnosis := self._fetch_diagnosis()) is not None:
                return diagnosis
            time.sleep(POLL_SECONDS)
            now = self._read_all()
        others = (rank for rank in range(self.size) if rank != self.rank)
        if not (lost := [rank for rank in others if now[rank] == before[rank] or now[rank].stop_reason]):
            return Diagnosis([], "All ranks are alive, so one has left the process group, or the network has failed.")
        # If one has said why it stopped, that explains the connection, and the rest may be merely paused.
        diagnosis = self.record(self.describe(lost, _SILENT if any(now[rank].stop_reason for rank in lost) else _DIED))
        self.wait_for_readers()
        return diagnosis

    def _fetch_diagnosis(self) -> Diagnosis | None:
        if self._diagnosis is None and (found := self.store.get("diagnosis")) is not None:
            self._diagnosis = Diagnosis(*found)
        return self._diagnosis


class PeerSockets:
    """A binary tree of idle TCP connections between the ranks. Collective to construct.

    The system closes those of a process that ends, however it ends, and its neighbours tell theirs. That needs no
    store, which may have ended with rank 0. `limit` is the number of collectives that all ranks that have ended took
    part in: any later one would wait for ever.
    """

    def __init__(self, store: dist.Store, world: dist.ProcessGroup, address: str, timeout: float) -> None:
        self.limit = math.inf
        self._selector = selectors.PollSelector()  # Unlike epoll, it shares nothing with a forked process.
        rank, family = world.rank(), socket.AF_INET6 if ":" in address else socket.AF_INET
        children = [child for child in (2 * rank + 1, 2 * rank + 2) if child < world.size()]
        with socket.create_server((address, 0), family=family) as listener:
            listener.settimeout(timeout)
            store.set(f"socket/{rank}", json.dumps(listener.getsockname()[:2]))
            parents = [json.loads(store.get(f"socket/{(rank - 1) // 2}"))] if rank else []
            self._peers = [socket.create_connection(tuple(parent), timeout) for parent in parents]
            self._peers += [listener.accept()[0] for _ in children]
        for peer in self._peers:
            # Or a firewall might close it for being idle, which would pass for a death.
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)
            self._selector.register(peer, selectors.EVENT_READ, peer)
        # A data loader's workers outlive a killed rank by seconds, and would keep its connections open.
        os.register_at_fork(after_in_child=self._close)

    def poll(self) -> None:
        """Wait briefly for word that a rank has ended. If that lowers `limit`, pass it on."""
        for key, _ in self._selector.select(POLL_SECONDS):
            message = b""
            with contextlib.suppress(OSError):
                message = key.data.recv(_SOCKET_MESSAGE.size, socket.MSG_WAITALL)
            was_killed = len(message) < _SOCKET_MESSAGE.size
            limit, is_gone = (NO_COLLECTIVE, True) if was_killed else _SOCKET_MESSAGE.unpack(message)
            if is_gone:
                self._selector.unregister(key.data)
            if limit < self.limit:
                self.limit = limit
                self._send(limit, is_leaving=False)

    def leave(self, collectives: int) -> None:
        """Close, after saying how many collectives this rank took part in, so that the others may finish those."""
        self._send(int(min(collectives, self.limit)), is_leaving=True)
        self._close()

    def _send(self, limit: int, *, is_leaving: bool) -> None:
        for peer in self._peers:
            with contextlib.suppress(OSError):
                peer.sendall(_SOCKET_MESSAGE.pack(limit, is_leaving))

    def _close(self) -> None:
        for peer in self._peers:
            peer.close()
