"""How much of its communication each contender hides behind computation, on a slow link.

A layer sleeps in place of computing, as a host waits for its GPU, so the figures hardly depend on the machine. By
default, sending the gradients and weights once takes half as long as the computation. The figure is an iteration's time
over DDP's on an unlimited link. It runs in network namespaces, so it needs Linux and iproute2, but no root.

Two ranks share a slow loopback, because gloo's exchanges, unlike NCCL's, often use only one way of a cable at a time.
With `--shard-size`, two nodes are joined by a cable.
"""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from zero import launch, link, report
from zero.job import Job
from zero.rounds import describe, positive

LAYERS, WIDTH, ROWS = 12, 512, 2  # A micro-batch has this many rows.
LAYER_SECONDS = 0.01  # Of a forward on one micro-batch.
WARM_UP = 3  # Iterations.

Iteration = Callable[[Tensor], Any]
Losses = Mapping[str, Callable[[Tensor], Tensor]]


class Computing(torch.autograd.Function):
    """Takes a layer's time. Its backward takes twice as long if the layer's weight needs a gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, trains: bool) -> Tensor:
        seconds = LAYER_SECONDS * len(x) / ROWS
        ctx.seconds = seconds * (2 if trains else 1)
        time.sleep(seconds)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        time.sleep(ctx.seconds)
        return gradient, None


class Layer(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = Computing.apply(super().forward(x), self.weight.requires_grad)
        return result.tanh()


def networks() -> dict[str, nn.Sequential]:
    names = "discriminator", "generator"
    return {name: nn.Sequential(*(Layer(WIDTH, WIDTH) for _ in range(LAYERS))) for name in names}


def adams(nets: Mapping[str, nn.Module]) -> dict[str, torch.optim.Optimizer]:
    return {name: torch.optim.Adam(net.parameters(), fused=True) for name, net in nets.items()}


def losses(trained: Mapping[str, nn.Module], idle: Mapping[str, nn.Module]) -> Losses:
    """Each player's loss. A network is called as `trained` has it in its own phase, and as `idle` in the other."""

    def discriminator(real: Tensor) -> Tensor:
        with torch.no_grad():
            fake = idle["generator"](real)
        scores: Tensor = trained["discriminator"](torch.cat([real, fake]))
        return scores.mean()

    def generator(noise: Tensor) -> Tensor:
        scores: Tensor = idle["discriminator"](trained["generator"](noise))
        return scores.mean()

    return {"discriminator": discriminator, "generator": generator}


def by_hand(nets: Mapping[str, nn.Module], functions: Losses, accumulating: Callable[[str], Any]) -> Iteration:
    """A plain loop, in which all micro-batches but the last run inside `accumulating(player)`."""
    optimizers = adams(nets)

    def iteration(batch: Tensor) -> None:
        *earlier, last = parts = batch.split(ROWS)
        for player, optimizer in optimizers.items():
            for name, net in nets.items():
                net.requires_grad_(name == player)
            optimizer.zero_grad()
            for part in earlier:
                with accumulating(player):
                    (functions[player](part) / len(parts)).backward()
            (functions[player](last) / len(parts)).backward()
            optimizer.step()

    return iteration


def ddp(job: Job, micro_batches: int) -> Iteration:
    nets = networks()
    wrapped = {name: DistributedDataParallel(net, bucket_cap_mb=2) for name, net in nets.items()}
    return by_hand(nets, losses(wrapped, nets), lambda player: wrapped[player].no_sync())


def fsdp2(job: Job, micro_batches: int) -> Iteration:
    nets: dict[str, Any] = networks()
    shape, names = ((2, job.shard_size), ("replicas", "shards")) if job.shard_size > 1 else ((2,), ("shards",))
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    for net in nets.values():
        for module in (*net, net):
            fully_shard(module, mesh=mesh)
        for layer, following in itertools.pairwise(net):
            layer.set_modules_to_forward_prefetch([following])

    @contextlib.contextmanager
    def within_the_node(player: str) -> Any:
        nets[player].set_requires_all_reduce(False)
        yield
        nets[player].set_requires_all_reduce(True)

    return by_hand(nets, losses(nets, nets), within_the_node)


