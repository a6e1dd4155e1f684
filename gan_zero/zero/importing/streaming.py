"""The tensors of DeepSpeed's files as pieces that are read while they are written, a window at a time."""

import functools
import operator
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gan_zero.checkpoint import Deferred, Piece
from gan_zero.zero.deepspeed.stock_checkpoint import Run, Scattered, load

WINDOW_BYTES = 64 * 2**20


def pieces_of(tensors: Mapping[str, Scattered], *, trust: bool, on_read: Callable[[int], Any]) -> list[Piece]:
    """`on_read` gets the number of bytes up to the end of each piece, as that piece is read."""

    @functools.lru_cache(maxsize=1)
    def mapped(file: Path, window: int) -> Any:
        """A page stays in memory for as long as its mapping, so each window maps the file anew."""
        return load(file, trust=trust)

    def read(run: Run, end: int) -> Tensor:
        on_read(end)
        values = functools.reduce(operator.getitem, run.trail, mapped(run.file, end // WINDOW_BYTES))
        return values.detach().reshape(-1)[run.elements.start : run.elements.stop]

    pieces, blocks = [], []
    for key, tensor in tensors.items():
        if not tensor.runs:
            pieces.append(Piece(key, tensor.shape, 0, torch.empty(0, dtype=tensor.dtype)))
        start, step = 0, WINDOW_BYTES // tensor.dtype.itemsize
        for run in tensor.runs:
            for first in range(0, len(run.elements), step):
                blocks.append((run._replace(elements=run.elements[first : first + step]), key, start + first))
            start += len(run.elements)
    end = 0
    for run, key, start in sorted(blocks, key=lambda block: block[0].file):
        tensor = tensors[key]
        end += len(run.elements) * tensor.dtype.itemsize
        data = Deferred(functools.partial(read, run, end), tensor.dtype, range(len(run.elements)))
        pieces.append(Piece(key, tensor.shape, start, data))
    return pieces
