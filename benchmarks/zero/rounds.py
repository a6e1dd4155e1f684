"""What the scripts share: running the contenders in rounds, and saying on what."""

import argparse
import dataclasses
import importlib.metadata
import math
import os
import platform
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from zero import contenders, launch, results
from zero.job import Job


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"give a whole number, 1 or more, not {text!r}")
    return int(text)


def add_contenders(parser: argparse.ArgumentParser, default: Sequence[str]) -> None:
    names = contenders.NAMES
    text = f"plain always runs; any of: {', '.join(names)}"
    parser.add_argument("--contenders", nargs="+", choices=names, default=default, metavar="NAME", help=text)


def compare(
    job: Job, names: Sequence[str], rounds: int, timeout: float, deadline: float = math.inf
) -> tuple[dict[str, results.Row], int]:
    """Run this job for each contender. Returns the rows, and the number of the model's parameters."""
    os.environ.update(OMP_NUM_THREADS=str(job.threads), DS_ACCELERATOR=job.device)
    if job.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    rows = {name: results.Row(name) for name in ["plain", *names]}
    plain: dict[str, Any] = {}
    for index in range(rounds):
        for name, row in rows.items():
            if time.monotonic() > deadline and not row.rounds_seconds:
                row.failure = row.failure or "not run, as --budget was spent"
            if row.failure or time.monotonic() > deadline:
                continue
            print(f"{job.model}, round {index + 1} of {rounds}: {name}", file=sys.stderr, flush=True)
            try:
                ranks = launch.run(dataclasses.replace(job, contender=name, counting=index == 0), timeout)
            except launch.Failure as failure:
                row.failure = str(failure)
                continue
            if name == "plain" and index == 0:
                plain = ranks[0]
            row.add(ranks, plain.get("moved"))
    return rows, plain.get("parameters", 0)


def has_failed(rows: Mapping[str, results.Row]) -> bool:
    """Whether the plain run or one of ours has. A peer that can't train a model is a result."""
    return any(row.failure and (name == "plain" or contenders.is_ours(name)) for name, row in rows.items())


def describe(job: Job) -> str:
    if job.device == "cuda":
        hardware = torch.cuda.get_device_name(0)
    else:
        cpuinfo = Path("/proc/cpuinfo")
        lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
        name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), None)
        hardware = f"{name or platform.machine()} ({os.cpu_count()} cores, {job.threads} thread(s) per rank)"
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("torch", "deepspeed", "pytorch-lightning"))
    return f"{job.ranks} rank(s) on {hardware}; {', '.join(versions)}"
