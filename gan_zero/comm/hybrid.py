"""Hybrid sharding: cutting the ranks into equal runs, each of which holds one copy of the sharded state."""

import itertools
import os
import socket
import uuid
import weakref
from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist

from gan_zero import torch_private
from gan_zero.comm import backends
from gan_zero.comm.errors import first_differing
from gan_zero.comm.group import Group
from gan_zero.comm.subgroups import Alone, Subgroup

# Containers on several nodes may share a host name.
_NODE_VARIABLES = ("GROUP_RANK", "NODE_RANK", "CROSS_RANK", "SLURM_NODEID")
_Groups = list[weakref.ref[dist.ProcessGroup]]
# For each process group and shard size. Torch holds the groups, until `destroy_process_group`.
_made: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[int, _Groups]] = weakref.WeakKeyDictionary()


def divide(group: Group, shard_size: int | Literal["node"] | None) -> Group:
    """Return the group, with its shard and replica groups. Collective.

    The shards get a communicator of their own even if they span all ranks. Their collectives may come without an
    agreement, and must then not pair with one that the user has made on some ranks alone.
    """
    size = resolve_shard_size(group, shard_size)
    if group.size == 1:
        return group
    parent = group.process_group
    known = _made.setdefault(parent, {})
    if size not in known:
        ranks = range(group.size)
        partitions = [[ranks[first : first + size] for first in ranks[::size]]]
        if size < group.size:
            partitions.append([ranks[place::size] for place in range(size)])
        known[size] = [weakref.ref(_split(group, parts)) for parts in partitions]
        group.connect().watcher.subgroups.update(filter(None, (reference() for reference in known[size])))
    shards, *replicas = (Subgroup(group, reference) for reference in known[size])
    return group.divided(shards, replicas[0] if replicas else Alone())


def _split(group: Group, parts: list[range]) -> Any:
    """Make a process group of each part of the group's ranks, and return the one that this rank is in. Collective.

    Torch's public calls need every rank of the job. Unless they split NCCL's communicator, they also connect under
    names that a restarted job has used before, on a store that still holds the dead ranks' addresses.
    """
    parent = group.process_group
    timeout = torch_private.timeout_of(parent)
    token = group.from_rank_0("making the shard groups", uuid.uuid4().hex)
    own = next(part for part in parts if group.rank in part)
    name = f"{backends.OWN_PREFIX}{token}-{own[0]}"
    is_nccl_alone = backends.nccl_of(parent) is not None and len(torch_private.device_types_of(parent)) == 1
    can_split = is_nccl_alone and group.size == dist.get_world_size() and parent.bound_device_id is not None
    # Torch's older NCCL backend crashes when it splits a default group that is not the process's first.
    if not group.agree("making the shard groups", not can_split or bool(getattr(backends.nccl_of(parent), "uid", 0))):
        assert parent.bound_device_id is not None
        torch.cuda.synchronize(parent.bound_device_id)  # NCCL splits only a communicator that is idle.
        return dist.split_group(parent, [list(part) for part in parts], timeout, group_desc=name)
    members = dist.get_process_group_ranks(parent)
    return torch_private.new_named_group([members[rank] for rank in own], name, group.backend, timeout)


def resolve_shard_size(group: Group, shard_size: int | Literal["node"] | None) -> int:
    """Return the number of ranks that share one copy. Collective unless it is `None`, and raises on all ranks."""
    if shard_size is None:
        return group.size
    asked, nodes = zip(*group.meet("choosing the shard groups", (shard_size, this_node())), strict=True)
    if other := first_differing(asked):
        raise ValueError(
            f"Rank 0 has `shard_size={asked[0]!r}`, but rank {other} has {asked[other]!r}. Give every rank the same."
        )
    if shard_size == "node":
        return _ranks_per_node(nodes)
    if group.size % shard_size:
        sizes = ", ".join(str(size) for size in range(1, group.size + 1) if group.size % size == 0)
        raise ValueError(
            f'`shard_size={shard_size}` does not divide the number of ranks, {group.size}. Use {sizes}, "node" or None.'
        )
    return shard_size


def this_node() -> tuple[str | None, ...]:
    """Return a value that the ranks of this node share, and no others."""
    return socket.gethostname(), *map(os.environ.get, _NODE_VARIABLES)


def _ranks_per_node(nodes: Sequence[Any]) -> int:
    runs = [len(list(run)) for _, run in itertools.groupby(nodes)]
    if len(runs) != len(set(nodes)):
        raise ValueError(
            '`shard_size="node"` needs the ranks of each node to be consecutive, but they are dealt out among the '
            "nodes. Start them in blocks, as torchrun and `srun --distribution=block` do."
        )
    if len(set(runs)) > 1:
        raise ValueError(
            f'`shard_size="node"` needs equally many ranks on each node, but the nodes have {runs}. Start the same '
            "number on each, or pass a number that divides each of these."
        )
    return runs[0]
