"""What a process sets up, once for each process group, to talk to the other hosts."""

import atexit
import contextlib
import functools
import math
import multiprocessing.util
import os
import weakref
from collections.abc import Callable, Sequence
from typing import ClassVar

import torch.distributed as dist

from gan_zero import torch_private
from gan_zero.comm import backends, network
from gan_zero.comm.agreement import Agreement
from gan_zero.comm.calls import Call, Priority
from gan_zero.comm.errors import CollectiveError
from gan_zero.comm.liveness import PeerSockets
from gan_zero.comm.rendezvous import Rendezvous
from gan_zero.comm.tree import Tree
from gan_zero.comm.watcher import MAIN, Watcher


class Connection:
    """The watcher, and the gloo groups that agreements run on. Collective to construct."""

    _all: ClassVar[list["Connection"]] = []
    before_leaving: ClassVar[list[Callable[[], None]]] = []  # They finish the collectives that are still under way.

    @classmethod
    def existing(cls, world: dist.ProcessGroup | None) -> "Connection | None":
        """The process group's connection, if it has been made."""
        return None if world is None else next((each for each in cls._all if each.world() is world), None)

    @classmethod
    def of(cls, world: dist.ProcessGroup, what: str, timeout: float | None) -> "Connection":
        """The process group's connection. The first call makes it, and is collective."""
        if (connection := cls.existing(world)) is None:
            for ended in [each for each in cls._all if not torch_private.is_alive(each.world())]:
                cls._all.remove(ended)
                ended.close()
            _serve_before_shutdown()
            cls._all.append(connection := cls(world, what, timeout))
        return connection

    def __init__(self, world: dist.ProcessGroup, what: str, timeout: float | None) -> None:
        self.world, self._timeout, self._process = weakref.ref(world), torch_private.timeout_of(world), os.getpid()
        self._rank, self._size, group_timeout = world.rank(), world.size(), self._timeout.total_seconds()
        # Our own connection to the store: torch blocks its one while it sets up a communicator.
        prefix = f"gan_zero/{world.group_name}/{dist.get_global_rank(world, 0)}"
        store = dist.PrefixStore(prefix, torch_private.default_store().clone())
        is_nccl = (nccl := backends.nccl_of(world)) is not None
        if is_nccl and not backends.counts_collectives(nccl):
            raise ValueError(f'gan_zero can\'t watch the backend "{nccl.name()}". Start the process group with "nccl".')
        route = network.route_to_master() if is_nccl else None
        seconds = group_timeout if timeout is None or math.isinf(timeout) else timeout
        meeting = Rendezvous(store, self._rank, self._size, what, group_timeout).meet(
            seconds, network.if_routable(route)
        )

        # Under gloo, the default group has shown that gloo finds its way, and a lost rank breaks its collectives.
        self._interface = network.find_interface(route, meeting.route) if is_nccl else None
        store = dist.PrefixStore(meeting.name, store)
        self._store = store.clone()  # And one more, which gloo blocks in the same way.
        sockets = self._interface and PeerSockets(store, world, self._interface.address, group_timeout)
        self.watcher = Watcher(store, world, sockets)
        self.main = self._new_agreement(MAIN)
        self._background: Agreement | None = None
        self._has_left = False
        self.main.reach(Call("connecting"))
        atexit.register(self.close)
        # A rank that `multiprocessing` has forked does not run `atexit`.
        self._finalizer = multiprocessing.util.Finalize(self, self.close, exitpriority=0)

    def background(self) -> Agreement:
        """The series of agreements for a thread other than the one that trains. Collective on the first call."""
        if self._background is None:
            self._background = self._new_agreement("background")
        return self._background

    @functools.cached_property
    def host_group(self) -> dist.ProcessGroup:
        """A gloo group of all the ranks, for tensors on the CPU. Collective on first use."""
        return self._connect("tensors", range(self._size))

    def serve_readers(self, what: str, *, timeout: float = math.inf, is_last: bool = False) -> None:
        """Serve the ranks that read alone, until they come here too, or to another call. A failed rank doesn't wait.

        It raises only inside a block that another rank has failed in, since that rank will not come.
        """
        _servers = self.main.servers.alive()  # Held, as a script's variables may be gone by now.
        level = 0 if is_last else 2 * self.main.open_blocks
        if (self.main.servers.has_had_any or level) and os.getpid() == self._process and self.watcher.is_healthy():
            seconds = min(timeout, 0.9 * self._timeout.total_seconds())  # Before gloo's own, which would be an error.
            priority = Priority.LEAVING if is_last else Priority.SERVING
            try:
                self.main.reach(
                    Call(what, level, timeout=seconds, priority=priority, only_serves=True, is_last=is_last)
                )
            except CollectiveError as error:
                if level and error.follows_failure:
                    raise

    def leave(self) -> None:
        """Serve the other ranks for the last time, before the process group or the script ends."""
        if not self._has_left:
            self._has_left = True
            self.serve_readers("the end of the script", is_last=True)
            for hook in self.before_leaving if os.getpid() == self._process else ():
                with contextlib.suppress(RuntimeError):  # A rank is lost.
                    hook()

    def close(self) -> None:
        """Stop the watcher, and drop the connections. It does nothing in a forked child."""
        self.leave()
        atexit.unregister(self.close)
        self._finalizer.cancel()
        if os.getpid() == self._process:
            self.watcher.close()
            self.main.tree.close()
            if self._background is not None:  # A save may still be using it.
                self._background.tree.keep_if_busy()

    def _new_agreement(self, name: str) -> Agreement:
        return Agreement(name, Tree(self._rank, self._size, functools.partial(self._connect, name)), self.watcher)

    def _connect(self, name: str, ranks: Sequence[int]) -> dist.ProcessGroup:
        """Make a gloo group. Unlike `dist.new_group`, only its members call this, and torch's group count stays."""
        store = dist.PrefixStore(f"{name}/{ranks}", self._store)
        with network.listening_on(self._interface):
            return torch_private.new_gloo_group(store, ranks.index(self._rank), len(ranks), self._timeout)


@functools.cache
def _serve_before_shutdown() -> None:
    """Have `destroy_process_group`, which has no hook, call `Connection.leave` before it shuts down a group of ours."""
    shutdown = dist.ProcessGroup.shutdown

    def leave_and_shut_down(group: dist.ProcessGroup) -> None:
        for connection in Connection._all:  # noqa: SLF001
            if group is connection.world() or group in connection.watcher.subgroups:
                connection.leave()
        shutdown(group)

    dist.ProcessGroup.shutdown = leave_and_shut_down  # type: ignore[method-assign, assignment]
