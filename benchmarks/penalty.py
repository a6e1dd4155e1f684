"""The peak memory and the time of an R1 phase, with and without `gan_zero.recompute`.

    python benchmarks/penalty.py                      # Two CPU ranks.
    python benchmarks/penalty.py --device cuda --ranks 8 --batch 64

The first table has each contender's peak on one rank, with the weights and Adam's state, and its time for one phase.
On several ranks, the second has the most weights that stage 3 holds whole at once, counted in blocks.
"""

import argparse
import contextlib
import functools
import gc
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint
from zero import launch
from zero.job import Job
from zero.memory import Peak

import gan_zero

CONTENDERS = {
    "ddp": "DDP",
    "fsdp2": "FSDP2 with torch's checkpointing",
    "2": "Stage 2",
    "2 recompute": "Stage 2 with `recompute`",
    "3": "Stage 3",
    "3 recompute": "Stage 3 with `recompute`",
}
WARM_UP = 2  # Phases: Adam's state, DDP's buckets, the order of the gathers.
Update = Callable[[Tensor], Any]


class EqualisedConv(nn.Conv2d):
    """A convolution that scales its weight in each forward, as StyleGAN's do."""

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.weight * self.weight[0].numel() ** -0.5, self.bias, padding=self.padding)


CONVOLUTIONS: dict[str, Callable[..., nn.Module]] = {
    "Plain": nn.Conv2d,
    "Weight norm": lambda *args, **options: parametrizations.weight_norm(nn.Conv2d(*args, **options)),
    "Spectral norm": lambda *args, **options: parametrizations.spectral_norm(nn.Conv2d(*args, **options)),
    "Equalised learning rate": EqualisedConv,
}


def lean_block(channels: int, convolution: Callable[..., nn.Module] = nn.Conv2d) -> nn.Module:
    """Return a block with the fewest activations that a block can have: no norm, and leaky ReLUs."""
    return Residual(*(each for _ in range(2) for each in (nn.LeakyReLU(0.2), convolution(channels, channels, 3, 1, 1))))


def normalised_block(channels: int) -> nn.Module:
    """Return the block of VQGAN and of diffusion U-Nets."""
    halves = ([nn.GroupNorm(8, channels), nn.SiLU(), nn.Conv2d(channels, channels, 3, 1, 1)] for _ in range(2))
    return Residual(*(layer for half in halves for layer in half))


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Discriminator(nn.Module):
    """Blocks on a 32 x 32 image. A transformer has a token for each patch of 2 x 2."""

    def __init__(self, blocks: list[nn.Module], width: int, *, is_transformer: bool = False) -> None:
        super().__init__()
        patch = 2 if is_transformer else 1
        self.stem, self.blocks, self.head = (
            nn.Conv2d(3, width, patch, patch),
            nn.ModuleList(blocks),
            nn.Linear(width, 1),
        )
        self.is_transformer, self.checkpoints = is_transformer, False

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        x = x.flatten(2).transpose(1, 2).contiguous() if self.is_transformer else x
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        return self.head(F.silu(x).mean(1 if self.is_transformer else (2, 3)))


def residual() -> Discriminator:
    return Discriminator([normalised_block(32) for _ in range(12)], 32)


def lean() -> Discriminator:
    return Discriminator([lean_block(32) for _ in range(12)], 32)


def transformer() -> Discriminator:
    options: Any = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
    return Discriminator(
        [nn.TransformerEncoderLayer(64, 2, 256, **options) for _ in range(12)], 64, is_transformer=True
    )


MODELS = {"residual": residual, "lean": lean, "transformer": transformer}


def r1(network: nn.Module, real: Tensor) -> Tensor:
    real = real.detach().requires_grad_()
    logits = network(real)
    (gradient,) = torch.autograd.grad(logits.sum(), real, create_graph=True)
    return gradient.square().sum((1, 2, 3)).mean() + 0 * logits.sum()  # DDP needs a gradient for the last bias too.


