"""Learning at once that a rank has gone, which NCCL does not report: its kernels just wait.

The ranks form a binary tree of idle TCP connections. The system closes those of a process that ends, however it ends,
and the neighbours pass the news on. From then on they need no store, which may have gone down with rank 0.
"""

import contextlib
import json
import math
import os
import selectors
import socket
import struct
import weakref

import torch.distributed as dist

NO_COLLECTIVE = -1
_KEEPALIVE_SECONDS = 30
_NEWS = struct.Struct("!q?")  # A limit, and whether the sender is leaving.


class Lifelines:
    """Collective to construct. `limit` is the number of collectives that all departed ranks have taken part in."""

    def __init__(self, store: dist.Store, world: dist.ProcessGroup, address: str, timeout: float) -> None:
        self.limit = math.inf
        self._selector = selectors.PollSelector()  # Unlike epoll, it shares nothing with a forked process.
        rank, family = world.rank(), socket.AF_INET6 if ":" in address else socket.AF_INET
        children = [child for child in (2 * rank + 1, 2 * rank + 2) if child < world.size()]
        with socket.create_server((address, 0), family=family) as listener:
            listener.settimeout(timeout)
            store.set(f"lifeline/{rank}", json.dumps(listener.getsockname()[:2]))
            parents = [json.loads(store.get(f"lifeline/{(rank - 1) // 2}"))] if rank else []
            lines = [socket.create_connection(tuple(parent), timeout) for parent in parents]
            lines += [listener.accept()[0] for _ in children]
        for line in lines:
            # Or a firewall might close it for being idle, which would pass for a death.
            line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)
            self._selector.register(line, selectors.EVENT_READ)
        self._lines = lines
        _open.add(self)

    def listen(self, seconds: float) -> None:
        """Wait that long for news, and pass it on."""
        for key, _ in self._selector.select(seconds):
            line = key.fileobj
            assert isinstance(line, socket.socket)
            news = b""
            with contextlib.suppress(OSError):
                news = line.recv(_NEWS.size, socket.MSG_WAITALL)
            killed = len(news) < _NEWS.size
            limit, is_gone = (NO_COLLECTIVE, True) if killed else _NEWS.unpack(news)
            if is_gone:
                self._selector.unregister(line)
            if limit < self.limit:
                self.limit = limit
                self._tell(limit, leaving=False)

    def leave(self, collectives: int) -> None:
        """Say how many collectives this rank has seen through, so that the others may still finish those."""
        self._tell(int(min(collectives, self.limit)), leaving=True)
        self.close()

    def close(self) -> None:
        for line in self._lines:
            line.close()

    def _tell(self, limit: int, *, leaving: bool) -> None:
        for line in self._lines:
            with contextlib.suppress(OSError):
                line.sendall(_NEWS.pack(limit, leaving))


def _close_inherited() -> None:
    """A loader's workers outlive a killed rank by seconds, and would keep its connections open."""
    for lifelines in _open:
        lifelines.close()


_open: "weakref.WeakSet[Lifelines]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_inherited)
