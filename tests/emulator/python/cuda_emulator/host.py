"""Running an operator's CPU kernel on "device" memory, which is host memory."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

CPU = torch.device("cpu")


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    elif isinstance(value, dict):
        yield from leaves(list(value.values()))
    else:
        yield value


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Like torch's `tree_map`, which is too slow to call for every operator."""
    if isinstance(value, list):
        return [map_leaves(function, item) for item in value]
    if isinstance(value, tuple):
        return tuple(map_leaves(function, item) for item in value)
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    return function(value)


def on_host(value: Any) -> Any:
    """An argument for the CPU kernel. Like a kernel's pointer, a tensor shares memory and doesn't keep it alive."""
    if isinstance(value, torch.Tensor) and value.is_cuda:
        storage = value.untyped_storage()
        alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
        tensor = torch.empty(0, dtype=value.dtype, device=CPU)
        tensor.set_(alias, value.storage_offset(), value.shape, value.stride())
        return tensor.conj() if value.is_conj() else tensor
    if isinstance(value, torch.device) and value.type == "cuda":
        return CPU
    if isinstance(value, torch.Generator) and value.device.type == "cuda":
        return None
    return value


@dataclasses.dataclass
class HostCall:
    """The arithmetic of one operator: made at once, or kept by a graph capture for each replay."""

    kernel: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: Any = None
    generator: torch.Generator | None = None  # The CUDA generator of a random operator,
    draws: int = 0  # and how far the operator advances it.

    def run(self, offset: int = 0) -> None:
        """Random numbers depend only on the CUDA generator's seed and on `offset`, as on a GPU."""
        if self.generator is None:
            self.store(self.kernel(*self.args, **self.kwargs))
            return
        state = torch.get_rng_state()
        torch.default_generator.manual_seed(hash((self.generator.initial_seed(), offset)) % 2**62)
        try:
            self.store(self.kernel(*self.args, **self.kwargs))
        finally:
            torch.set_rng_state(state)

    def store(self, values: Any) -> None:
        for output, value in zip(leaves(self.outputs), leaves(values), strict=False):
            # The two kernels may differ in which optional results they fill.
            filled = all(isinstance(tensor, torch.Tensor) and tensor.numel() for tensor in (output, value))
            if filled and output.data_ptr() != value.data_ptr():
                output.copy_(value)
