"""The ranks' first meeting, on the store. A rank that came alone can give up here, as it could not inside gloo.

An attempt has one outcome, the first that any rank sets: the last to arrive says that they have met, and one that gives
up says that it has left. So the ranks never differ on whether to go on. The others then begin the next attempt.
"""

import contextlib
import itertools
import time
import uuid
from typing import NamedTuple

import torch.distributed as dist

from gan_zero import torch_private
from gan_zero.comm import waits
from gan_zero.comm.errors import CollectiveError, did_not_reach, name_ranks

_LEFT = "left"


class Greeting(NamedTuple):
    name: str  # Of this meeting alone, as a store may outlive a process group.
    route: str | None  # One of those that the ranks have offered.


def greet(store: dist.Store, world: dist.ProcessGroup, route: str | None, what: str, seconds: float) -> Greeting:
    caller = _Caller(world, what, seconds)
    try:
        for number in itertools.count():
            attempt = dist.PrefixStore(f"greeting/{number}", store)
            if not attempt.check(["outcome"]) and (outcome := caller.join(attempt, route)) != _LEFT:
                break
        return Greeting(outcome, attempt.get("route").decode() if attempt.check(["route"]) else None)
    except dist.DistError as error:
        raise CollectiveError(
            f"Lost the process group's store during {what}: rank 0, or the launcher that hosts the store, has ended. "
            f"If it finished normally, call {what} on every rank. If not, look in its log.",
            missing=[0],
        ) from error


class _Caller:
    def __init__(self, world: dist.ProcessGroup, what: str, seconds: float) -> None:
        self._world, self._what, self._seconds = world, what, seconds
        self._began, self._warn_after = time.monotonic(), waits.WARNING_SECONDS
        self._joined: list[dist.Store] = []

    def join(self, attempt: dist.Store, route: str | None) -> str:
        """Returns the outcome."""
        self._joined.append(attempt)
        attempt.set(f"rank/{self._world.rank()}", "here")
        if route is not None:
            attempt.set("route", route)
        if attempt.add("arrivals", 1) == self._world.size():
            return _decide(attempt, uuid.uuid4().hex)
        try:
            while not attempt.check(["outcome"]):
                self._wait()
        except CollectiveError:
            if _decide(attempt, _LEFT) == _LEFT:
                raise
        except KeyboardInterrupt:
            with contextlib.suppress(dist.DistError):
                _decide(attempt, _LEFT)
            raise
        return attempt.get("outcome").decode()

    def _wait(self) -> None:
        waited, ranks = time.monotonic() - self._began, range(self._world.size())
        if waited > min(self._seconds, self._warn_after) and (missing := self._absent()):
            if waited > self._seconds:
                raise did_not_reach(missing, self._what, f" within {self._seconds:g} s")
            self._warn_after *= 4
            if self._world.rank() == min(set(ranks) - set(missing)):
                cause = f"{name_ranks(missing).capitalize()} did not arrive yet."
                patience = torch_private.timeout_of(self._world).total_seconds()
                waits.log_long_wait(self._world.rank(), f"has waited {waited:.0f} s in {self._what}", cause, patience)
        time.sleep(min(waited / 10, 0.05))

    def _absent(self) -> list[int]:
        """Those that never came, or else those that came and gave up."""
        for attempts in (self._joined, self._joined[-1:]):
            ranks = range(self._world.size())
            if absent := [rank for rank in ranks if not any(each.check([f"rank/{rank}"]) for each in attempts)]:
                return absent
        return []


def _decide(attempt: dist.Store, outcome: str) -> str:
    return attempt.compare_set("outcome", "", outcome).decode()
