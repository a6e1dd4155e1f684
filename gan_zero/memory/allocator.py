"""Reading how many bytes are allocated, without changing any counter that the user might read too."""

import ctypes
import functools
from collections.abc import Callable

import torch


class _HeapInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in ("arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "free", "top")
    )


def allocated_bytes(device: torch.device) -> tuple[int, int]:
    """Return the bytes allocated now, and the allocator's own peak. Either is 0 where it is not known."""
    if device.type == "cuda":
        allocated = torch.cuda.memory_stats_as_nested_dict(device).get("allocated_bytes", {}).get("all", {})
        return allocated.get("current", 0), allocated.get("peak", 0)
    # Torch keeps no count on the CPU. The C library does, of the whole process's heap.
    if (heap_info := _heap_info()) is None:
        return 0, 0
    info = heap_info()
    return info.uordblks + info.hblkhd, 0


@functools.cache
def _heap_info() -> Callable[[], _HeapInfo] | None:
    try:
        function = ctypes.PyDLL(None).mallinfo2
    except (AttributeError, OSError, TypeError):  # Not glibc 2.33 or later.
        return None
    function.restype = _HeapInfo
    return function
