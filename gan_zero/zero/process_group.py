"""Joining the other ranks, and making sure that they were given the same job."""

import hashlib
import os
from collections.abc import Sequence

import torch
import torch.distributed as dist

from gan_zero.ranks import CollectiveError, Ranks
from gan_zero.zero.channel import Channel


def resolve_device(device: torch.device | str) -> torch.device:
    device = torch.device(device)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"gan_zero runs on CPU and CUDA, not on {device}. Pass `device=`, or move the model.")
    if device.type == "cpu":
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def join(device: torch.device) -> None:
    """Use the default process group, or start one: from torchrun's variables, else for this process alone."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        backend, device_id = ("nccl", device) if device.type == "cuda" else ("gloo", None)
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            dist.init_process_group(backend, device_id=device_id)
        elif int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
            raise RuntimeError(
                "This is one of several SLURM tasks, and each would train alone. Launch with torchrun, or call "
                "`torch.distributed.init_process_group` first."
            )
        else:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, device_id=device_id)
    Channel.current()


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
