"""Counting what passes through collectives, at the c10d operators that every library ends up calling."""

import collections
import contextlib
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gan_zero.comm import collectives as ours
from gan_zero.comm.agreement import Agreement

# Which argument holds the whole, unsharded data, and how many times it counts. An all-reduce is a reduce-scatter
# and an all-gather.
_PAYLOADS = {
    "allreduce_": (0, 2),
    "allreduce_coalesced_": (0, 2),
    "allgather_": (0, 1),
    "_allgather_base_": (0, 1),
    "allgather_coalesced_": (0, 1),
    "allgather_into_tensor_coalesced_": (0, 1),
    "reduce_scatter_": (1, 1),
    "_reduce_scatter_base_": (1, 1),
    "reduce_scatter_tensor_coalesced_": (1, 1),
    "alltoall_": (1, 1),
    "alltoall_base_": (1, 1),
    "broadcast_": (0, 1),
    "reduce_": (0, 1),
    "barrier": (0, 0),
}


class Collective(NamedTuple):
    ranks: tuple[int, ...]
    bytes: int  # Of the whole, unsharded data.
    passes: int  # Of that data around the ranks.


class Traffic(TorchDispatchMode):
    """A context that counts this rank's collectives, and apart from them gan_zero's agreements between hosts."""

    def __init__(self) -> None:
        super().__init__()
        self.collectives: collections.Counter[Collective] = collections.Counter()
        self.agreements = 0
        self._is_counted = False
        self._patches = contextlib.ExitStack()

    @property
    def bytes(self) -> int:
        return sum(each.bytes * each.passes * count for each, count in self.collectives.items())

    @property
    def calls(self) -> int:
        return self.collectives.total()

    def __enter__(self) -> "Traffic":
        reach, gather = Agreement.reach, ours.start_all_gather

        def counted(*args: Any, **kwargs: Any) -> Any:
            self.agreements += 1
            with mock.patch.object(self, "_is_counted", True):
                return reach(*args, **kwargs)

        def counted_once(group: Any, flat: Tensor, *function: Any) -> Any:
            """Between two CPU ranks, it is made of a broadcast from each."""
            self.collectives[Collective(tuple(dist.get_process_group_ranks(group.process_group)), flat.nbytes, 1)] += 1
            with mock.patch.object(self, "_is_counted", True):
                return gather(group, flat, *function)

        self._patches.enter_context(mock.patch.object(Agreement, "reach", counted))
        self._patches.enter_context(mock.patch.object(ours, "start_all_gather", counted_once))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._patches.close()
        super().__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not Tensor and kind is not torch.nn.Parameter for kind in types):
            return NotImplemented  # A subclass unwraps itself first, and what it then calls is seen here.
        if "c10d" in func.namespace and not self._is_counted:
            name = func.overloadpacket.__name__
            if name not in _PAYLOADS:
                raise NotImplementedError(f"There is no rule for counting the collective {func}. Add one.")
            index, passes = _PAYLOADS[name]
            group = dist.ProcessGroup.unbox(next(each for each in args if isinstance(each, torch.ScriptObject)))
            size = sum(tensor.nbytes for tensor in tree_leaves(args[index]))
            self.collectives[Collective(tuple(dist.get_process_group_ranks(group)), size, passes)] += 1
        return func(*args, **(kwargs or {}))
