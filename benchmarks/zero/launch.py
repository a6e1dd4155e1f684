"""Fresh ranks for each measurement. They fork from a server that has imported the libraries and done nothing else."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import pickle
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from zero import link
from zero.job import Job

Measure = Callable[[Job, Any], dict[str, Any]]


class Failure(Exception):
    """A contender crashed or hung. The first line of the message says how, and the rest is its output."""


def run(job: Job, timeout: float, measure: Measure | None = None, preload: Sequence[str] = ()) -> list[dict[str, Any]]:
    """Each rank's `measure(job, device)`, which by default is that of `zero.measure`."""
    context = multiprocessing.get_context("forkserver")
    # Importing DeepSpeed opens CUDA where there is any, and such a process can't be forked.
    libraries = [
        "torch",
        "torch._dynamo",
        "pytorch_lightning",
        *(["deepspeed", *preload] if job.device == "cpu" else []),
    ]
    context.set_forkserver_preload(libraries)
    with tempfile.TemporaryDirectory(prefix="compare-") as name:
        folder = Path(name)
        processes = [context.Process(target=_rank, args=(job, rank, folder, measure)) for rank in range(job.ranks)]
        try:
            for process in processes:
                process.start()
            _wait(processes, folder, timeout)
        finally:
            for process in processes:
                if process.pid is not None:
                    process.kill()
                    process.join()
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(job.ranks)]


def _wait(processes: list[Any], folder: Path, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    running = {process.sentinel: rank for rank, process in enumerate(processes)}
    while running:
        ended: list[Any] = multiprocessing.connection.wait(list(running), max(deadline - time.monotonic(), 0))
        if not ended:
            raise Failure(f"no result within {timeout:g} s\n{_text(folder / '0.log')}")
        for rank in (running.pop(sentinel) for sentinel in ended):
            processes[rank].join()
            if code := processes[rank].exitcode:
                cause = _text(folder / f"{rank}.error") or f"rank {rank} ended with code {code}"
                raise Failure(f"{cause}\n{_text(folder / f'{rank}.log')}")


def _text(path: Path) -> str:
    with contextlib.suppress(FileNotFoundError):
        return path.read_text(errors="replace")
    return ""


def _rank(job: Job, rank: int, folder: Path, measure: Measure | None) -> None:
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    code = 0
    try:
        (folder / f"{rank}.result").write_bytes(pickle.dumps(_measure(job, rank, folder, measure)))
    except Exception as error:
        (folder / f"{rank}.error").write_text(f"{type(error).__name__}: {error}".splitlines()[0])
        traceback.print_exc()
        code = 1
    sys.stderr.flush()
    os._exit(code)  # Tearing down process groups is slow, and hangs after a failure.


def _measure(job: Job, rank: int, folder: Path, measure: Measure | None) -> dict[str, Any]:
    interface, per_node = "lo0" if sys.platform == "darwin" else "lo", job.shard_size if job.nodes else job.ranks
    node, local = divmod(rank, per_node)
    if job.nodes:
        link.enter(job.nodes[node])
        interface = link.NAME
    ranks = {"RANK": rank, "WORLD_SIZE": job.ranks, "GROUP_RANK": node}
    ranks |= {"LOCAL_RANK": local, "LOCAL_WORLD_SIZE": per_node}
    os.environ.update({name: str(value) for name, value in ranks.items()})
    os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
    # These make Lightning take this for a process of torchrun's. No port is used: the ranks meet in a file.
    os.environ.update(TORCHELASTIC_RUN_ID=folder.name, MASTER_ADDR="127.0.0.1", MASTER_PORT="0")

    import torch
    import torch.distributed as dist

    from zero.measure import measure as default

    torch.set_num_threads(job.threads)
    device, backend = torch.device("cpu"), "gloo"
    if job.device == "cuda":
        device, backend = torch.device("cuda", rank), "nccl"
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")
    dist.init_process_group(backend, store=dist.FileStore(str(folder / "store")), rank=rank, world_size=job.ranks)
    found = (measure or default)(job, device)
    dist.all_reduce(done := torch.zeros(1, device=device))  # No rank leaves while another still needs it.
    done.item()
    return found
