"""Joining the ranks that a launcher has started, or starting them on this machine."""

import os
import socket
import sys
from pathlib import Path

import torch
from torch.multiprocessing.spawn import ProcessException, ProcessExitedException, spawn

_CPU_RANKS = 2
# The rank, the number of ranks, and the same two on this node: of Open MPI, and of MPICH and Intel MPI.
_MPI = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
_FAILED = 1


def run(folder: Path, devices: int | None, cpu: bool) -> int:
    """The exit status."""
    gpus = 0 if cpu else torch.cuda.device_count()
    device_type = "cuda" if gpus else "cpu"
    _adopt_mpi_variables()
    if "RANK" in os.environ or int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        if devices is not None:
            raise ValueError("The launcher has already decided the number of ranks. Leave out --devices.")
        return _check(folder, device_type)
    count = devices or gpus or _CPU_RANKS
    if 0 < gpus < count:
        raise ValueError(f"--devices is {count}, but this machine has {gpus} GPU(s). Lower it, or add --cpu.")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    try:
        spawn(_rank, (count, port, folder, device_type), nprocs=count)
    except ProcessException as error:
        if not (isinstance(error, ProcessExitedException) and error.exit_code == _FAILED):  # The table has said why.
            print(error, file=sys.stderr)
        return _FAILED
    return 0


def _adopt_mpi_variables() -> None:
    names = next((names for names in _MPI if all(name in os.environ for name in names)), None)
    if names is None or "RANK" in os.environ:
        return
    rank, size, local_rank, local_size = (os.environ[name] for name in names)
    if size != local_size and "MASTER_ADDR" not in os.environ:
        raise ValueError("Under mpirun on several nodes, give every rank MASTER_ADDR, the name of rank 0's node.")
    os.environ.update(RANK=rank, WORLD_SIZE=size, LOCAL_RANK=local_rank)
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29500")


def _rank(rank: int, count: int, port: int, folder: Path, device_type: str) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    sys.exit(_check(folder, device_type))


def _check(folder: Path, device_type: str) -> int:
    from gan_zero.check.report import check  # It imports DeepSpeed, which a process that only starts ranks can skip.

    torch.set_num_threads(1)
    return 0 if check(folder, device_type) else _FAILED
