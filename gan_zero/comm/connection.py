"""What a process sets up, once for each process group, to talk to the other hosts."""

import atexit
import json
import math
import multiprocessing.util
import os
import time
import uuid
import weakref
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from gan_zero import torch_private
from gan_zero.comm import network, threads, waits
from gan_zero.comm.agreement import Agreement, Call
from gan_zero.comm.errors import CollectiveError, did_not_reach, name_ranks
from gan_zero.comm.lifelines import Lifelines
from gan_zero.comm.liveness import Liveness

_STUCK = "waiting in a collective of its own, such as a barrier"


class Connection:
    """The liveness watcher, and the gloo groups that agreements run on. Collective to construct."""

    _latest: ClassVar["Connection | None"] = None

    @classmethod
    def existing(cls, world: dist.ProcessGroup | None) -> "Connection | None":
        latest = cls._latest
        return latest if latest is not None and world is not None and latest.world() is world else None

    @classmethod
    def of(cls, world: dist.ProcessGroup, what: str, timeout: float | None) -> "Connection":
        if (connection := cls.existing(world)) is None:
            if cls._latest is not None:
                cls._latest.close()
            connection = cls._latest = cls(world, what, timeout)
        return connection

    def __init__(self, world: dist.ProcessGroup, what: str, timeout: float | None) -> None:
        self.world, self._timeout, self._process = weakref.ref(world), torch_private.timeout_of(world), os.getpid()
        patience = self._timeout.total_seconds()
        # Our own connection to the store: torch blocks its one while it sets up a communicator.
        store = dist.PrefixStore("gan_zero", torch_private.default_store().clone())
        is_nccl = torch_private.backend_name(world) == "nccl"
        route = network.route_to_master() if is_nccl else None
        seconds = patience if timeout is None or math.isinf(timeout) else timeout
        names, routes = zip(*_greet(store, world, [uuid.uuid4().hex, route], what, seconds), strict=True)

        # Under gloo, the default group has shown that gloo finds its way, and a lost rank breaks its collectives.
        self._interface = network.find_interface(route, routes) if is_nccl else None
        self._nccl = torch_private.backend_of(world, torch.device("cuda")) if is_nccl else None
        own_store = dist.PrefixStore(names[0], store)  # A store may outlive a process group.
        lifelines = self._interface and Lifelines(own_store, world, self._interface.address, patience)
        self.liveness = Liveness(own_store, world, lifelines)
        # Held weakly, so that `destroy_process_group` closes its sockets.
        self.main = Agreement(waits.MAIN, weakref.ref(self._new_host_group()), self.liveness)
        self._background: Agreement | None = None
        self.main.reach(Call("connecting"))
        store.delete_key(f"greeting/{world.rank()}")
        # On a thread, because it waits for every rank, and the beats must go on.
        self.liveness.deadlocks.answer = lambda rounds: threads.start(self._answer_for_a_stuck_rank, rounds)
        atexit.register(self.close)
        self._finalizer = multiprocessing.util.Finalize(self, self.close, exitpriority=0)  # A forked rank has no other.

    def count_queued(self) -> int | None:
        """A stray collective blocks under gloo. NCCL returns at once, and would pair it with the others' next."""
        return None if self._nccl is None else torch_private.count_collectives(self._nccl)

    def background(self) -> Agreement:
        """Collective on the first call."""
        if self._background is None:
            group = self._new_host_group()
            self._background = Agreement("background", lambda: group, self.liveness)
        return self._background

    def close(self) -> None:
        atexit.unregister(self.close)
        self._finalizer.cancel()
        if os.getpid() == self._process:
            self.liveness.close()
            for agreement in filter(None, (self.main, self._background)):
                agreement.close()

    def _new_host_group(self) -> Any:
        with network.listening_on(self._interface):
            return dist.new_group(backend="gloo", timeout=self._timeout)

    def _answer_for_a_stuck_rank(self, rounds: int) -> None:
        """The main thread sits in a barrier, say, while another rank waits for its part in an agreement."""
        try:
            with self.main.lock:
                if self.liveness.heartbeats.rounds[self.main.name] == rounds:
                    self.main.attempt(Call(_STUCK, collectives=self.count_queued()))
        except CollectiveError as error:
            self.liveness.interrupt(str(error))


def _greet(store: dist.Store, world: dist.ProcessGroup, value: Any, what: str, seconds: float) -> list[Any]:
    """Every rank's value, through the store. A rank that came alone can give up here, as it could not inside gloo."""
    keys, began = [f"greeting/{rank}" for rank in range(world.size())], time.monotonic()
    warn_after = waits.WARNING_SECONDS
    try:
        store.set(keys[world.rank()], json.dumps(value))
        while not store.check(keys):
            waited = time.monotonic() - began
            if waited > min(seconds, warn_after) and (missing := _absent(store, keys)):
                if waited > seconds:
                    store.delete_key(keys[world.rank()])
                    raise did_not_reach(missing, what, f" within {seconds:g} s")
                warn_after *= 4
                if world.rank() == min(set(range(world.size())) - set(missing)):
                    cause = f"{name_ranks(missing).capitalize()} did not arrive yet."
                    patience = torch_private.timeout_of(world).total_seconds()
                    waits.log_long_wait(world.rank(), f"has waited {waited:.0f} s in {what}", cause, patience)
            time.sleep(min(waited / 10, 0.05))
        return [json.loads(each) for each in store.multi_get(keys)]
    except dist.DistError as error:
        raise CollectiveError(
            f"Lost the process group's store during {what}: rank 0, or the launcher that hosts the store, has ended. "
            f"If it finished normally, call {what} on every rank. If not, look in its log.",
            missing=[0],
        ) from error


def _absent(store: dist.Store, keys: list[str]) -> list[int]:
    return [rank for rank, key in enumerate(keys) if not store.check([key])]
