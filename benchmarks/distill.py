"""What sharding buys `examples/distill`: memory on each rank, time, and the difference from a plain PyTorch loop.

python benchmarks/distill.py
gan-zero plan benchmarks/distill.py:sdxl_sized --ema-of student
"""

import argparse
import functools
import gc
import os
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "distill"))

import distill_plain
import torch
import torch.distributed as dist
from diffusers import DDPMScheduler, UNet2DConditionModel, UNet2DModel
from dmd2.diffusion import Diffusion
from dmd2.module import Distillation
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import LambdaCallback
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from zero import launch
from zero.job import Job
from zero.memory import Peak
from zero.rounds import positive

from gan_zero import GANZeroStrategy, ShardedTensor, full_state_dict, memory_report

# The student is updated on steps 0, 5 and 10. So memory is read once both players have their state and have run again,
# and the timed steps hold five updates of the critic and one of the student.
COUNTED, TIMED = 6, 5
LORA = 16
PRELOAD = ["diffusers.models.unets.unet_2d", "diffusers.pipelines.ddim.pipeline_ddim", "peft"]
PLAIN, PLAIN_LORA, FSDP2 = "Plain PyTorch", "Plain PyTorch, LoRA", "FSDP2"
OURS: dict[str, dict[str, Any]] = {
    "Stage 0": {"stage": 0},
    "Stage 2": {"stage": 2},
    "Stage 3": {"stage": 3},
    "Stage 3, teacher offloaded": {"stage": 3, "offload_parameters": ["teacher"]},
    "Stage 3, teacher and Adam offloaded": {"stage": 3, "offload_parameters": ["teacher"], "offload_optimizer": True},
    "Stage 3, LoRA": {"stage": 3},
}


