"""A rank's peak memory while `from_pretrained` loads a model into shards.

    torchrun --nproc-per-node 4 benchmarks/from_pretrained.py diffusers.UNet2DModel google/ddpm-cifar10-32

The host's peak is the growth of the resident set, in which the pages of mapped files count. It needs Linux.
"""

import argparse
import ctypes
import gc
import pkgutil
import re
import time
from pathlib import Path

import torch
import torch.distributed as dist

from gan_zero import GANZero

M_MMAP_THRESHOLD = -3


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("loader", help="a class with `from_pretrained`, such as transformers.AutoModel")
    parser.add_argument("model", help="a name or a folder")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    loader, on_gpu = pkgutil.resolve_name(arguments.loader), arguments.device == "cuda"
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**17)  # Freed tensors then go back to the system.

    def load() -> torch.nn.Module:
        with GANZero.init_sharded(arguments.device):
            return loader.from_pretrained(arguments.model)

    load()  # The download, the imports and the first collective are not to count.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    host, device, began = resident_bytes("VmRSS"), torch.cuda.memory_allocated() if on_gpu else 0, time.perf_counter()
    sizes = [param.nbytes for param in load().parameters()]
    seconds = time.perf_counter() - began
    peaks = torch.tensor([resident_bytes("VmHWM") - host, torch.cuda.max_memory_allocated() - device if on_gpu else 0])
    dist.all_reduce(peaks := peaks.to(arguments.device), dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        figures = sum(sizes), sum(sizes) / dist.get_world_size(), max(sizes), *peaks.tolist()
        print("| Weights: MB | Share | Largest tensor | Host peak | Device peak | Seconds |")
        print(f"| {' | '.join(f'{each / 1e6:.0f}' for each in figures)} | {seconds:.1f} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
