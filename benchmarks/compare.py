"""Compare the ways to train a GAN data-parallel: time, peak memory, traffic, and distance from the plain result.

Each contender runs in fresh processes, and the rounds are interleaved so that a drift of the machine hits all alike.
`ganzero-N` is `GANZero` at stage N in a plain loop, `strategy-N` is `GANZeroStrategy` on the module that
`lightning-ddp` runs, and `module-N` is a `GANZeroModule`. On a CPU the models are scaled down.
"""

import argparse
import dataclasses
import importlib.metadata
import importlib.util
import json
import os
import platform
import sys
import time
from pathlib import Path
from typing import Any

import torch
from zero import contenders, launch, report, results, workloads


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"give a whole number, 1 or more, not {text!r}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, models, gpus = parser.add_argument, list(workloads.RECIPES), torch.cuda.device_count()
    add("--device", choices=["cpu", "cuda"], default="cuda" if gpus else "cpu", help="default: cuda if there is one")
    add("--ranks", type=positive, help="default: 1 on GPUs, 2 on the CPU")
    add("--models", nargs="+", choices=models, default=models[1:], help="default: all but tiny")
    add(
        "--contenders",
        nargs="+",
        choices=contenders.NAMES,
        default=contenders.DEFAULT,
        metavar="NAME",
        help=f"plain always runs; any of: {', '.join(contenders.NAMES)}",
    )
    add("--rounds", type=positive, default=3, help="fresh runs of each contender; the median counts (default: 3)")
    add("--blocks", type=positive, default=5, help="timed blocks of iterations in a run (default: 5)")
    add("--threads", type=positive, default=1, help="CPU threads of each rank (default: 1)")
    add("--timeout", type=positive, default=600, help="seconds before a run counts as failed (default: 600)")
    add("--budget", type=positive, help="seconds after which no further run starts (default: none)")
    add("--out", type=Path, default=Path("runs/compare"), help="for the table, JSON and plot (default: runs/compare)")
    arguments = parser.parse_args()
    arguments.ranks = arguments.ranks or (1 if arguments.device == "cuda" else 2)
    arguments.contenders = list(dict.fromkeys(["plain", *arguments.contenders]))
    if arguments.device == "cuda" and arguments.ranks > gpus:
        parser.error(
            f"{arguments.ranks} rank(s) need a GPU each, and there are {gpus}. Lower --ranks, or use --device cpu."
        )
    if importlib.util.find_spec("matplotlib") is None:
        parser.error('The plot needs matplotlib. Run `pip install "gan-zero[plots]"`.')
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"Can't write to {arguments.out}: {error.strerror}. Give another --out.")
    return arguments


def compare(model: str, arguments: argparse.Namespace, deadline: float) -> tuple[dict[str, results.Row], int]:
    """The rows, and the number of the model's parameters."""
    rows: dict[str, results.Row] = {}
    plain: dict[str, Any] = {}
    shared = {key: getattr(arguments, key) for key in ("device", "ranks", "threads", "blocks")}
    for index in range(arguments.rounds):
        for name in arguments.contenders:
            row = rows.setdefault(name, results.Row(name))
            if time.monotonic() > deadline and not row.rounds_seconds:
                row.failure = row.failure or "not run, as --budget was spent"
            if row.failure or time.monotonic() > deadline:
                continue
            print(f"{model}, round {index + 1} of {arguments.rounds}: {name}", file=sys.stderr, flush=True)
            try:
                job = launch.Job(contender=name, model=model, counting=index == 0, **shared)
                ranks = launch.run(job, arguments.timeout)
            except launch.Failure as failure:
                row.failure = str(failure)
                continue
            if name == "plain" and index == 0:
                plain = ranks[0]
            row.add(ranks, plain.get("moved"))
    return rows, plain.get("parameters", 0)


def describe(arguments: argparse.Namespace) -> str:
    if arguments.device == "cuda":
        hardware = torch.cuda.get_device_name(0)
    else:
        cpuinfo = Path("/proc/cpuinfo")
        lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
        name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), None)
        hardware = f"{name or platform.machine()} ({os.cpu_count()} cores, {arguments.threads} thread(s) per rank)"
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("torch", "deepspeed", "pytorch-lightning"))
    return f"{arguments.ranks} rank(s) on {hardware}; {', '.join(versions)}"


def main() -> int:
    """Fails if the plain run or one of ours does. A peer that can't train a model is a result."""
    arguments = parse_arguments()
    os.environ.update(OMP_NUM_THREADS=str(arguments.threads), DS_ACCELERATOR=arguments.device)
    if arguments.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    deadline = time.monotonic() + (arguments.budget or float("inf"))
    setting, command = describe(arguments), " ".join(["python", *sys.argv])
    sections = [f"`{command}`\n\n{setting}"]
    print(sections[0])
    record: dict[str, Any] = {"command": command, "setting": setting, "models": {}}
    models = {}
    for model in dict.fromkeys(arguments.models):
        rows, parameters = compare(model, arguments, deadline)
        models[model] = rows
        ratios = results.ratios(rows, arguments.device, arguments.ranks)
        heading = f"## {model}: {parameters / 1e6:.2f}M parameters"
        sections.append("\n\n".join([heading, report.table(rows), report.targets(ratios)]).rstrip())
        print(f"\n{sections[-1]}", flush=True)
        record["models"][model] = {
            "parameters": parameters,
            "rows": [dataclasses.asdict(row) for row in rows.values()],
            "ratios": [dataclasses.asdict(ratio) for ratio in ratios],
        }
        (arguments.out / "compare.md").write_text("\n\n".join(sections) + "\n")
        (arguments.out / "compare.json").write_text(json.dumps(record, indent=2) + "\n")
    report.plot(models, setting, arguments.out / "compare.png")
    print(f"\nWrote compare.md, compare.json (with the output of any failure) and compare.png in {arguments.out}.")
    failed = (name for rows in models.values() for name, row in rows.items() if row.failure)
    return int(any(name == "plain" or contenders.is_ours(name) for name in failed))


if __name__ == "__main__":
    sys.exit(main())
