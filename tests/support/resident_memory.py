"""How far an action raises a rank's resident memory. Use it on the ranks of the `fresh_ranks` fixture."""

import ctypes
import re
from pathlib import Path

M_MMAP_THRESHOLD = -3


def map_large_blocks():
    """Have malloc give each block of a megabyte or more a mapping of its own, which goes back to the system when freed.

    Call it before any tensor is made. Malloc fills the holes in its heap first, and a peak would then show its luck.
    """
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**20)


def extra_bytes(action):
    """The peak of this process's resident memory during `action`, over what it had before."""

    def resident(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident("VmRSS")
    action()
    return resident("VmHWM") - before
