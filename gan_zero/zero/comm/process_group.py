"""Joining the other ranks, and making sure that they were given the same job."""

import hashlib
import os
import re
from collections.abc import Sequence

import torch
import torch.distributed as dist

from gan_zero.ranks import CollectiveError, Ranks
from gan_zero.zero.comm.channel import Channel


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
    local_rank = int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0)
    chosen = current != 0 or torch._C._cuda_hasPrimaryContext(0)  # type: ignore[attr-defined]
    return current if chosen or local_rank >= torch.cuda.device_count() else local_rank


def join(device: torch.device) -> None:
    """Use the default process group, or start one: from torchrun's or srun's variables, else for this process alone."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        backend, device_id = ("nccl", device) if device.type == "cuda" else ("gloo", None)
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            dist.init_process_group(backend, device_id=device_id)
        elif (tasks := int(os.environ.get("SLURM_STEP_NUM_TASKS", "1"))) > 1:
            rank = int(os.environ["SLURM_PROCID"])
            dist.init_process_group(backend, _slurm_address(), rank=rank, world_size=tasks, device_id=device_id)
        else:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, device_id=device_id)
    Channel.current()


def _slurm_address() -> str:
    """Task 0 is on the step's first node: "gpu03" of "gpu[03-05,09],big1". The port is the one that Lightning takes."""
    nodes = os.environ.get("SLURM_STEP_NODELIST", "")
    host = os.environ.get("MASTER_ADDR") or re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]
    if not host:
        raise RuntimeError("This is one of several SLURM tasks, but no node is named. Set MASTER_ADDR to the first.")
    port = os.environ.get("MASTER_PORT") or 15000 + int(os.environ.get("SLURM_JOB_ID", "0")) % 10000
    return f"tcp://{f'[{host}]' if ':' in host else host}:{port}"


def require_same(what: str, facts: Sequence[str]) -> None:
    """Collective: raise on all ranks, with the first fact on which one differs from rank 0."""
    channel = Channel.current()
    digest = hashlib.sha256("\n".join(facts).encode()).hexdigest()
    digests = channel.collect(f"comparing the {what}", digest)
    if len(set(digests)) == 1:
        return
    lists = Ranks().meet(f"comparing the {what}", list(facts))
    rank = next(rank for rank, other in enumerate(digests) if other != digests[0])
    pairs = zip([*lists[0], "nothing more"], [*lists[rank], "nothing more"], strict=False)
    first, other = next((first, other) for first, other in pairs if first != other)
    raise CollectiveError(
        f"The ranks differ in their {what}: where rank 0 has {first}, rank {rank} has {other}. Start every rank with "
        "the same code and configuration."
    )
