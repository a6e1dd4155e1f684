"""Telling whether two objects hold the same, on two ranks or before and after a hook."""

import io
import pickle
import secrets
import types
from collections.abc import Callable, Hashable
from typing import Any

import torch
import xxhash
from torch import Tensor

from gan_zero.checkpoint.shards import blocks


def is_dense(tensor: Tensor) -> bool:
    """Return whether its elements lie in memory in the ordinary way."""
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def digest(tensor: Tensor) -> str:
    """Return a hash of a tensor's shape, dtype and bits."""
    if not is_dense(tensor):
        return repr(tensor)
    total = xxhash.xxh3_128(f"{tuple(tensor.shape)} {tensor.dtype}".encode())
    for block in blocks(tensor.detach().reshape(-1)):
        # A copy, as `numpy` would forbid resizing the original.
        copy = torch.empty(len(block), dtype=block.dtype, device="cpu").copy_(block)
        total.update(copy.view(torch.uint8).numpy().data)
    return total.hexdigest()


def fingerprint(value: Any, describe: Callable[[Tensor], Hashable] = digest) -> str:
    """Return a hash of all that pickling would save. What can't be pickled equals nothing, not even itself."""
    pickler = _Pickler(buffer := io.BytesIO(), describe)
    pickler.fast = True  # Or the bytes would tell which equal strings are one object.
    try:
        pickler.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RecursionError):
        return secrets.token_hex(16)
    return xxhash.xxh3_128_hexdigest(buffer.getbuffer())


def tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors that pickling would meet, or none if it would fail. The real pickling reports that."""
    found: list[Tensor] = []
    try:
        _Pickler(io.BytesIO(), found.append).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError):
        return []
    return found


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, describe: Callable[[Tensor], Hashable]) -> None:
        super().__init__(file)
        self._describe = describe

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, Tensor):
            return repr(self._describe(value))
        if isinstance(value, set | frozenset):  # The order of a set differs between processes.
            return repr(sorted(fingerprint(each, self._describe) for each in value))
        return value.__qualname__ if isinstance(value, type | types.FunctionType) else None  # It may be a local one.
