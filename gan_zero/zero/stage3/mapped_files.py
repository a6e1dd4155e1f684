"""Stage 3: keeping a file of weights from becoming resident, page by page, while it is loaded into shards.

safetensors and `torch.load(mmap=True)` map the whole file. Each page that has been read then counts as this process's
memory until the last tensor of the file is gone.
"""

import contextlib
import ctypes
import mmap
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gan_zero.patching import patched

_PAGE_MAP, _PAGE_COUNTS = Path("/proc/self/pagemap"), Path("/proc/self/statm")
# The top three bits of a page's entry in the map: it is present, it is swapped out, it belongs to a file.
_FLAGS_SHIFT, _AS_IN_THE_FILE = 61, 0b101
_PAGES_AT_ONCE = 2**14
_MOST_RELEASES = 256  # For one reading of the files, since each release looks at all their pages.


@contextlib.contextmanager
def releasing_mapped_files() -> Iterator[Callable[[], None]]:
    """Yield a function that releases what has been read of the files that this thread has mapped in the block.

    Their tensors stay valid, as the system maps a page again when it is next used.
    """
    if not _PAGE_MAP.exists():
        yield lambda: None
        return
    storages: weakref.WeakSet[Any] = weakref.WeakSet()
    from_file, as_array = torch.UntypedStorage.from_file, torch.asarray
    thread, lowest = threading.current_thread(), _resident_file_bytes()

    def map_file(*args: Any, **kwargs: Any) -> Any:
        storage = from_file(*args, **kwargs)
        if threading.current_thread() is thread:
            storages.add(storage)
        return storage

    def release() -> None:
        nonlocal lowest
        if not storages or threading.current_thread() is not thread:
            return
        resident = _resident_file_bytes()
        if resident - lowest > sum(storage.nbytes() for storage in storages) // _MOST_RELEASES:
            for storage in storages:
                _release_unedited(storage)
            lowest = _resident_file_bytes()
        lowest = min(lowest, resident)

    def make_tensor(*args: Any, **kwargs: Any) -> torch.Tensor:
        """Release pages, and call `torch.asarray`. Safetensors opens each tensor with it, which may map 2 MB."""
        release()
        return as_array(*args, **kwargs)

    with patched(torch.UntypedStorage, from_file=staticmethod(map_file)), patched(torch, asarray=make_tensor):
        yield release
        release()


def _resident_file_bytes() -> int:
    return int(_PAGE_COUNTS.read_text().split()[2]) * mmap.PAGESIZE


def _release_unedited(storage: torch.UntypedStorage) -> None:
    """Release the pages of a mapped storage, but for edited ones, which would fall back to the file's values."""
    first, end = -(-storage.data_ptr() // mmap.PAGESIZE), (storage.data_ptr() + storage.nbytes()) // mmap.PAGESIZE
    advise = ctypes.CDLL(None).madvise
    with contextlib.suppress(PermissionError), _PAGE_MAP.open("rb", buffering=0) as page_map:
        for start in range(first, end, _PAGES_AT_ONCE):
            page_map.seek(8 * start)
            flags = np.frombuffer(page_map.read(8 * min(_PAGES_AT_ONCE, end - start)), np.uint64) >> _FLAGS_SHIFT
            edges = np.flatnonzero(np.diff(flags == _AS_IN_THE_FILE, prepend=False, append=False))
            for begin, stop in (start + edges.reshape(-1, 2)).tolist():
                address, size = begin * mmap.PAGESIZE, (stop - begin) * mmap.PAGESIZE
                advise(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
