"""What one rank hands over to be saved."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gan_zero.checkpoint.errors import CheckpointError
from gan_zero.checkpoint.manifest import TensorInfo, find_tensor_fault


@dataclasses.dataclass(frozen=True, eq=False)
class Deferred:
    """Stands for a 1-D tensor that takes a copy to make, so that the copy exists only while it is written."""

    make: Callable[[], Tensor]
    dtype: torch.dtype
    elements: range

    def numel(self) -> int:
        return len(self.elements)

    def element_size(self) -> int:
        return self.dtype.itemsize

    def __getitem__(self, part: slice) -> "Deferred":
        return dataclasses.replace(self, elements=self.elements[part])

    def values(self) -> Tensor:
        return self.make()[self.elements.start : self.elements.stop]


@dataclasses.dataclass(frozen=True, eq=False)
class Piece:
    """Elements `[start, start + data.numel())` of the tensor `key`, flattened in row-major order.

    `data` is 1-D, of any dtype and on any device. Over all ranks, the pieces must cover each tensor exactly once.
    """

    key: str
    shape: tuple[int, ...]
    start: int
    data: Tensor | Deferred

    def check(self) -> None:
        """Raise if the piece can't be saved, or doesn't lie inside its tensor."""
        data = self.data
        if isinstance(data, Tensor) and (data.is_meta or data.is_quantized or data.layout != torch.strided):
            raise CheckpointError(
                f'Can\'t save "{self.key}": it is sparse, quantized or on the meta device. Make it a dense tensor, or '
                "keep it out of the state dict, as `register_buffer(..., persistent=False)` does."
            )
        if fault := find_tensor_fault(self.key, TensorInfo(tuple(self.shape), data.dtype)):
            raise CheckpointError(f"Can't save: {fault}. Change that tensor, or keep it out of the state dict.")
        if isinstance(data, Deferred):
            return
        if data.dim() != 1 or not 0 <= self.start <= math.prod(self.shape) - data.numel():
            raise CheckpointError(
                f'A piece of "{self.key}" has shape {tuple(data.shape)} and starts at {self.start}, but it must be a '
                f"1-D run of elements inside the shape {tuple(self.shape)}."
            )


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    """One rank's part of a checkpoint.

    `state` maps section names to small objects, and only rank 0's is written. `rank_state` is written by every rank.
    Rank 0's `origin` is a little JSON for the head of the manifest, where it can be read without opening the rest.
    """

    pieces: list[Piece]
    state: dict[str, Any] = dataclasses.field(default_factory=dict)
    rank_state: dict[str, Any] = dataclasses.field(default_factory=dict)
    origin: dict[str, Any] = dataclasses.field(default_factory=dict)
