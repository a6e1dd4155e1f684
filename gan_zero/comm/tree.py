"""Merging one message from each host, so that a rank exchanges O(log N) of them.

Gloo's all-reduce is a ring, which takes a hop for each rank. So the ranks are cut into blocks of up to eight, and the
first ranks of those into blocks again. Within a block, an all-to-all takes one hop. A message goes up through the
blocks and down again, and a rank has connections only to those in its own.
"""

import ctypes
import functools
import operator
import pickle
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from gan_zero.comm import backends

FAN_OUT = 8
_LENGTH_BYTES = 8
_OPTIONS = dist.AllToAllOptions()
T = TypeVar("T")
Wait = Callable[[Any], None]


def route(rank: int, size: int) -> list[range]:
    """The blocks in which this rank exchanges messages, in order. All but the top one come twice."""
    up: list[range] = []
    stride = 1
    while rank % stride == 0:
        span = stride * FAN_OUT
        first = rank - rank % span
        block = range(first, min(first + span, size), stride)
        if span >= size:
            return [*up, block, *reversed(up)]
        up += [block] if len(block) > 1 else []
        stride = span
    return [*up, *reversed(up)]


class Tree:
    """This rank's connections in the tree. Collective to construct. `connect` makes the gloo group of a block."""

    def __init__(self, rank: int, size: int, connect: Callable[[range], dist.ProcessGroup]) -> None:
        blocks = route(rank, size)
        groups = {block: connect(block) for block in dict.fromkeys(blocks)}
        self._route = [groups[block] for block in blocks]
        self._unfinished: list[Any] = []  # Exchanges that this rank has not waited for.
        self._unsent: list[tuple[dist.ProcessGroup, int]] = []  # The rest of the union that it has begun.

    def union(self, bits: int, length: int, wait: Wait) -> int:
        """OR all ranks' bits, in messages of `length` bytes. `wait` is given each exchange, and may raise."""
        self._unsent = [(group, length) for group in self._open_route()]
        while self._unsent:
            rows = self._exchange(self._unsent.pop(0)[0], bits.to_bytes(length, "little"), wait)
            bits = functools.reduce(operator.or_, (int.from_bytes(row, "little") for row in rows))
        return bits

    def leave(self, bits: int, next_length: int) -> None:
        """Send these bits in the rest of a union whose `wait` has raised, and in the next. Wait for neither."""
        for group, length in [*self._unsent, *((group, next_length) for group in self._route)]:
            self._start(group, bits.to_bytes(length, "little"))

    def merge(self, value: T, merge: Callable[[Iterable[T]], T], wait: Wait) -> T:
        """Merge all ranks' picklable values, of any size. Merging a value in twice must change nothing."""
        for group in self._open_route():
            message = pickle.dumps(value)
            lengths = self._exchange(group, len(message).to_bytes(_LENGTH_BYTES, "little"), wait)
            longest = max(int.from_bytes(length, "little") for length in lengths)
            value = merge(map(pickle.loads, self._exchange(group, message.ljust(longest), wait)))
        return value

    def disconnect(self) -> None:
        """Make this rank's exchanges raise, and those of the ranks that wait for it."""
        for group in dict.fromkeys(self._route):
            backends.disconnect(group)

    def keep_if_busy(self) -> None:
        """Leak the groups if this rank has left an exchange unfinished, as gloo's destructor would wait for it."""
        if any(not work.is_completed() for work in self._unfinished):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._route, self._unfinished)))

    def close(self) -> None:
        """Drop the groups, which closes their sockets."""
        self.keep_if_busy()
        self._route, self._unsent, self._unfinished = [], [], []

    def _open_route(self) -> list[dist.ProcessGroup]:
        if not (groups := self._route):
            raise RuntimeError("The process group has been destroyed.")
        return groups

    def _exchange(self, group: dist.ProcessGroup, message: bytes, wait: Wait) -> list[bytearray]:
        work, received = self._start(group, message)
        wait(work)
        self._unfinished = [each for each in self._unfinished[:-1] if not each.is_completed()]
        return [received[start : start + len(message)] for start in range(0, len(received), len(message))]

    def _start(self, group: dist.ProcessGroup, message: bytes) -> tuple[Any, bytearray]:
        sent = bytearray(message * group.size())
        received = bytearray(len(sent))
        output, input_ = torch.frombuffer(received, dtype=torch.uint8), torch.frombuffer(sent, dtype=torch.uint8)
        self._unfinished.append(work := group.alltoall_base(output, input_, [], [], _OPTIONS))
        return work, received
