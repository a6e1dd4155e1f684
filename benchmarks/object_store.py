"""What each rank uploads and downloads to save a checkpoint to an object store and load it, and how long that takes.

    torchrun --nproc-per-node 2 benchmarks/object_store.py s3://bucket/benchmark.ckpt

It saves at each stage and loads at each stage, and deletes the checkpoint at the end. Linux only.
"""

import argparse
import functools
from unittest import mock

import torch
import torch.distributed as dist
from checkpoint import build_model, measure, some_loss

from gan_zero import GANZero
from gan_zero.checkpoint import remove
from gan_zero.checkpoint.url import Url

DEVICE = torch.device("cpu")


def trained(millions: int, stage: int) -> GANZero:
    model = build_model(millions, DEVICE)
    zero = GANZero(model, {"player": torch.optim.Adam(model.parameters())}, stage=stage)
    with zero.phase("player") as optimizer:
        zero.backward(some_loss(model, DEVICE))
        optimizer.step()
    return zero


def report(label: str, action: functools.partial) -> None:
    """Of the rank that moves the most."""
    sizes = []

    def read(url: Url, start: int, stop: int, original=Url.read) -> bytes:
        sizes.append(len(data := original(url, start, stop)))
        return data

    def write_bytes(url: Url, data: bytes, original=Url.write_bytes) -> None:
        sizes.append(len(data))
        original(url, data)

    with mock.patch.multiple(Url, read=read, write_bytes=write_bytes):
        seconds, memory, _ = measure(action, DEVICE)
    dist.all_reduce(most := torch.tensor([sum(sizes), len(sizes)]), dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(f"| {label} | {most[0] / 1e6:.0f} | {most[1]} | {memory / 1e6:.0f} | {seconds:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--millions", type=int, default=50, help="the model's size, in parameters")
    options = parser.parse_args()
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        print("| Each rank | MB moved | Transfers | Extra MB | Seconds |\n" + "|---" * 5 + "|")
    runs = {stage: trained(options.millions, stage) for stage in (2, 3)}
    for saved, saver in runs.items():
        report(f"Saves at stage {saved}", functools.partial(saver.save, options.url))
        for loaded, loader in runs.items():
            report(f"Loads that at stage {loaded}", functools.partial(loader.load, options.url))
    if dist.get_rank() == 0:
        remove(options.url)
    for zero in runs.values():
        zero.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
