"""Sharding within a node and replicating across nodes: the two smaller groups that a rank is then part of."""

from typing import Protocol

import torch.distributed as dist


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
    rank, size = 0, 1

    @property
    def process_group(self) -> dist.ProcessGroup:
        raise AssertionError("A single rank has no collectives.")

    @property
    def backend(self) -> str:
        raise AssertionError("A single rank has no collectives.")
