"""Save time, load time and peak memory of gan_zero's checkpoints, DeepSpeed's own and torch.distributed.checkpoint's.

    python benchmarks/checkpoint.py --millions 50 500 --folder /scratch/checkpoints

Each contender holds the state of ZeRO stage 2 with Adam: whole fp32 weights on every rank, and a share of both moments.
A save ends when its files are synced to the disk. Before a load they are dropped from the page cache. The contenders
take turns, each in fresh processes, so that a busy spell of the machine does not fall on one of them alone.

Linux only. At 500M parameters DeepSpeed needs about 16 GB of memory.
"""

import argparse
import copy
import importlib
import json
import multiprocessing
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

WIDTH = 2048
Actions = tuple[Callable[[Path], Any], Callable[[Path], Any]]  # Save and load.


def build_model(millions: int, device: torch.device) -> nn.Module:
    layers = max(round(millions * 1e6 / WIDTH**2), 1)
    layer = nn.Linear(WIDTH, WIDTH, device=device)
    return nn.Sequential(*(copy.deepcopy(layer) for _ in range(layers)))  # Drawing each anew takes long.


def some_loss(model: nn.Module, device: torch.device) -> torch.Tensor:
    return model(torch.randn(1, WIDTH, device=device)).square().mean()


def with_gan_zero(model: nn.Module, device: torch.device) -> Actions:
    from gan_zero import GANZero

    zero = GANZero(model, {"player": torch.optim.Adam(model.parameters())}, stage=2)
    with zero.phase("player") as optimizer:
        zero.backward(some_loss(model, device))
        optimizer.step()
    return zero.save, zero.load


def with_deepspeed(model: nn.Module, device: torch.device) -> Actions:
    import deepspeed

    deepspeed.logger.setLevel("ERROR")
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 2**24, "allgather_bucket_size": 2**24},
        "zero_allow_untested_optimizer": True,
    }
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    # On the CPU it would compile a backend for collectives, which no checkpoint uses.
    with mock.patch.object(importlib.import_module("deepspeed.comm.torch"), "build_shm_op", lambda: None):
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.backward(some_loss(engine, device))
    engine.step()

    def save(path: Path) -> None:
        engine.save_checkpoint(path, "tag")
        for file in files_in(path)[dist.get_rank() :: dist.get_world_size()]:  # DeepSpeed does not sync.
            with file.open("rb") as handle:
                os.fsync(handle.fileno())

    return save, lambda path: engine.load_checkpoint(path, "tag")


def with_torch(model: nn.Module, device: torch.device) -> Actions:
    import torch.distributed.checkpoint as dcp
    from torch.distributed import tensor

    mesh = tensor.init_device_mesh(device.type, (dist.get_world_size(),))
    state: dict[str, Any] = dict(model.state_dict())
    for name, param in model.named_parameters():
        for moment in ("exp_avg", "exp_avg_sq"):
            state[f"{name}.{moment}"] = tensor.empty(param.shape, device_mesh=mesh, placements=[tensor.Shard(0)])
            share = state[f"{name}.{moment}"].to_local()
            share.copy_(param.detach()[: len(share)])
    return (
        lambda path: dcp.save(state, storage_writer=dcp.FileSystemWriter(path, sync_files=True)),
        lambda path: dcp.load(state, checkpoint_id=path),
    )


CONTENDERS = {"gan_zero": with_gan_zero, "torch.distributed.checkpoint": with_torch, "DeepSpeed": with_deepspeed}


def files_in(path: Path) -> list[Path]:
    return sorted(file for file in path.rglob("*") if file.is_file())


def host_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(action: Callable[[], Any], device: torch.device) -> list[float]:
    """Seconds, and the most extra bytes on the host and on the GPU, each of the worst rank."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
    host, gpu = host_bytes("VmRSS"), 0
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        gpu = torch.cuda.memory_allocated()
    dist.barrier()
    started = time.perf_counter()
    action()
    dist.barrier()
    if device.type == "cuda":
        torch.cuda.synchronize()
        gpu = torch.cuda.max_memory_allocated() - gpu
    worst = torch.tensor([time.perf_counter() - started, host_bytes("VmHWM") - host, gpu], device=device)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return worst.tolist()


def run_rank(rank: int, contender: str, millions: int, options: argparse.Namespace, folder: Path) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(options.ranks))
    warnings.simplefilter("ignore")
    device = torch.device("cuda", rank) if options.cuda else torch.device("cpu")
    if options.cuda:
        torch.cuda.set_device(device)
    store = dist.FileStore(str(folder / "store"), options.ranks)
    dist.init_process_group("nccl" if options.cuda else "gloo", store=store, rank=rank, world_size=options.ranks)
    save, load = CONTENDERS[contender](build_model(millions, device), device)
    results, path = [], folder / "checkpoint"
    for _ in range(options.repeats):
        saved = measure(lambda: save(path), device)
        size = sum(file.stat().st_size for file in files_in(path))
        for file in files_in(path):
            with file.open("rb") as handle:
                os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        results.append({"save": saved, "load": measure(lambda: load(path), device), "bytes": size})
        if rank == 0:
            shutil.rmtree(path)
    if rank == 0:
        (folder / "results.json").write_text(json.dumps(results))
    dist.destroy_process_group()


def run_contender(contender: str, millions: int, options: argparse.Namespace) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        torch.multiprocessing.start_processes(
            run_rank,
            (contender, millions, options, Path(folder)),
            options.ranks,
            start_method="spawn" if options.cuda else "forkserver",
        )
        return json.loads(Path(folder, "results.json").read_text())


def describe(results: list[dict[str, Any]], action: str, cuda: bool) -> str:
    seconds, host, gpu = zip(*(result[action] for result in results), strict=True)
    memory = f"{max(host) / 1e6:.0f}" + (f", {max(gpu) / 1e6:.0f} on the GPU" if cuda else "")
    return f"{statistics.median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f}) | {memory}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--millions", type=int, nargs="+", default=[50, 500], help="model sizes, in parameters")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="turns that each contender gets")
    parser.add_argument("--repeats", type=int, default=3, help="saves and loads in each turn")
    parser.add_argument("--folder", type=Path, help="on the disk to measure; by default the temporary directory")
    parser.add_argument("--cuda", action="store_true", help="one GPU for each rank")
    options = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cuda" if options.cuda else "cpu")
    multiprocessing.set_forkserver_preload(["deepspeed", "torch.distributed.checkpoint", "torch._dynamo"])

    print("| Parameters | Format | Size, MB | Save, s | Extra MB | Load, s | Extra MB |\n" + "|---" * 7 + "|")
    for millions in options.millions:
        results: dict[str, list[dict[str, Any]]] = {contender: [] for contender in CONTENDERS}
        for _ in range(options.rounds):
            for contender in CONTENDERS:
                results[contender] += (found := run_contender(contender, millions, options))
                print(f"{millions}M, {contender}: {found}", file=sys.stderr, flush=True)
        for contender, found in results.items():
            figures = " | ".join(describe(found, action, options.cuda) for action in ("save", "load"))
            print(f"| {millions}M | {contender} | {found[0]['bytes'] / 1e6:.0f} | {figures} |")
        ours, *others = (statistics.median(result["save"][0] for result in found) for found in results.values())
        print(f"Saving takes {ours / min(others):.2f} times as long as the faster of the others.", end=" ")
        print(f"Load average: {os.getloadavg()[1]:.1f}.", flush=True)


if __name__ == "__main__":
    main()
