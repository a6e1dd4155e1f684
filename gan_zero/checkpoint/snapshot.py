"""What one rank hands over to be saved."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from gan_zero.checkpoint.errors import CheckpointError


@dataclasses.dataclass(frozen=True, eq=False)
class Piece:
    """Elements `[start, start + data.numel())` of the tensor `key`, flattened in row-major order.

    `data` is 1-D, of any dtype and on any device. Over all ranks, the pieces must cover each tensor exactly once.
    """

    key: str
    shape: tuple[int, ...]
    start: int
    data: Tensor

    def check(self) -> None:
        data = self.data
        if data.is_meta or data.is_quantized or data.layout != torch.strided:
            raise CheckpointError(
                f'Can\'t save "{self.key}": it is sparse, quantized or on the meta device. Make it a dense tensor, or '
                "keep it out of the state dict, as `register_buffer(..., persistent=False)` does."
            )
        if data.dim() != 1 or not 0 <= self.start <= math.prod(self.shape) - data.numel():
            raise CheckpointError(
                f'A piece of "{self.key}" has shape {tuple(data.shape)} and starts at {self.start}, but it must be a '
                f"1-D run of elements inside the shape {tuple(self.shape)}."
            )


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    """One rank's part of a checkpoint.

    `state` maps section names to small objects, and only rank 0's is written. `rank_state` is written by every rank.
    """

    pieces: list[Piece]
    state: dict[str, Any] = dataclasses.field(default_factory=dict)
    rank_state: dict[str, Any] = dataclasses.field(default_factory=dict)
