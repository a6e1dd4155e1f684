"""A hand-written moving average at stage 3: the CPU time of its loop over the weights, over that inside `gathered`.

python benchmarks/moving_average.py
"""

import argparse
import contextlib
import copy
import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from zero import launch, workloads
from zero.job import Job
from zero.rounds import positive

import gan_zero

DECAY = 0.99
UPDATES: dict[str, Callable[[Tensor, Tensor], object]] = {
    "`e.lerp_(p, w)`": lambda e, p: e.lerp_(p, 1 - DECAY),
    "`e.data.mul_(d).add_(p.data, alpha=1 - d)`": lambda e, p: e.data.mul_(DECAY).add_(p.data, alpha=1 - DECAY),
}


def measure(job: Job, device: torch.device, rounds: int) -> dict[str, Any]:
    """For each row of the table, the median seconds of the loop alone and inside `gathered`. They take turns."""
    seconds: dict[str, tuple[list[float], list[float]]] = {}
    for place in ("inside", "outside"):
        workload = workloads.build(job.model, device)
        average = copy.deepcopy(workload.generator).requires_grad_(False)
        if place == "inside":
            workload.add_module("average", average)
        zero = gan_zero.GANZero(workload, {player: workload.optimizer(player) for player in workloads.PLAYERS}, stage=3)
        real, used = workload.real(device, 0), [workload.generator, *[average] * (place == "inside")]
        for _, (name, update), is_gathered in itertools.product(range(rounds), UPDATES.items(), (False, True)):
            with zero.phase("generator") as optimizer:
                zero.backward(workload.generator(real).mean())
                optimizer.step()
            start = time.process_time()
            with torch.no_grad(), contextlib.ExitStack() as blocks:
                for network in used if is_gathered else ():
                    blocks.enter_context(gan_zero.gathered(network))
                for pair in zip(average.parameters(), workload.generator.parameters(), strict=True):
                    update(*pair)
            with torch.enable_grad():  # The first forward checks the edits that are left.
                next(workload.generator.children())(real)
            seconds.setdefault(f"{name} | {place}", ([], []))[is_gathered].append(time.process_time() - start)
        zero.close()
    return {row: [statistics.median(each) for each in pair] for row, pair in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=["tiny", "small", "large"], default=["small", "large"])
    parser.add_argument("--rounds", type=positive, default=7)
    args = parser.parse_args()
    print("| Model | Update | The average is, of the sharded model | ms | ms inside `gathered` | Ratio |")
    print("|---|---|---|---:|---:|---:|")
    for model in args.models:
        job = Job(contender="moving average", model=model, device="cpu", ranks=2, blocks=1, shard_size=2)
        found = launch.run(job, timeout=600, measure=functools.partial(measure, rounds=args.rounds))[0]
        for row, (alone, gathered) in found.items():
            print(f"| {model} | {row} | {alone * 1e3:.1f} | {gathered * 1e3:.1f} | {alone / gathered:.2f} |")


if __name__ == "__main__":
    main()
