"""Compare the ways to train a GAN data-parallel: time, peak memory, traffic, and distance from the plain result.

Each contender runs in fresh processes, and the rounds are interleaved so that a drift of the machine hits all alike.
`ganzero-N` is `GANZero` at stage N in a plain loop, `strategy-N` is `GANZeroStrategy` on the module that
`lightning-ddp` runs, and `module-N` is a `GANZeroModule`. `fsdp2-by-N` gathers N layers at a time, and a `-hybrid`
contender shards within --shard-size ranks and replicates across them. A `-scaler` contender has a `GradScaler` of its
own, and calls torch's clipping. On a CPU the models are scaled down.
"""

import argparse
import dataclasses
import importlib.util
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from zero import contenders, report, results, workloads
from zero.job import Job
from zero.rounds import add_contenders, compare, describe, has_failed, positive


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, models, gpus = parser.add_argument, list(workloads.RECIPES), torch.cuda.device_count()
    add("--device", choices=["cpu", "cuda"], default="cuda" if gpus else "cpu", help="default: cuda if there is one")
    add("--ranks", type=positive, help="default: 1 on GPUs, 2 on the CPU")
    add("--models", nargs="+", choices=models, default=models[1:], help="default: all but tiny")
    add_contenders(parser, contenders.DEFAULT)
    add("--shard-size", type=positive, help="for the hybrid contenders (default: half of the ranks)")
    add("--rounds", type=positive, default=3, help="fresh runs of each contender; the median counts (default: 3)")
    add("--blocks", type=positive, default=5, help="timed blocks of iterations in a run (default: 5)")
    add("--threads", type=positive, default=1, help="CPU threads of each rank (default: 1)")
    add("--timeout", type=positive, default=600, help="seconds before a run counts as failed (default: 600)")
    add("--budget", type=positive, help="seconds after which no further run starts (default: none)")
    add("--out", type=Path, default=Path("runs/compare"), help="for the table, JSON and plot (default: runs/compare)")
    arguments = parser.parse_args()
    arguments.ranks = arguments.ranks or (1 if arguments.device == "cuda" else 2)
    if arguments.shard_size is None:
        arguments.shard_size = arguments.ranks if arguments.ranks % 2 else arguments.ranks // 2
    if arguments.ranks % arguments.shard_size:
        parser.error(f"--shard-size must divide the {arguments.ranks} rank(s), and {arguments.shard_size} does not.")
    if arguments.device == "cuda" and arguments.ranks > gpus:
        parser.error(
            f"{arguments.ranks} rank(s) need a GPU each, and there are {gpus}. Lower --ranks, or use --device cpu."
        )
    if importlib.util.find_spec("matplotlib") is None:
        parser.error("The plot needs matplotlib. Run `pip install matplotlib`.")
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"Can't write to {arguments.out}: {error.strerror}. Give another --out.")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    shared = {key: getattr(arguments, key) for key in ("device", "ranks", "threads", "blocks", "shard_size")}
    jobs = [Job(model=model, **shared) for model in dict.fromkeys(arguments.models)]
    deadline = time.monotonic() + (arguments.budget or float("inf"))
    setting, command = describe(jobs[0]), " ".join(["python", *sys.argv])
    sections = [f"`{command}`\n\n{setting}"]
    print(sections[0])
    record: dict[str, Any] = {"command": command, "setting": setting, "models": {}}
    models = {}
    for job in jobs:
        model = job.model
        rows, parameters = compare(job, arguments.contenders, arguments.rounds, arguments.timeout, deadline)
        models[model] = rows
        ratios = results.ratios(rows, model, arguments.device, arguments.ranks)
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
    return int(any(map(has_failed, models.values())))


if __name__ == "__main__":
    sys.exit(main())
