"""What each rank says of itself on the process group's store, and what that tells about a rank that was lost."""

import contextlib
import socket
import threading
import time
from collections.abc import Collection
from typing import NamedTuple

from gan_zero.comm.errors import name_ranks
from gan_zero.comm.store import SilentStoreError, Store

BEAT_SECONDS = 0.5
LEFT = "left"
SILENT = "gave no sign of life: paused, holding Python's GIL, killed, or cut off with the node"
_DIED = "died without an error: killed, out of host memory, or cut off with the node"
_DIAGNOSIS_SECONDS = 3.0
_GLANCE_SECONDS = 0.1


class Beat(NamedTuple):
    host: str
    number: int
    words: str  # The error that has stopped the rank, or `LEFT`, or nothing.
    rounds: dict[str, int]


class Verdict(NamedTuple):
    ranks: list[int]
    text: str
    has_left: bool = False  # Whether these ranks ended without an error, and so may have skipped a call.

    def followed_by(self, sentence: str) -> "Verdict":
        return self._replace(text=f"{self.text} {sentence}".strip())


class Heartbeats:
    """Reading raises `RuntimeError` if the store's host has ended or is silent."""

    def __init__(self, store: Store, rank: int, size: int) -> None:
        self.store, self.rank, self.size = store, rank, size
        self.rounds: dict[str, int] = {}  # Begun by this rank, for each series of agreements.
        self.words = ""
        self.latest = [Beat("", 0, "", {})] * size
        self.verdict: Verdict | None = None
        self._number, self._diagnoses, self._lock = 0, 0, threading.RLock()
        self.publish()

    def beat(self) -> None:
        self._number += 1
        self.publish()
        self._fetch_verdict()

    def publish(self) -> None:
        with self._lock, contextlib.suppress(RuntimeError):
            self.store.set(f"beat/{self.rank}", self._own_beat())

    def describe_self(self) -> Verdict:
        return describe([self.rank], {self.rank: self._own_beat()})

    def read(self) -> list[Beat]:
        """Every rank's beat. That is only for naming a rank that is late or lost."""
        self.read_of(range(self.size))
        return list(self.latest)

    def read_of(self, ranks: Collection[int]) -> dict[int, Beat]:
        """Nothing, until all of these have begun to beat."""
        found = self.store.get_all([f"beat/{rank}" for rank in ranks]) or ()
        beats = {rank: Beat(*each) for rank, each in zip(ranks, found, strict=False)}
        for rank, beat in beats.items():
            self.latest[rank] = beat
        return beats

    def behind(self, series: str, first: int | None = None) -> list[int]:
        """The ranks that have not begun round `first` of a call, or if there are none, this rank's current round."""
        self.publish()
        rounds = [beat.rounds.get(series, 0) for beat in self.read()]
        bar = first if first is not None and min(rounds) < first else self.rounds[series]
        return [rank for rank, number in enumerate(rounds) if number < bar]

    def find_silent(self) -> list[int]:
        """Listen for a few beats. Those who have said why they stopped don't count."""
        before = self.read()
        time.sleep(4 * BEAT_SECONDS)
        same = (rank for rank, beat in enumerate(self.read()) if beat == before[rank] and not beat.words)
        return [rank for rank in same if rank != self.rank]

    def find_verdict(self) -> Verdict:
        """A connection has closed. Unless a rank has said why, the first to ask finds out for all."""
        self._diagnoses += 1
        finder, finding = f"finder/{self._diagnoses}", f"finding/{self._diagnoses}"
        try:
            if self.store.set_default(finder, self.rank) != self.rank:
                for _ in range(int(2 * _DIAGNOSIS_SECONDS / _GLANCE_SECONDS)):
                    if found := self._fetch_verdict() or self.store.get(finding):
                        return Verdict(*found)
                    time.sleep(_GLANCE_SECONDS)
            self.store.set(finding, verdict := self._listen_for_the_lost())
            return verdict
        except RuntimeError as error:
            if failed := [rank for rank in range(self.size) if rank != self.rank and self.latest[rank].words]:
                return self.verdict or describe(failed, self.latest)
            ended = "Rank 0, or the launcher on its node, has ended. Look in its log for the cause."
            return self.verdict or Verdict([0], str(error) if isinstance(error, SilentStoreError) else ended)

    def _listen_for_the_lost(self) -> Verdict:
        """Blame those whose beats have stopped."""
        before = None
        for _ in range(int(_DIAGNOSIS_SECONDS / _GLANCE_SECONDS)):
            if (verdict := self._fetch_verdict()) is not None:
                return verdict
            now = self.read()
            before = before or now
            time.sleep(_GLANCE_SECONDS)
        assert before is not None
        others = (rank for rank in range(self.size) if rank != self.rank)
        if not (silent := [rank for rank in others if now[rank] == before[rank] or now[rank].words]):
            return Verdict([], "All ranks are alive, so one has left the process group, or the network has failed.")
        # If one has left, that explains the connection, and the rest may be merely paused.
        verdict = self.propose(describe(silent, now, SILENT if any(now[rank].words for rank in silent) else _DIED))
        wait_until_fetched()
        return verdict

    def propose(self, verdict: Verdict) -> Verdict:
        """The first verdict stands. Later ones would also blame the ranks that stopped because of it."""
        with contextlib.suppress(RuntimeError):
            self.verdict = Verdict(*self.store.set_default("verdict", verdict))
        self.verdict = self.verdict or verdict
        return self.verdict

    def _fetch_verdict(self) -> Verdict | None:
        if self.verdict is None and (found := self.store.get("verdict")) is not None:
            self.verdict = Verdict(*found)
        return self.verdict

    def _own_beat(self) -> Beat:
        return Beat(socket.gethostname(), self._number, self.words, dict(self.rounds))


def wait_until_fetched() -> None:
    """The others must fetch a verdict before the store's host exits."""
    time.sleep(2 * BEAT_SECONDS)


def describe(ranks: list[int], beats: list[Beat] | dict[int, Beat], wordless: str = SILENT) -> Verdict:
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
            sentences.append(f"{who} {wordless}.")
    return Verdict(ranks, " ".join(sentences), {words for _, words in groups} == {LEFT})