def sdxl_sized(lora: int = 0) -> Distillation:
    """For `gan-zero plan`, which runs no forward: the example's module around a UNet of SDXL's architecture."""
    with tempfile.TemporaryDirectory() as folder:
        UNet2DModel(sample_size=128, in_channels=4, out_channels=4).save_config(folder)
        module = Distillation(folder, lora=lora)
    module.diffusion.load_unet = lambda: UNet2DConditionModel(
        block_out_channels=(320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )
    return module


class Meter:
    """Told of the end of each step. Counting memory and timing never overlap."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.peak, self.times = device, Peak(device), []

    def after_step(self, *_: Any) -> None:
        if not self.times:
            gc.collect()
            self.peak.mark()
        if len(self.times) + 1 == COUNTED:
            self.peak.stop()
            gc.collect()
            dist.barrier()
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())

    def watch(self, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        for batch in batches:
            yield batch.to(self.device)
            self.after_step()


def measure(job: Job, device: torch.device, batch: int) -> dict[str, Any]:
    diffusion, lora = Diffusion(job.model), LORA if "LoRA" in job.contender else 0
    random = torch.Generator().manual_seed(dist.get_rank())
    batches = list(torch.rand(COUNTED + TIMED, batch, *diffusion.shape, generator=random) * 2 - 1)
    meter = Meter(device)
    with meter.peak:
        found = (run_ours if job.contender in OURS else run_plain)(job, diffusion, lora, batches, meter)
    return found | {"peak": meter.peak.bytes, "seconds": (meter.times[-1] - meter.times[COUNTED - 1]) / TIMED}


def run_ours(job: Job, diffusion: Diffusion, lora: int, batches: list[Tensor], meter: Meter) -> dict[str, Any]:
    module, reports = Distillation(job.model, lora=lora), []
    hooks = LambdaCallback(
        on_train_batch_end=meter.after_step, on_train_end=lambda *_: reports.append(memory_report(module))
    )
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    strategy = GANZeroStrategy(**OURS[job.contender])
    trainer = Trainer(
        accelerator=job.device, devices=job.ranks, strategy=strategy, callbacks=[hooks], max_epochs=1, **quiet
    )
    trainer.fit(module, iter(batches))

    def state(place: str) -> int:
        def held(kind: str, player: str | None = None) -> int:
            return reports[0].bytes(player=player, kind=kind, place=place)[dist.get_rank()]

        return held("weights") + held("optimizer") + max(held("gradients", player) for player in module.players)

    weights = {name: sample(value) for name, value in full_state_dict(module).items()}
    return {"device": state("device"), "host": state("host"), "weights": weights}


def run_plain(job: Job, diffusion: Diffusion, lora: int, batches: list[Tensor], meter: Meter) -> dict[str, Any]:
    with meter.device:  # New weights are drawn on the device, as in `configure_model`.
        networks = distill_plain.build(lambda: diffusion.load_unet().to(meter.device), lora)

    def trained() -> dict[str, Any]:
        whole = ((n, p.full_tensor() if isinstance(p, DTensor) else p) for n, p in networks.named_parameters())
        return {name: sample(value) for name, value in whole if networks.get_parameter(name).requires_grad}

    start = trained()
    if sharded := job.contender == FSDP2:
        distill_plain.shard(networks, meter.device)
    scheduler, timestep = DDPMScheduler.from_config(diffusion.scheduler.config), diffusion.timestep_at(2.5)
    optimizers = distill_plain.train(networks, scheduler, timestep, meter.watch(batches), sharded=sharded).values()
    moments = [value for each in optimizers for state in each.state.values() for value in state.values()]
    gradients = max(local_bytes(each.param_groups[0]["params"]) for each in optimizers)
    held = local_bytes([*networks.parameters(), *moments]) + gradients
    return {"device": held, "host": 0, "weights": trained(), "start": start}


def local_bytes(tensors: Iterable[Tensor]) -> int:
    return sum((each.to_local() if isinstance(each, DTensor | ShardedTensor) else each).nbytes for each in tensors)


def sample(weight: Tensor | nn.Parameter) -> list[float]:
    return weight.detach().flatten()[:: weight.numel() // 512 | 1].tolist()


def difference(found: dict[str, Any], plain: dict[str, Any]) -> float:
    """The distance between two runs' trained weights, as a share of how far the plain run's have moved."""
    ours, theirs, start = (
        torch.tensor([value for name in plain["weights"] for value in weights[name]], dtype=torch.float64)
        for weights in (found["weights"], plain["weights"], plain["start"])
    )
    return float((ours - theirs).norm() / (theirs - start).norm())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--teacher", default="google/ddpm-cifar10-32")
    parser.add_argument("--ranks", type=positive, default=2)
    parser.add_argument("--batch", type=positive, default=1, help="images for each rank")
    parser.add_argument("--cuda", action="store_true")
    args = parser.parse_args()
    device = "cuda" if args.cuda else "cpu"
    os.environ.update(OMP_NUM_THREADS="1", DS_ACCELERATOR=device, **({} if args.cuda else {"CUDA_VISIBLE_DEVICES": ""}))
    Diffusion(args.teacher).load_unet()  # Download it once.

    print("| Setting | Model state on each rank, MB | Offloaded, MB | Peak, MB | Step, s | Difference |")
    print("|---|---|---|---|---|---|")
    plain: dict[bool, dict[str, Any]] = {}
    for name in [PLAIN, FSDP2, *list(OURS)[:-1], PLAIN_LORA, list(OURS)[-1]]:
        job = Job(contender=name, model=args.teacher, device=device, ranks=args.ranks, blocks=1, shard_size=args.ranks)
        ranks = launch.run(job, timeout=900, measure=functools.partial(measure, batch=args.batch), preload=PRELOAD)
        reference = plain.setdefault("LoRA" in name, ranks[0])
        memory = [" / ".join(f"{rank[key] / 1e6:.4g}" for rank in ranks) for key in ("device", "host", "peak")]
        apart = "" if reference is ranks[0] else f"{difference(ranks[0], reference):.0e}"
        print("|", " | ".join([name, *memory, f"{ranks[0]['seconds']:.2f}", apart]), "|", flush=True)


if __name__ == "__main__":
    main()
