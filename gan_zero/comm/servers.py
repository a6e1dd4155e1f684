"""The objects of this rank that can serve another rank's read. See `reads`."""

import weakref
from collections.abc import Callable
from typing import Any

from gan_zero.comm.calls import Request, ServerId

Prepare = Callable[[Any], Callable[[], object] | None]


class Servers:
    """Their methods, held weakly, under ids that are the same on all ranks."""

    def __init__(self) -> None:
        self._methods: dict[ServerId, tuple[weakref.WeakMethod[Prepare], weakref.WeakMethod[Any] | None]] = {}
        self._last_id: ServerId = (0, 0)
        self.has_had_any = False  # Unlike those that the garbage collector has left, this is the same on all ranks.

    def add(self, prepare: "weakref.WeakMethod[Prepare]", reconcile: "weakref.WeakMethod[Any] | None") -> ServerId:
        """Register the methods of a `Reads`, and return their id."""
        self._methods = {server: self._methods[server] for server in self.alive()}
        self._last_id = self._last_id[0], self._last_id[1] + 1
        self._methods[self._last_id], self.has_had_any = (prepare, reconcile), True
        return self._last_id

    def count_from(self, agreement: int) -> None:
        """Number the next ones after this agreement, so that a start that failed on one rank shifts no later id."""
        self._last_id = agreement, 0

    def alive(self) -> dict[ServerId, Prepare]:
        """Return the `prepare` of each. Their objects stay alive while the result is held."""
        found = {server: prepare() for server, (prepare, _) in self._methods.items()}
        return {server: prepare for server, prepare in found.items() if prepare is not None}

    def prepare(self, request: Request) -> Callable[[], object] | None:
        """Return the function that serves a request, or `None` if this rank can't."""
        prepare = self._methods[request.server][0]() if request.server in self._methods else None
        return None if prepare is None else prepare(request.key)

    def reconcile(self, collect: Callable[[list[ServerId]], list[list[ServerId]]]) -> None:
        """Call `reconcile` of those that every rank still has. `collect` returns each rank's list. Collective."""
        alive = self.alive()
        for server in sorted(set(alive).intersection(*collect(list(alive)))):
            if (reference := self._methods[server][1]) is not None and (reconcile := reference()) is not None:
                reconcile()
