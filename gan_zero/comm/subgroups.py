"""Sharding within a node and replicating across nodes: the two smaller groups that a rank is then part of."""

import weakref
from typing import Protocol

import torch.distributed as dist

from gan_zero.comm.errors import CollectiveError


class Ranks(Protocol):
    """What a collective needs to know of those who take part. A single rank may have no process group."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def process_group(self) -> dist.ProcessGroup: ...

    @property
    def backend(self) -> str: ...


class Alone:
    """The `Ranks` of this process alone, such as its replicas when there is only one copy of the state."""

    rank, size = 0, 1

    @property
    def process_group(self) -> dist.ProcessGroup:
        raise AssertionError("A single rank has no collectives.")

    @property
    def backend(self) -> str:
        raise AssertionError("A single rank has no collectives.")


class Subgroup:
    """Some of the ranks of `parent`. The process group is held weakly, so that destroying it closes its sockets."""

    def __init__(self, parent: Ranks, reference: "weakref.ref[dist.ProcessGroup]") -> None:
        self._parent, self._reference = parent, reference
        self.rank, self.size = self.process_group.rank(), self.process_group.size()

    @property
    def process_group(self) -> dist.ProcessGroup:
        self._parent.process_group  # noqa: B018  It raises once that one has been destroyed.
        if (found := self._reference()) is None:
            raise CollectiveError("A process group that gan_zero made for `shard_size` has been destroyed. Keep it.")
        return found

    @property
    def backend(self) -> str:
        return self._parent.backend
