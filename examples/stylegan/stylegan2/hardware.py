"""Where a run goes and which fast paths it takes."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from .arguments import at_least
from .errors import InputError
from .ops.backend import HAS_TRITON


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The devices of a run, its ZeRO stage and its fast paths. None of these is saved in a checkpoint."""

    gpu: bool = False
    devices: int = 1
    nodes: int = 1
    stage: int = 1
    fast: bool = True
    recompute: int = 0  # the parts in which the large blocks are recomputed; 0 keeps their activations
    workers: int = 0

    @property
    def ranks(self) -> int:
        return self.devices * self.nodes

    @property
    def compiled(self) -> bool:
        # Recomputed blocks run eagerly, and the rest of the networks is too small to gain.
        return self.fast and self.gpu and HAS_TRITON and self.stage <= 2 and not self.recompute

    @property
    def graphed(self) -> bool:
        return self.fast and self.gpu and self.stage <= 1

    @property
    def default_precision(self) -> str:
        if not self.gpu:
            return "fp32"
        return "bf16" if torch.cuda.get_device_capability(0) >= (8, 0) else "fp16"


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Set whether a GPU may round the inputs of fp32 products and convolutions to 10 bits."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before


@contextmanager
def eager_draws() -> Iterator[None]:
    """Have compiled code draw the random numbers that eager code does, so that no fast path changes a run."""
    from torch._inductor import config

    with config.patch(fallback_random=True):
        yield


def one_device(*, cpu: bool = False) -> torch.device:
    """Return the device for a command that runs in one process."""
    return torch.device("cuda" if torch.cuda.is_available() and not cpu else "cpu")


def add_hardware_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("hardware")
    group.add_argument(
        "--devices", "--gpus", type=at_least(1), default=1, metavar="N", help="GPUs, or CPU ranks, on each node (1)"
    )
    group.add_argument("--nodes", type=at_least(1), default=1, metavar="N", help="machines (1)")
    group.add_argument("--stage", type=int, choices=range(4), default=1, help="ZeRO stage (1)")
    group.add_argument(
        "--recompute",
        type=at_least(0),
        nargs="?",
        default=0,
        const=4,
        metavar="PARTS",
        help="the same result in less memory: recompute the largest blocks, for a part of the images at a time (4)",
    )
    group.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    group.add_argument("--plain", action="store_true", help="no Triton kernels, compilation or CUDA graphs")
    group.add_argument(
        "--workers", type=at_least(0), metavar="N", help="loader processes for each rank (up to 6 with a GPU, else 0)"
    )


def hardware_from(args: argparse.Namespace) -> Hardware:
    """Return the hardware that the options ask for, after checking that this machine has it."""
    gpus = 0 if args.cpu else torch.cuda.device_count()
    if 0 < gpus < args.devices:
        raise InputError(f"--devices is {args.devices}, but this machine has {gpus}. Lower it, or add --cpu.")
    spare_cores = max((os.cpu_count() or 1) // args.devices - 1, 1)
    workers = (min(spare_cores, 6) if gpus else 0) if args.workers is None else args.workers
    return Hardware(
        gpu=gpus > 0,
        devices=args.devices,
        nodes=args.nodes,
        stage=args.stage,
        fast=not args.plain,
        recompute=args.recompute,
        workers=workers,
    )
