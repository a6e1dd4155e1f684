"""Joining the ranks that a launcher has started, or starting them on this machine."""

import os
import socket
import sys
from pathlib import Path

import torch
from torch.multiprocessing.spawn import ProcessException, ProcessExitedException, spawn

from gan_zero.comm.launch import adopt_mpi_variables

_CPU_RANKS = 2
_FAILED = 1


def run(folder: Path, devices: int | None, cpu: bool) -> int:
    """Run the check on all ranks, saving under `folder`, and return the exit status."""
    gpus = 0 if cpu else torch.cuda.device_count()
    device_type = "cuda" if gpus else "cpu"
    adopt_mpi_variables()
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


def _rank(rank: int, count: int, port: int, folder: Path, device_type: str) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    sys.exit(_check(folder, device_type))


def _check(folder: Path, device_type: str) -> int:
    from gan_zero.check.report import check  # It imports DeepSpeed, which a process that only starts ranks can skip.

    torch.set_num_threads(1)
    return 0 if check(folder, device_type) else _FAILED
