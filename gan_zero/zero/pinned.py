"""Pinned host memory of exact sizes, for offloaded state.

Torch's allocator rounds each size up to a power of two, keeps whatever is freed, and can't reuse a block until the GPU
has caught up with it. So this makes the same CUDA calls as that allocator does, without its cache.
"""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from gan_zero.text import readable_size

_ALIGNMENT = 64  # Bytes. As in torch's own host tensors.

_unused: list[int] = []  # Addresses that are still to be freed.


def pinned_empty(elements: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a flat, pinned tensor for copies to and from `device`. Dropping its last view waits for the device."""
    cuda = ctypes.CDLL(None)  # Torch has loaded CUDA's runtime for the whole process.
    if not elements or not hasattr(cuda, "cudaHostAlloc"):  # A build for ROCm has no such call.
        return torch.empty(elements, dtype=dtype, device="cpu", pin_memory=True)
    _free_unused(device)
    address, size = ctypes.c_void_p(), elements * dtype.itemsize
    with torch.cuda.device(device):
        if error := cuda.cudaHostAlloc(ctypes.byref(address), ctypes.c_size_t(size), 0):
            cuda.cudaGetLastError()  # Or torch would blame its next kernel.
            raise RuntimeError(
                f"CUDA could not pin {readable_size(size)} of host memory (error {error}). Free some, or offload less, "
                'or set `"pin_memory": false` under `offload_optimizer` or `offload_param` in `deepspeed_config`.'
            )
    assert address.value is not None
    memory = (ctypes.c_char * size).from_address(address.value)
    weakref.finalize(memory, _free, address.value, device, os.getpid()).atexit = False
    return torch.frombuffer(memory, dtype=dtype)


def pinned_copy(flat: Tensor, device: torch.device) -> Tensor:
    """Return a flat tensor's values in pinned memory: the tensor itself, if it is there already."""
    return flat if flat.is_pinned() else pinned_empty(len(flat), flat.dtype, device).copy_(flat)


def _free(address: int, device: torch.device, process: int) -> None:
    """Unpin memory, now or on a later call.

    The garbage collector may call this in a data loader's fork or on a background thread. Neither may wait for a GPU.
    """
    _unused.append(address)
    if os.getpid() == process and not threading.current_thread().daemon:
        _free_unused(device)


def _free_unused(device: torch.device) -> None:
    """Wait until no copy uses that memory, and unpin it. A capture allows neither."""
    with torch.cuda.device(device):
        if _unused and not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()
            while _unused:
                ctypes.CDLL(None).cudaFreeHost(ctypes.c_void_p(_unused.pop()))


def aligned(size: int) -> int:
    """Return the bytes that a row of this size takes in `HostRows`."""
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class HostRows:
    """Host memory for rows of gradients. A row's place is free again as soon as no tensor refers to it.

    Copies to or from that place may still be on their way. So fill a new row through the `CopyStream` that made them.
    """

    def __init__(self, first_size: Callable[[], int], device: torch.device, *, pinned: bool) -> None:
        """The first row makes a block of `first_size()` bytes. A row that finds no room adds one of its own size."""
        self._first_size, self._device, self._pinned = first_size, device, pinned
        # Each block with its rows, by their first byte. A row's tensors keep its array alive.
        self._blocks: list[tuple[np.ndarray, weakref.WeakValueDictionary[int, np.ndarray]]] = []

    @property
    def has_blocks(self) -> bool:
        return bool(self._blocks)

    def take(self, elements: int, dtype: torch.dtype) -> Tensor:
        """Return a flat tensor with a storage of its own, in the first gap that has room."""
        size = aligned(elements * dtype.itemsize)
        for block, rows in self._blocks:
            start = 0
            for first, row in sorted(rows.items()):
                if first - start >= size:
                    break
                start = first + len(row)
            if start + size <= len(block):
                rows[start] = row = block[start : start + size]
                return torch.frombuffer(row, dtype=dtype, count=elements)
        size = size if self._blocks else max(size, self._first_size())
        block = pinned_empty(size, torch.uint8, self._device).numpy() if self._pinned else np.empty(size, np.uint8)
        self._blocks.append((block, weakref.WeakValueDictionary()))
        return self.take(elements, dtype)

    def clear(self) -> None:
        """Let go of the blocks. Each is freed with its last row."""
        self._blocks.clear()
