"""Choosing this rank's device, and joining the ranks that a launcher has started."""

import contextlib
import datetime
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from gan_zero import torch_private
from gan_zero.comm.group import Group
from gan_zero.comm.rendezvous import Rendezvous
from gan_zero.patching import patched, registered

ProcessGroup = dist.ProcessGroup  # For annotations in the packages that may not import `torch.distributed`.
# The rank, the number of ranks, and the same two on this node: of Open MPI, and of MPICH and Intel MPI.
_MPI = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
_STARTING = "the start of the process group"
_LOCAL_RANKS = ("LOCAL_RANK", "SLURM_LOCALID", *(names[2] for names in _MPI))
_JOIN_HOOKS: list[Callable[[], None]] = []


def resolve_device(device: torch.device | str) -> torch.device:
    """Return the CPU, or a CUDA device with its index. Any other kind is refused."""
    device = torch.device(device)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"gan_zero runs on CPU and CUDA, not on {device}. Pass `device=`, or move the model.")
    if device.type == "cpu":
        return torch.device("cpu")
    return torch.device("cuda", _own_gpu() if device.index is None else device.index)


def _own_gpu() -> int:
    """The index of the current GPU, or the local rank if nothing has chosen one: all ranks would be on GPU 0."""
    current = torch.cuda.current_device()
    local_rank = int(next(filter(None, map(os.environ.get, _LOCAL_RANKS)), 0))
    chosen = current != 0 or torch_private.has_cuda_context(0)
    return current if chosen or local_rank >= torch.cuda.device_count() else local_rank


def before_joining(hook: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """Call `hook` at the start of each `join` in this block. It may raise, to keep a script from training."""
    return registered(_JOIN_HOOKS, hook)


def join(
    device: torch.device,
    timeout: float | None = None,
    process_group: ProcessGroup | None = None,
    *,
    group_timeout: float | None = None,
) -> Group:
    """Use this process group, or the default one, or start that: from a launcher's variables, else alone.

    `timeout` is the `Group`'s. `group_timeout` replaces torch's default for a process group that is started here.
    """
    for hook in _JOIN_HOOKS:
        hook()
    if process_group is not None:
        _require_member(process_group)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        backend, device_id = ("nccl", device) if device.type == "cuda" else ("gloo", None)
        limit = None if group_timeout is None else datetime.timedelta(seconds=group_timeout)
        options: dict[str, Any] = {"timeout": limit, "device_id": device_id}
        tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", "1"))
        if tasks == 1 and any(os.environ.get(names[1], "1") != "1" for names in _MPI):
            adopt_mpi_variables()
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            with ignoring_earlier_attempts():
                dist.init_process_group(backend, **options)
        elif tasks > 1:
            rank = int(os.environ["SLURM_PROCID"])
            dist.init_process_group(backend, _slurm_address(), rank=rank, world_size=tasks, **options)
        else:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, **options)
    if (group := Group(timeout, process_group)).size > 1:
        group.connect()
    return group


@contextlib.contextmanager
def ignoring_earlier_attempts() -> Iterator[None]:
    """A context in which the default process group is started on keys that no earlier attempt of the job has used.

    torchrun's store outlives a restart, and gloo and NCCL would read the dead ranks' addresses from it. Lightning and
    accelerate have no argument for a store, so this patches the function of torch's that they call.
    """
    start = dist.init_process_group

    def start_afresh(*args: Any, **kwargs: Any) -> None:
        is_torchruns = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        if is_torchruns and kwargs.get("init_method") in (None, "env://") and kwargs.get("store") is None:
            limit = kwargs.get("timeout") or dist.default_pg_timeout
            rank, size = kwargs.get("rank", -1), kwargs.get("world_size", -1)
            store, rank, size = next(dist.rendezvous("env://", rank, size, timeout=limit))
            store.set_timeout(limit)
            seconds = limit.total_seconds()
            rendezvous = Rendezvous(dist.PrefixStore("gan_zero/start", store), rank, size, _STARTING, seconds)
            store = dist.PrefixStore(rendezvous.meet(seconds).name, store)
            kwargs.update(init_method=None, store=store, rank=rank, world_size=size)
        start(*args, **kwargs)

    with patched(dist, init_process_group=start_afresh):
        yield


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
    """Destroy the default process group."""
    dist.destroy_process_group()


def _slurm_address() -> str:
    """The address of SLURM's task 0, on the first node: "gpu03" of "gpu[03-05,09],big1". The port is Lightning's."""
    nodes = os.environ.get("SLURM_STEP_NODELIST", "")
    host = os.environ.get("MASTER_ADDR") or re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]
    if not host:
        raise RuntimeError("This is one of several SLURM tasks, but no node is named. Set MASTER_ADDR to the first.")
    port = os.environ.get("MASTER_PORT") or 15000 + int(os.environ.get("SLURM_JOB_ID", "0")) % 10000
    return f"tcp://{f'[{host}]' if ':' in host else host}:{port}"
