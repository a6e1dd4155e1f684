"""One rank's measurements of one contender. Timing and counting never overlap."""

import functools
import gc
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zero import contenders, link, workloads
from zero.contenders.loop import Run, Weights
from zero.job import Job
from zero.memory import Peak
from zero.traffic import Traffic

_SAMPLED_ELEMENTS = 4096  # Of each parameter.
_WARM_UP = 3  # Iterations at least: lazy state, DDP's new buckets, prefetch traces.


def measure(job: Job, device: torch.device) -> dict[str, Any]:
    train, build = contenders.load(job.contender), functools.partial(workloads.build, job.model, device)
    found = short_run(train, build, device, job.shard_size) if job.counting else {}
    gc.collect()
    block = workloads.RECIPES[job.model][device.type].block
    seconds: list[float] = []

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    def crossed() -> int:
        if not job.nodes:
            return 0
        dist.barrier()  # All that was sent has arrived,
        count = link.crossed_bytes()
        dist.barrier()  # and nothing more has left.
        return count

    def iterations() -> Iterator[int]:
        done = -(-_WARM_UP // block) * block
        yield from range(done)
        gc.collect()
        before = crossed()
        for _ in range(job.blocks):
            start = now()
            yield from range(done, done := done + block)
            seconds.append((now() - start) / block)
        if job.counting:
            found.update(link_bytes=(crossed() - before) / (job.blocks * block))
            with Traffic() as traffic:
                yield from range(done, done + block)
            found.update(traffic_bytes=traffic.bytes / block, collectives=traffic.calls / block)
            found.update(agreements=traffic.agreements / block)
            found.update(each_collective={tuple(each): count / block for each, count in traffic.collectives.items()})

    train(Run(build(), device, iterations(), job.shard_size))
    return found | {"seconds": statistics.median(seconds)}


def short_run(
    train: Callable[[Run], Weights], build: Callable[[], workloads.Workload], device: torch.device, shard_size: int = 1
) -> dict[str, Any]:
    """The peak of memory, and on rank 0 how far a sample of the weights has moved.

    It ends once every step has run after the warm-up: a GAN amplifies rounding until that hides real differences.
    """

    def iterations() -> Iterator[int]:
        yield from range(_WARM_UP)
        gc.collect()
        peak.mark()
        yield from range(_WARM_UP, max(_WARM_UP + 1, *(step.every for step in workload.steps)) + 1)
        peak.stop()

    first = build()
    sizes = {name: param.numel() for name, param in first.named_parameters()}
    before = _sample(first.state_dict(), sizes)
    del first
    with Peak(device) as peak:
        workload = build()
        weights = train(Run(workload, device, iterations(), shard_size))()
    moved = (_sample(weights, sizes) - before).numpy() if dist.get_rank() == 0 else None
    return {"peak_bytes": peak.bytes, "moved": moved, "parameters": sum(sizes.values())}


def _sample(weights: Mapping[str, Tensor], sizes: Mapping[str, int]) -> Tensor:
    steps = {name: size // _SAMPLED_ELEMENTS | 1 for name, size in sizes.items()}  # Odd, so as to cross the columns.
    return torch.cat([weights[name].detach().flatten()[::step].cpu().double() for name, step in steps.items()])