def ours(job: Job, micro_batches: int, *, stage: int, is_scheduled: bool) -> Iteration:
    import gan_zero

    nets = networks()
    zero = gan_zero.GANZero(nets, adams(nets), stage=stage, shard_size=job.shard_size if job.shard_size > 1 else None)
    functions = losses(nets, nets)
    if is_scheduled:
        schedule = {"phases": [{"name": name, "micro_batches": micro_batches} for name in nets]}
        return functools.partial(zero.run, schedule, functions)

    def iteration(batch: Tensor) -> None:
        for player, function in functions.items():
            with zero.phase(player) as optimizer:
                for part in batch.split(ROWS):
                    zero.backward(function(part) / micro_batches)
                optimizer.step()

    return iteration


CONTENDERS: dict[str, Callable[[Job, int], Iteration]] = {"ddp": ddp, "fsdp2": fsdp2} | {
    f"stage-{stage}{loop}": functools.partial(ours, stage=stage, is_scheduled=not loop)
    for loop in ("", "-by-hand")
    for stage in range(4)
}


def measure(job: Job, device: torch.device, *, micro_batches: int, iterations: int) -> dict[str, Any]:
    """Return the median seconds of an iteration, and the mean bytes that crossed the link in one."""
    iteration = CONTENDERS[job.contender](job, micro_batches)
    ends, crossed = [], []
    for _ in range(WARM_UP + iterations):
        iteration(torch.randn(ROWS * micro_batches, WIDTH))
        ends.append(time.perf_counter())
        crossed.append(link.crossed_bytes(link.NAME if job.nodes else "lo"))
    seconds = statistics.median(later - earlier for earlier, later in itertools.pairwise(ends[WARM_UP - 1 :]))
    dist.barrier()
    return {"seconds": seconds, "bytes": (crossed[-1] - crossed[WARM_UP - 1]) / iterations}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    default = [name for name in CONTENDERS if not name.endswith("-by-hand")]
    text = f"any of: {', '.join(CONTENDERS)}; `-by-hand` calls `zero.phase` and `zero.backward`, and has no schedule"
    add("--contenders", nargs="+", choices=list(CONTENDERS), default=default, metavar="NAME", help=text)
    add("--shard-size", type=positive, default=1, help="the ranks of a node; if several, each node holds a whole copy")
    add("--micro-batches", type=positive, default=1, help="backwards for each update (default: 1)")
    add("--megabits", type=positive, default=280, help="what the link carries each way in a second (default: 280)")
    add("--iterations", type=positive, default=5, help="timed iterations; the median counts (default: 5)")
    add("--timeout", type=positive, default=300, help="seconds before a run counts as failed (default: 300)")
    arguments = parser.parse_args()
    link.isolate()
    os.environ.update(OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")
    timed = functools.partial(measure, micro_batches=arguments.micro_batches, iterations=arguments.iterations)
    size = arguments.shard_size
    job = Job(contender="ddp", model="sleeping", device="cpu", ranks=2 * size, shard_size=size, blocks=1)
    unlimited = launch.run(job, arguments.timeout, timed)[0]["seconds"]
    lines = [["Contender", "ms", "x DDP on an unlimited link", "MiB across"]]
    with (link.two_nodes if size > 1 else link.slow_loopback)(arguments.megabits) as nodes:
        for name in arguments.contenders:
            print(name, file=sys.stderr, flush=True)
            found = launch.run(dataclasses.replace(job, contender=name, nodes=nodes), arguments.timeout, timed)[0]
            seconds = found["seconds"]
            lines.append([name, f"{seconds * 1000:.0f}", f"{seconds / unlimited:.2f}", f"{found['bytes'] / 2**20:.1f}"])
    print(
        f"{describe(job)}\n\n{arguments.megabits} Mbit/s. DDP takes {unlimited * 1000:.0f} ms on an unlimited link.\n"
    )
    print(report.markdown(lines))


if __name__ == "__main__":
    main()