def with_torch(network: Discriminator, device: torch.device, *, sharded: bool) -> Update:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model: Any = network
    if sharded:
        network.checkpoints, mesh = True, init_device_mesh(device.type, (dist.get_world_size(),))
        for unit in (*network.blocks, network):
            fully_shard(unit, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(model.parameters())

    def update(real: Tensor) -> None:
        if sharded:  # The penalty's own backward would free the weights that the backward through it reads.
            model.set_reshard_after_backward(False)
        loss = r1(model, real)
        if sharded:
            model.set_reshard_after_backward(True)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return update


def with_gan_zero(network: Discriminator, stage: int, *, recomputes: bool) -> Update:
    zero = gan_zero.GANZero({"critic": network}, {"critic": torch.optim.Adam(network.parameters())}, stage=stage)
    schedule = {"phases": [{"name": "critic", "recompute": ["critic.blocks.*"] if recomputes else []}]}
    losses = {"critic": functools.partial(r1, network)}
    return functools.partial(zero.run, schedule, losses)


def prepare(contender: str, network: Discriminator, device: torch.device) -> Update:
    """Return one phase of a contender. Without `recompute`, only the math backend of attention can run it."""
    kind, _, recomputes = contender.partition(" ")
    if kind.isdigit():
        update = with_gan_zero(network.to(device), int(kind), recomputes=bool(recomputes))
    else:
        update = with_torch(network.to(device), device, sharded=kind == "fsdp2")
    return update if recomputes else sdpa_kernel(SDPBackend.MATH)(update)


def measure_peak(batch: int, job: Job, device: torch.device) -> dict[str, Any]:
    torch.manual_seed(0)
    with Peak(device) as peak:
        update = prepare(job.contender, MODELS[job.model](), device)
        real = torch.randn(batch, 3, 32, 32, device=device)
        for _ in range(WARM_UP):
            update(real)
        gc.collect()
        peak.mark()
        update(real)
    return {"bytes": peak.bytes}


def measure_times(batch: int, contenders: list[str], job: Job, device: torch.device) -> dict[str, Any]:
    """The contenders take turns, so that a change in the machine's load meets them all."""
    torch.manual_seed(0)
    updates = {contender: prepare(contender, MODELS[job.model](), device) for contender in contenders}
    real, seconds = torch.randn(batch, 3, 32, 32, device=device), {contender: list[float]() for contender in contenders}
    clock = time.process_time if job.counting else time.perf_counter
    for _ in range(WARM_UP + job.blocks):
        for contender, update in updates.items():
            start = clock()
            update(real)
            torch.get_device_module(device).synchronize()
            seconds[contender].append(clock() - start)
    return {contender: statistics.median(each[WARM_UP:]) for contender, each in seconds.items()}


@contextlib.contextmanager
def most_whole_bytes() -> Iterator[list[int]]:
    """Yield a list of the bytes of whole weights that anybody holds, after each gather and each copy of one."""
    from gan_zero.recomputation import derivatives
    from gan_zero.zero.stage3.gather import GatheredWeights

    sizes: dict[StorageWeakRef, int] = {}
    counts = [0]
    hold, new_leaf = GatheredWeights.hold, derivatives._new_leaf

    def count(whole: Tensor) -> None:
        sizes[StorageWeakRef(whole.untyped_storage())] = whole.untyped_storage().nbytes()
        counts.append(sum(size for storage, size in sizes.items() if not storage.expired()))

    def hold_and_count(self: Any, shard: Any, whole: Tensor) -> None:
        hold(self, shard, whole)
        count(whole)

    def copy_and_count(tensor: Tensor, requires_grad: bool) -> Tensor:
        leaf = new_leaf(tensor, requires_grad)
        if isinstance(tensor, nn.Parameter):
            count(leaf)
        return leaf

    with (
        mock.patch.object(GatheredWeights, "hold", hold_and_count),
        mock.patch.object(derivatives, "_new_leaf", copy_and_count),
    ):
        yield counts


def measure_whole_blocks(job: Job, device: torch.device) -> dict[str, Any]:
    found = {}
    for name, convolution in CONVOLUTIONS.items():
        for contender in ("3", "3 recompute"):
            network = Discriminator([lean_block(64, convolution) for _ in range(16)], 64)
            block = sum(param.nbytes for param in network.blocks[0].parameters())
            update, real = prepare(contender, network, device), torch.randn(1, 3, 4, 4, device=device)
            with most_whole_bytes() as counts:
                for _ in range(WARM_UP + 1):
                    update(real)
            found[name, contender] = max(counts) / block
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="*", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--contenders", nargs="+", choices=list(CONTENDERS), default=list(CONTENDERS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--batch", type=int, default=8, help="on each rank")
    parser.add_argument("--rounds", type=int, default=7, help="of timing")
    parser.add_argument("--cpu-time", action="store_true", help="in place of wall time, for a busy machine")
    parser.add_argument("--timeout", type=float, default=600, help="of each measurement, in seconds")
    options = parser.parse_args()

    def run(measure: launch.Measure, model: str = "", contender: str = "") -> list[dict[str, Any]]:
        ranks = {"device": options.device, "ranks": options.ranks, "shard_size": options.ranks}
        job = Job(contender=contender, model=model, blocks=options.rounds, counting=options.cpu_time, **ranks)
        return launch.run(job, options.timeout, measure)

    print("| Model | Contender | Peak, MB | Over FSDP2's | Time, ms | Over the same without `recompute` |")
    print("|---|---|---:|---:|---:|---:|", flush=True)
    for model in options.models:
        measure = functools.partial(measure_peak, options.batch)
        peaks = {each: max(rank["bytes"] for rank in run(measure, model, each)) for each in options.contenders}
        seconds = run(functools.partial(measure_times, options.batch, options.contenders), model)[0]
        for contender in options.contenders:
            over_fsdp2 = f"{peaks[contender] / peaks['fsdp2']:.2f}" if "fsdp2" in peaks else ""
            without = contender.removesuffix(" recompute")
            slower = (
                f"{seconds[contender] / seconds[without]:.2f}" if without != contender and without in seconds else ""
            )
            cells = (
                CONTENDERS[contender],
                f"{peaks[contender] / 1e6:.1f}",
                over_fsdp2,
                f"{1000 * seconds[contender]:.0f}",
            )
            print(f"| {model} | {' | '.join(cells)} | {slower} |", flush=True)

    if options.ranks == 1:  # Nothing is sharded.
        return
    print("\n| Convolutions | Whole blocks of 16, at stage 3 | With `recompute` |\n|---|---:|---:|")
    whole = run(measure_whole_blocks)[0]
    for name in CONVOLUTIONS:
        print(f"| {name} | {whole[name, '3']:.1f} | {whole[name, '3 recompute']:.1f} |")


if __name__ == "__main__":
    main()
