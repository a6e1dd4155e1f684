"""The ranks' first meeting, on a store that may still hold the keys of a job that died, as torchrun's does.

Each rank that arrives opens a new round, and every rank that is waiting checks in to the newest round. So only ranks
that are alive after the last arrival count, whatever earlier processes have left, and nobody needs to count restarts.

A round has one outcome, the first that any rank sets. The last to check in sets a new name for the meeting. A rank that
gives up, or moves on to a newer round, sets `_LEFT`. So the ranks never differ on whether they have met.
"""

import contextlib
import time
import uuid
from typing import NamedTuple

import torch.distributed as dist

from gan_zero.comm import watcher
from gan_zero.comm.errors import CollectiveError, did_not_reach, name_ranks

_LEFT = "left"


class Meeting(NamedTuple):
    """What all ranks know once they have met."""

    name: str  # No other meeting has it, so it makes a prefix for fresh keys.
    route: str | None  # One of the addresses that the ranks have passed to `meet`.


class Rendezvous:
    """One rank's part in a meeting. A rank that came alone can give up here, as it could not inside gloo or NCCL."""

    def __init__(self, store: dist.Store, rank: int, size: int, what: str, group_timeout: float) -> None:
        """`what` is the call that the ranks meet in. `group_timeout`, in seconds, is only quoted in warnings."""
        self._store, self._rank, self._size, self._what = store, rank, size, what
        self._group_timeout = group_timeout
        self._began, self._warn_after = time.monotonic(), watcher.WARNING_SECONDS
        self._first = self._round = 0  # The round that this rank opened, and the one that it is in.

    def meet(self, seconds: float, route: str | None = None) -> Meeting:
        """Wait up to `seconds` for all ranks. `route` is an address at which other nodes reach this one."""
        try:
            name = self._take_part(seconds, route)
            key = f"{self._round}/route"
            return Meeting(name, self._store.get(key).decode() if self._store.check([key]) else None)
        except dist.DistError as error:
            raise CollectiveError(
                f"Lost the process group's store during {self._what}: rank 0, or the launcher that hosts the store, "
                f"has ended. If it finished normally, call {self._what} on every rank. If not, look in its log.",
                missing=[0],
            ) from error

    def _take_part(self, seconds: float, route: str | None) -> str:
        self._first = self._store.add("round", 1)
        self._check_in(self._first, route)
        try:
            while (outcome := self._outcome()) in (None, _LEFT):
                if (newest := self._store.add("round", 0)) == self._round:
                    self._wait(seconds)
                elif self._decide(_LEFT) == _LEFT:
                    self._check_in(newest, route)
        except CollectiveError:
            if (outcome := self._give_up()) == _LEFT:
                raise
        except KeyboardInterrupt:
            with contextlib.suppress(dist.DistError):
                self._give_up()
            raise
        assert outcome is not None
        return outcome

    def _check_in(self, number: int, route: str | None) -> None:
        self._round = number
        self._store.set(f"rank/{self._rank}", str(number))
        if route is not None:
            self._store.set(f"{number}/route", route)
        if self._store.add(f"{number}/arrivals", 1) == self._size:
            self._decide(uuid.uuid4().hex)

    def _give_up(self) -> str:
        """Leave the round, and return its outcome, as the last rank may have come just now."""
        self._store.set(f"rank/{self._rank}", str(-self._round))
        return self._decide(_LEFT)

    def _outcome(self) -> str | None:
        key = f"{self._round}/outcome"
        return self._store.get(key).decode() if self._store.check([key]) else None

    def _decide(self, outcome: str) -> str:
        """Set the round's outcome unless some rank already has, and return it."""
        return self._store.compare_set(f"{self._round}/outcome", "", outcome).decode()

    def _wait(self, seconds: float) -> None:
        """Sleep briefly. Warn of the absent ranks now and then, and raise once `seconds` have passed."""
        waited = time.monotonic() - self._began
        if waited > min(seconds, self._warn_after) and (missing := self._absent()):
            if waited > seconds:
                raise did_not_reach(missing, self._what, f" within {seconds:g} s")
            self._warn_after *= 4
            if self._rank == min(set(range(self._size)) - set(missing)):
                cause = f"{name_ranks(missing).capitalize()} did not arrive yet."
                watcher.log_long_wait(
                    self._rank, f"has waited {waited:.0f} s in {self._what}", cause, self._group_timeout
                )
        time.sleep(min(waited / 10, 0.05 + self._size / 4000))  # All ranks ask one store.

    def _absent(self) -> list[int]:
        """The ranks that have not checked in since this one arrived, or else those that came and gave up."""
        rounds = [self._store.add(f"rank/{rank}", 0) for rank in range(self._size)]
        never_came = [rank for rank, number in enumerate(rounds) if abs(number) < self._first]
        return never_came or [rank for rank, number in enumerate(rounds) if number < 0]
