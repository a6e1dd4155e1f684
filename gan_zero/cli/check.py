"""`gan-zero check`."""

import argparse
from pathlib import Path


def add_parsers(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    """Add the subcommand `check`."""
    parser = subparsers.add_parser(
        "check",
        help="test this machine or cluster before a long job",
        description="Train a small GAN at each stage, compare it with plain PyTorch, and save and resume it. Alone, "
        "this starts a rank on each GPU, or two on the CPU. Under a launcher, it uses the launcher's ranks.",
        epilog="example: torchrun --nnodes 2 --nproc-per-node 8 ... --no-python gan-zero check /shared/runs",
    )
    parser.add_argument("folder", type=Path, help="where your checkpoints will go; the check removes what it writes")
    parser.add_argument("--devices", type=int, metavar="N", help="ranks to start when there is no launcher")
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    parser.set_defaults(run=_check)


def _check(arguments: argparse.Namespace) -> int:
    if arguments.devices is not None and not 1 <= arguments.devices <= 64:
        raise ValueError(f"--devices must be from 1 to 64, not {arguments.devices}. For more ranks, use a launcher.")
    if arguments.folder.exists() and not arguments.folder.is_dir():
        raise ValueError(f"{arguments.folder} is not a folder. Name the one that your checkpoints will go to.")

    from gan_zero.check.launch import run

    return run(arguments.folder, arguments.devices, arguments.cpu)
