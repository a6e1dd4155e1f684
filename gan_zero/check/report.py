"""One rank's part of the check. Rank 0 prints each line once it is known, so that a crash leaves those before it."""

import gc
import importlib.metadata
import math
import os
import platform
import secrets
import shutil
import socket
import time
from pathlib import Path
from typing import Any

import torch

import gan_zero
from gan_zero.check.trial import TOLERANCE, Outcome, Trials
from gan_zero.comm import launch
from gan_zero.comm.errors import name_ranks
from gan_zero.comm.group import Group

SETTINGS: dict[str, dict[str, Any]] = {
    **{f"stage {stage}": {"stage": stage} for stage in range(4)},
    "stage 3, offloaded": {"stage": 3, "offload_optimizer": True, "offload_parameters": True},
}
_START_SECONDS = 120.0  # For all ranks to start and connect, and then for any one collective.
_ROW = "{:<20}{:<21}{:<16}{:<9}{}"


def check(folder: Path, device_type: str) -> bool:
    """Run every trial, print the table, and return whether all passed on every rank. Collective."""
    device = launch.resolve_device(device_type)
    facts = _facts(device)
    try:
        group = launch.join(device, group_timeout=_START_SECONDS)
    except Exception:
        print(*(f"{name:<20}{value}" for name, value in facts.items()), "The ranks could not start.", sep="\n")
        raise
    torch.set_float32_matmul_precision("highest")
    gc.freeze()  # DeepSpeed collects garbage whenever it starts, which is slow over all that has been imported.

    def say(*lines: str) -> None:
        if group.rank == 0:
            print(*lines, sep="\n", flush=True)

    say(*_describe(group, facts), "", _ROW.format("Setting", "From plain PyTorch", "Resumes", "Seconds", "Result"))
    scratch = folder / group.from_rank_0(
        "naming a folder", f"gan-zero-check-{secrets.token_hex(4)}", within_timeout=True
    )
    trials, passed, save_error = Trials(group, device), True, None
    try:
        for name, settings in SETTINGS.items():
            began = time.monotonic()
            # A save that fails may take its whole time limit, so it is tried only once.
            mine = trials.run(settings, None if save_error else scratch / "check.ckpt")
            outcomes = group.meet("comparing results", mine)
            save_error = save_error or outcomes[0].save_error
            cells, is_ok = _summarize(outcomes)
            say(_ROW.format(name, *cells, f"{time.monotonic() - began:.1f}", "ok" if is_ok else "FAILED"))
            passed &= is_ok
    finally:
        if group.rank == 0:
            shutil.rmtree(scratch, ignore_errors=True)
    say("", *([f"Saving or loading in {folder} failed. {save_error}"] if save_error else []))
    say("All checks passed." if passed else "Some checks failed. Please put this output into your bug report.")
    group.meet("ending the check")  # A launcher may end rank 0 as soon as another rank has failed.
    launch.leave()
    return passed


def _summarize(outcomes: list[Outcome]) -> tuple[list[str], bool]:
    """The cells of one row for the worst of the ranks' outcomes, and whether it passes."""
    distance = max((outcome.distance for outcome in outcomes), key=lambda value: (math.isnan(value), value))
    resumed = all(outcome.resumed_exactly for outcome in outcomes)
    resume = "not saved" if outcomes[0].resumed_exactly is None else "bit for bit" if resumed else "differs"
    return [f"{distance:.1e}", resume], distance < TOLERANCE and resumed


def _facts(device: torch.device) -> dict[str, str]:
    """This rank's versions, device and network settings."""
    facts = {
        "gan-zero": gan_zero.__version__,
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "torch": torch.__version__,
        "DeepSpeed": importlib.metadata.version("deepspeed"),
        "Lightning": importlib.metadata.version("pytorch-lightning"),
        "Device": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        "Backend": "gloo",
    }
    if device.type == "cuda":
        facts["Backend"] = f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}, CUDA {torch.version.cuda}"
    return facts | {
        name: os.environ[name] for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME") if name in os.environ
    }


def _describe(group: Group, facts: dict[str, str]) -> list[str]:
    """The lines that describe the job, with one for each value of a fact on which the ranks differ. Collective."""
    hosts, found = zip(*group.meet("describing the job", [socket.gethostname(), facts]), strict=True)
    lines = [f"{'Ranks':<20}{group.size} on {len(set(hosts))} node(s)"]
    for name in dict.fromkeys(name for each in found for name in each):
        values = [each.get(name, "not set") for each in found]
        for value in dict.fromkeys(values):
            holders = [rank for rank, other in enumerate(values) if other == value]
            lines.append(f"{name:<20}{value}" + (f" ({name_ranks(holders)})" if len(holders) < len(values) else ""))
    return lines
