"""Reads the tensors of DeepSpeed's files a window at a time: to compare them, and as pieces while they are written."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gan_zero.checkpoint import Deferred, Piece
from gan_zero.zero.deepspeed.same_save import require_same_weight
from gan_zero.zero.deepspeed.stock_checkpoint import Run, ScatteredTensor, load

WINDOW_BYTES = 64 * 2**20
_LARGEST_PAGE = 2**21  # The kernel may map this much of a file for one byte that is read.


def _mapper(files: int, *, trust: bool) -> Callable[[Path, int], Any]:
    """A function that opens a file for a window. A page stays in memory as long as its mapping, so each maps anew."""
    return functools.lru_cache(maxsize=files)(lambda file, window: load(file, trust=trust))


def compare_weights(copies: Mapping[Run, Run], *, trust: bool) -> None:
    """Raise unless each run of masters is from the same save as its copy in a model file."""
    mapped, end = _mapper(2, trust=trust), 0
    for master, copy in sorted(copies.items(), key=lambda pair: pair[0].file):
        end += 2 * min(torch.float32.itemsize * len(master.elements), _LARGEST_PAGE)
        found, expected = (run.read(mapped(run.file, end // WINDOW_BYTES)) for run in (copy, master))
        require_same_weight(copy.key_path[-1], copy.file, found, master.file, expected)


def pieces_of(tensors: Mapping[str, ScatteredTensor], *, trust: bool, on_read: Callable[[int], Any]) -> list[Piece]:
    """Return the tensors as pieces that are read while they are written.

    `on_read` gets the number of bytes up to the end of each piece, as that piece is read.
    """
    mapped = _mapper(1, trust=trust)

    def read(run: Run, end: int) -> Tensor:
        on_read(end)
        return run.read(mapped(run.file, end // WINDOW_BYTES))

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
