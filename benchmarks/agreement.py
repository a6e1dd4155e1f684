"""The time of one agreement between the hosts, on more and more ranks of this machine.

    python benchmarks/agreement.py --ranks 2 4 8 16 32

"Flat" is the same message sent from every rank to every other, in place of the tree.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from typing import Any

import torch.distributed as dist

from gan_zero.comm import tree
from gan_zero.comm.group import Group

BLOCKS, AGREEMENTS = 7, 50


def measure(rank: int, size: int, fan_out: int, store: str, results: Any) -> None:
    tree.FAN_OUT = fan_out
    dist.init_process_group("gloo", store=dist.FileStore(store, size), rank=rank, world_size=size)
    group, times = Group(), []
    for _ in range(BLOCKS):
        group.agree("starting a block")
        began = time.perf_counter()
        for _ in range(AGREEMENTS):
            group.agree("measuring", 1 << rank)
        times.append((time.perf_counter() - began) / AGREEMENTS)
    sent = group.collect("counting", sum(len(block) - 1 for block in tree.route(rank, size)))
    if rank == 0:
        results.put((1000 * statistics.median(times), max(sent)))
    dist.destroy_process_group()


def run(size: int, fan_out: int) -> tuple[float, int]:
    """Milliseconds, and the messages that the busiest rank sends."""
    context = multiprocessing.get_context("fork")  # The ranks share one import of torch.
    results = context.Queue()
    with tempfile.TemporaryDirectory() as folder:
        arguments = size, fan_out, f"{folder}/store", results
        processes = [context.Process(target=measure, args=(rank, *arguments), daemon=True) for rank in range(size)]
        for process in processes:
            process.start()
        found = results.get(timeout=300)
        for process in processes:
            process.join()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8, 16, 32])
    print("| Ranks | Tree: ms | Most messages of a rank | Flat: ms | Messages |\n|---:|---:|---:|---:|---:|")
    for size in parser.parse_args().ranks:
        cells = (f"{ms:.2f} | {sent}" for ms, sent in (run(size, tree.FAN_OUT), run(size, size)))
        print(f"| {size} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
