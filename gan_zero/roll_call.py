"""The protocol under `Ranks`: rounds of arrivals and heartbeats, on a key-value store."""

import contextlib
import dataclasses
import json
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

_log = logging.getLogger(__name__)

_LINGER_SECONDS = 5.0  # The longest that a rank waits for the others to collect a result.
_ROUNDS_SKIPPED = 2**20  # Far more than can pass while one rank tries to close a round.


@dataclasses.dataclass(frozen=True)
class Call:
    rank: int
    what: str
    value: Any
    level: int  # Twice the number of enclosing `together` blocks; the end of one lies between inside and outside.
    failure: str | None = None


class RollCall:
    """Rounds of arrivals, numbered by the store so that a rank which missed one is not out of step for the next.

    Each arrival draws a ticket from one counter, and every `size` tickets make a round. Exactly one rank closes a round
    and publishes who came: the one that draws its last ticket, or one that gives up and moves the counter past it.
    """

    def __init__(self, store: dist.Store, size: int, timeout: float) -> None:
        self.store, self.size, self.timeout = store, size, timeout

    def attend(self, call: Call, give_up: Callable[[], bool]) -> list[Call]:
        """The calls of this round, in rank order: all ranks' unless one gave up."""
        message = json.dumps(vars(call))
        ticket = self.store.add("tickets", 1) - 1
        first = ticket - ticket % self.size
        result = f"result/{first}"
        self.store.set(f"call/{ticket}", message)
        if ticket == first + self.size - 1:
            self._publish(first, self.size)
        else:
            try:
                _poll(lambda: self.store.check([result]) or give_up())
            except (KeyboardInterrupt, SystemExit):
                self._close_early(first, call.rank)  # Or this ticket would stand for us in the next roll call.
                raise
            if not self.store.check([result]):
                self._close_early(first, call.rank)
                if not _poll(lambda: self.store.check([result]), self.timeout):
                    return [call]  # The rank that closed the round died before it published.
        calls = sorted((Call(**fields) for fields in json.loads(self.store.get(result))), key=lambda c: c.rank)
        with contextlib.suppress(dist.DistError):
            self._leave(ticket, first, len(calls), last_out=call.rank == calls[0].rank)
        return calls

    def _close_early(self, first: int, rank: int) -> None:
        end = first + self.size
        # compare_set answers only with the resulting value, so each rank must propose one that no other can reach.
        proposal = end + (rank + 1) * self.size * _ROUNDS_SKIPPED
        while (drawn := self.store.add("tickets", 0)) < end:
            if int(self.store.compare_set("tickets", str(drawn), str(proposal))) == proposal:
                self._publish(first, drawn - first)
                return

    def _publish(self, first: int, count: int) -> None:
        keys = [f"call/{ticket}" for ticket in range(first, first + count)]
        if not _poll(lambda: self.store.check(keys), self.timeout):
            keys = [key for key in keys if self.store.check([key])]
        self.store.set(f"result/{first}", f"[{b','.join(self.store.multi_get(keys)).decode()}]")

    def _leave(self, ticket: int, first: int, count: int, last_out: bool) -> None:
        self.store.delete_key(f"call/{ticket}")
        self.store.add(f"left/{first}", 1)
        # The lowest rank stays to clear up. That also keeps rank 0, which usually hosts the store, from exiting early.
        if last_out and _poll(lambda: self.store.add(f"left/{first}", 0) >= count, min(self.timeout, _LINGER_SECONDS)):
            self.store.delete_key(f"result/{first}")
            self.store.delete_key(f"left/{first}")


class Watch:
    """Follows the ranks' heartbeats, on this rank's clock alone."""

    def __init__(self, store: dist.Store, size: int, timeout: float, failure: str | None) -> None:
        self._store, self._timeout, self._failure = store, timeout, failure
        self._keys = [f"heartbeat/{rank}" for rank in range(size)]
        self._started = self._looked = time.monotonic()
        self._beats = [b""] * size
        self._heard = [self._started] * size

    def silent(self, seconds: float) -> set[int]:
        return {rank for rank, heard in enumerate(self._heard) if self._looked - heard > seconds}

    def someone_is_silent(self) -> bool:
        now = time.monotonic()
        if now - self._looked < _beat_interval(self._timeout):
            return False
        self._looked = now
        for rank, beat in enumerate(self._store.multi_get(self._keys)):
            if beat != self._beats[rank]:
                self._beats[rank], self._heard[rank] = beat, now
        if self._failure and now - self._started > self._timeout:
            # The others may be stuck in a collective that this rank never reached.
            _log.error("Still waiting for the other ranks after this one failed with %s", self._failure)
            self._failure = None
        return bool(self.silent(self._timeout))


@contextlib.contextmanager
def heartbeat(store: dist.Store, rank: int, timeout: float) -> Iterator[None]:
    stop = threading.Event()

    def beat() -> None:
        with contextlib.suppress(dist.DistError):  # The roll call at the block's end reports a lost store.
            while not stop.wait(_beat_interval(timeout)):
                store.add(f"heartbeat/{rank}", 1)

    thread = threading.Thread(target=beat, name="gan-zero-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _beat_interval(timeout: float) -> float:
    return min(timeout / 10, 1.0)


def _poll(done: Callable[[], bool], seconds: float = float("inf")) -> bool:
    """Polling leaves the connection free for other threads, which `Store.wait` would not."""
    started = time.monotonic()
    while not done():
        waited = time.monotonic() - started
        if waited > seconds:
            return False
        time.sleep(min(max(waited / 10, 1e-4), 0.05))
    return True
