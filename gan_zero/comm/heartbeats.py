"""What each rank says of itself on the process group's store, and what that tells about a rank that was lost."""

import contextlib
import json
import socket
import threading
import time
from typing import NamedTuple

import torch.distributed as dist

from gan_zero.comm.errors import name_ranks

BEAT_SECONDS = 0.5
LEFT = "left"
_DIAGNOSIS_SECONDS = 3.0
_GLANCE_SECONDS = 0.1
_WORDS_CHARACTERS = 1000
_DIED = "died without an error: killed, out of host memory, or cut off with the node"


class Beat(NamedTuple):
    host: str
    number: int
    words: str  # The error that the rank ends with, or `LEFT`, or nothing.
    rounds: dict[str, int]


class Verdict(NamedTuple):
    ranks: list[int]
    text: str

    @property
    def names_a_cause(self) -> bool:
        return " failed with " in self.text or _DIED in self.text


class Heartbeats:
    """Once the store's host has ended, reading raises `RuntimeError`."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self.rounds: dict[str, int] = {}  # Begun by this rank, for each series of agreements.
        self.words = ""
        self.latest = [Beat("", 0, "", {})] * size
        self.verdict: Verdict | None = None
        self._number, self._lock = 0, threading.Lock()
        self.publish()

    def beat(self) -> None:
        self._number += 1
        self.publish()
        if self.verdict is None and self._store.check(["verdict"]):
            self.verdict = Verdict(*json.loads(self._store.get("verdict")))

    def publish(self) -> None:
        with self._lock, contextlib.suppress(RuntimeError):
            beat = Beat(socket.gethostname(), self._number, self.words, dict(self.rounds))
            self._store.set(f"beat/{self._rank}", json.dumps(beat))

    def leave_words(self, error: BaseException) -> None:
        self.words = f"{type(error).__name__}: {error}"[:_WORDS_CHARACTERS]
        self.publish()

    def end(self) -> None:
        self.words = self.words or LEFT
        self.publish()
        if self._rank == 0 and self.words != LEFT:  # Its words would go down with the store.
            self._propose(describe([0], self.read()))

    def read(self) -> list[Beat]:
        keys = [f"beat/{rank}" for rank in range(self._size)]
        if self.latest[0].host or self._store.check(keys):
            self.latest = [Beat(*json.loads(each)) for each in self._store.multi_get(keys)]
        return self.latest

    def behind(self, series: str) -> list[int]:
        """The ranks that have not begun this rank's current round."""
        self.publish()
        return [rank for rank, beat in enumerate(self.read()) if beat.rounds.get(series, 0) < self.rounds[series]]

    def find_verdict(self) -> Verdict:
        """Listen for a few seconds, and blame the ranks whose beats have stopped."""
        others = [rank for rank in range(self._size) if rank != self._rank]
        try:
            before = self.read()
            for _ in range(int(_DIAGNOSIS_SECONDS / _GLANCE_SECONDS)):
                time.sleep(_GLANCE_SECONDS)
                if self.verdict is not None:
                    return self.verdict
                now = self.read()
            if not (silent := [rank for rank in others if now[rank] == before[rank] or now[rank].words]):
                return Verdict([], "All ranks are alive, so one has left the process group, or the network has failed.")
            self.verdict = self._propose(describe(silent, now))
            return self.verdict
        except RuntimeError:
            if failed := [rank for rank in others if self.latest[rank].words]:
                return self.verdict or describe(failed, self.latest)
            ended = "Rank 0, or the launcher on its node, has ended. Look in its log for the cause."
            return self.verdict or Verdict([0], ended)

    def _propose(self, verdict: Verdict) -> Verdict:
        """The first verdict stands. Later ones would also blame the ranks that stopped because of it."""
        standing = self._store.compare_set("verdict", "", json.dumps(verdict))
        time.sleep(2 * BEAT_SECONDS)  # The others must fetch it before the store's host exits.
        return Verdict(*json.loads(standing))


def describe(ranks: list[int], beats: list[Beat]) -> Verdict:
    groups: dict[tuple[str, str], list[int]] = {}
    for rank in ranks:
        groups.setdefault((beats[rank].host, beats[rank].words), []).append(rank)
    sentences = []
    for (host, words), group in list(groups.items())[:4]:
        who = f"{name_ranks(group).capitalize()} on {host}"
        if words == LEFT:
            sentences.append(f"{who} has exited or left the process group; if that was early, look in its log.")
        elif words:
            sentences.append(f"{who} failed with {words.rstrip('.')}.")
        else:
            sentences.append(f"{who} {_DIED}.")
    return Verdict(ranks, " ".join(sentences))
