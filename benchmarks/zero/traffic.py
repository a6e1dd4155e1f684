"""Counting what passes through collectives, at the c10d operators that every library ends up calling."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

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


class Traffic(TorchDispatchMode):
    """A context that sums this rank's bytes in collectives, control messages included."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes = self.calls = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not Tensor and kind is not torch.nn.Parameter for kind in types):
            return NotImplemented  # A subclass unwraps itself first, and what it then calls is seen here.
        if "c10d" in func.namespace:
            name = func.overloadpacket.__name__
            if name not in _PAYLOADS:
                raise NotImplementedError(f"There is no rule for counting the collective {func}. Add one.")
            index, times = _PAYLOADS[name]
            self.bytes += times * sum(tensor.nbytes for tensor in tree_leaves(args[index]))
            self.calls += 1
        return func(*args, **(kwargs or {}))
