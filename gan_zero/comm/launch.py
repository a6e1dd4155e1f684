"""Choosing this rank's device, and joining the ranks that a launcher has started."""

import datetime
import functools
import os
import re

import torch
import torch.distributed as dist

from gan_zero import torch_private
from gan_zero.comm.group import Group

ProcessGroup = dist.ProcessGroup  # For annotations in the packages that may not import `torch.distributed`.
# The rank, the number of ranks, and the same two on this node: of Open MPI, and of MPICH and Intel MPI.
_MPI = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
_LOCAL_RANKS = ("LOCAL_RANK", "SLURM_LOCALID", *(names[2] for names in _MPI))


def resolve_device(device: torch.device | str) -> torch.device:
    device = torch.device(device)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"gan_zero runs on CPU and CUDA, not on {device}. Pass `device=`, or move the model.")
    if device.type == "cpu":
        return torch.device("cpu")
    return torch.device("cuda", _own_gpu() if device.index is None else device.index)


def _own_gpu() -> int:
    """The current one. If nothing has chosen it, that would be GPU 0 on every rank, so the local rank decides."""
    current = torch.cuda.current_device()
    local_rank = int(next(filter(None, map(os.environ.get, _LOCAL_RANKS)), 0))
    chosen = current != 0 or torch_private.has_cuda_context(0)
    return current if chosen or local_rank >= torch.cuda.device_count() else local_rank


def join(
    device: torch.device,
    timeout: float | None = None,
    process_group: ProcessGroup | None = None,
    *,
    patience: float | None = None,
) -> Group:
    """Use this process group, or the default one, or start that: from a launcher's variables, else alone.

    `timeout` is the `Group`'s. `patience` replaces torch's own timeout for a process group that is started here.
    """
    if process_group is not None:
        _require_member(process_group)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        backend, device_id = ("nccl", device) if device.type == "cuda" else ("gloo", None)
        limit = None if patience is None else datetime.timedelta(seconds=patience)
        start = functools.partial(dist.init_process_group, backend, timeout=limit, device_id=device_id)
        tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", "1"))
        if tasks == 1 and any(os.environ.get(names[1], "1") != "1" for names in _MPI):
            adopt_mpi_variables()
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            start()
        elif tasks > 1:
            rank = int(os.environ["SLURM_PROCID"])
            start(_slurm_address(), rank=rank, world_size=tasks)
        else:
            start(store=dist.HashStore(), rank=0, world_size=1)
    if (group := Group(timeout, process_group)).size > 1:
        group.connect()
    return group


def adopt_mpi_variables() -> None:
    """Set torchrun's variables from those of mpirun, which `deepspeed --launcher openmpi` also runs."""
    names = next((names for names in _MPI if all(name in os.environ for name in names)), None)
    if names is None or "RANK" in os.environ:
        return
    rank, size, local_rank, local_size = (os.environ[name] for name in names)
    if size != local_size and "MASTER_ADDR" not in os.environ:
        raise ValueError("Under mpirun on several nodes, give every rank MASTER_ADDR, the name of rank 0's node.")
    os.environ.update(RANK=rank, WORLD_SIZE=size, LOCAL_RANK=local_rank)
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29500")


def _require_member(process_group: object) -> None:
    if isinstance(process_group, int) and process_group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(
            "This rank is not in the `process_group` that it passed. Give each rank the group that it belongs to, and "
            "build no `GANZero` on a rank that belongs to none."
        )
    if not isinstance(process_group, ProcessGroup):
        raise TypeError(
            f"`process_group` must be a torch process group, not {process_group!r}. Pass the result of "
            '`dist.new_group(ranks)`, or of a device mesh\'s `get_group("dp")`.'
        )
    if not torch_private.is_alive(process_group):
        raise ValueError("`process_group` has been destroyed. Make a new one with `dist.new_group(ranks)`.")


def leave() -> None:
    dist.destroy_process_group()


def _slurm_address() -> str:
    """Task 0 is on the step's first node: "gpu03" of "gpu[03-05,09],big1". The port is the one that Lightning takes."""
    nodes = os.environ.get("SLURM_STEP_NODELIST", "")
    host = os.environ.get("MASTER_ADDR") or re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]
    if not host:
        raise RuntimeError("This is one of several SLURM tasks, but no node is named. Set MASTER_ADDR to the first.")
    port = os.environ.get("MASTER_PORT") or 15000 + int(os.environ.get("SLURM_JOB_ID", "0")) % 10000
    return f"tcp://{f'[{host}]' if ':' in host else host}:{port}"
