"""The peak of each phase as `gan-zero plan` predicts it, beside the peak that two CPU ranks reach.

python benchmarks/plan.py
python benchmarks/plan.py --models transformer --stages 3 --precision bf16-mixed
gan-zero plan benchmarks/plan.py:sdxl_sized --batch 4x4x128x128 --precision bf16-mixed --gpus 8 --memory 80GB
"""

import argparse
import collections
import contextlib
import dataclasses
import functools
import gc
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.extend(str(Path(__file__).parents[1] / "examples" / name) for name in ("", "distill", "stylegan"))

import torch
import yaml
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import softplus
from torch.profiler import ProfilerActivity, profile
from zero import launch
from zero.job import Job
from zero.memory import _MARK, _replay

from gan_zero import GANZero, GANZeroModule, Schedule
from gan_zero.comm.collectives import Started
from gan_zero.memory.activations.batch import Batch
from gan_zero.memory.activations.blocks import matching
from gan_zero.memory.activations.dry_run import SHARED, DryRun
from gan_zero.memory.estimate import Estimator
from gan_zero.memory.meta_model import build
from gan_zero.memory.search import Keys, Planner
from gan_zero.patching import patched
from gan_zero.recomputation.modules import Recomputation
from gan_zero.zero.settings import Settings

RANKS, BATCH = 2, 8


class TransformerGAN(GANZeroModule):
    """Two transformers over tokens of 48 values, with lazy R1."""

    def __init__(self, width: int = 128, depth: int = 6) -> None:
        r1 = {"name": "r1", "player": "discriminator", "every": 16, "lazy": True}
        super().__init__({"phases": [{"name": "discriminator"}, r1, {"name": "generator"}]})

        def network(outputs: int) -> nn.Module:
            layers = (
                nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True) for _ in range(depth)
            )
            parts = {"embed": nn.Linear(48, width), "blocks": nn.Sequential(*layers), "head": nn.Linear(width, outputs)}
            return nn.Sequential(collections.OrderedDict(parts))

        self.generator, self.discriminator = network(48), network(1)

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return [torch.optim.Adam(getattr(self, name).parameters(), 1e-4) for name in self.players]

    def generator_loss(self, real: Tensor) -> Tensor:
        return softplus(-self.discriminator(self.generator(torch.randn_like(real)))).mean()

    def discriminator_loss(self, real: Tensor) -> Iterator[Tensor]:
        yield softplus(self.discriminator(self.generator(torch.randn_like(real)))).mean()
        yield softplus(-self.discriminator(real)).mean()

    def r1_loss(self, real: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.MATH):  # The fused kernels have no second derivative.
            logits = self.discriminator(real := real.detach().requires_grad_())
            return self.grad(logits, real)[0].square().sum((1, 2)).mean()


def stylegan() -> GANZeroModule:
    from stylegan2.module import StyleGAN

    sizes = {"resolution": 64, "channel_base": 2048, "channel_max": 128, "latent_dim": 128, "mapping_layers": 2}
    return StyleGAN({**sizes, "batch": RANKS * BATCH}, ranks=RANKS)


def stylegan_batch() -> Any:
    from stylegan2.data import Batch

    return Batch(torch.randint(256, (BATCH, 3, 64, 64), dtype=torch.uint8), *torch.zeros(4, BATCH, 0))


def distillation() -> GANZeroModule:
    from diffusers import UNet2DModel
    from dmd2.module import Distillation

    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    unet = functools.partial(UNet2DModel, sample_size=16, block_out_channels=(32, 64), **blocks)
    with tempfile.TemporaryDirectory() as folder:
        unet().save_config(folder)
        module = Distillation(folder)
    module.diffusion.load_unet = unet
    return module


def sdxl_sized() -> GANZeroModule:
    """For `gan-zero plan`: the distillation around SDXL's UNet, with conditions of the size of its text encoders'."""
    import distill

    module = distill.sdxl_sized()

    def predict(unet: nn.Module, noisy: Tensor, t: Tensor) -> Tensor:
        zeros = (noisy := noisy.to(unet.dtype)).new_zeros
        added = {"text_embeds": zeros(len(t), 1280), "time_ids": zeros(len(t), 6)}
        return unet(noisy, t, zeros(len(t), 77, 2048), added_cond_kwargs=added).sample.float()

    module.diffusion.predict = predict
    return module


def tokenizer() -> GANZeroModule:
    from vqgan.config import Config
    from vqgan.module import VQGAN

    config = yaml.safe_load((Path(__file__).parents[1] / "examples/vqgan/images.yaml").read_text()) | {
        "perceptual": None
    }
    terms = config["schedule"]["phases"][0]["terms"]
    terms["adversarial"] = 0.3
    del terms["perceptual"]
    return VQGAN(Config(**config))


MODELS = {
    "stylegan": ("stylegan", stylegan_batch),
    "distillation": ("distillation", lambda: torch.randn(BATCH, 3, 16, 16)),
    "tokenizer": ("tokenizer", lambda: torch.randn(BATCH, 3, 64, 64)),
    "transformer": ("TransformerGAN", lambda: torch.randn(BATCH, 64, 48)),
}


def planner_for(factory: str, batch: Any, precision: str, **arguments: Any) -> Planner:
    module, optimizers = build(f"{__file__}:{factory}", arguments)
    return Planner(Estimator(module, optimizers), DryRun(module, optimizers, Batch(batch), precision, on_gpu=False))


def measure_peaks(
    module: Any, batch: Any, keys: dict[str, dict[str, Any]], everywhere: tuple[str, ...] = (), **settings: Any
) -> dict[str, int]:
    """Return the most bytes of tensors in each phase after its first update, from the profiler's allocations.

    `module` is a function that builds it. Every phase runs in every iteration, with these `keys`. The modules
    that match `everywhere` are recomputed outside the phases too.
    """
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler, _freeing_on_this_thread():
        (module := module()).configure_model()
        module.log = lambda *args, **kwargs: None
        Recomputation(matching(module, everywhere))
        zero = GANZero(module, dict(zip(module.players, module.configure_optimizers(), strict=True)), **settings)
        always = {"every": 1, "start": 0, "lazy": False}
        phases = [dataclasses.replace(each, **always, **keys.get(each.name, {})) for each in module.schedule.phases]
        losses = {phase.name: getattr(module, f"{phase.name}_loss") for phase in phases}
        schedule = Schedule(tuple(phases), module.schedule.players)
        shared = {SHARED: module.shared_forward} if module._has_shared_forward else {}
        batch = torch.utils._pytree.tree_map(torch.clone, batch)
        for _ in range(2 * max(phase.accumulate for phase in phases)):
            gc.collect()
            zero.run(schedule, losses, batch, **shared)
    zero.close()
    events = list(_events(profiler.profiler.kineto_results.experimental_event_tree()))
    allocations = [event for event in events if event.name == "[memory]"]
    peaks = {}
    for phase in phases:
        runs = sorted((e for e in events if e.name == f"gan_zero.phase.{phase.name}"), key=lambda e: e.start_time_ns)
        peaks[phase.name] = max(_peak_in(run, allocations) for run in runs[len(runs) // 2 :])
    return peaks


def _freeing_on_this_thread() -> contextlib.AbstractContextManager[None]:
    """Return a context in which gloo's thread drops a collective's buffers first: the profiler misses its frees."""
    wait = Started.wait
    return patched(Started, wait=lambda started: (wait(started), time.sleep(0.005))[0])


def _peak_in(run: Any, allocations: list[Any]) -> int:
    start = argparse.Namespace(name=_MARK, start_time_ns=run.start_time_ns)
    end = run.start_time_ns + run.duration_time_ns
    return _replay([start, *(event for event in allocations if event.start_time_ns <= end)])


def _events(events: Any) -> Iterator[Any]:
    for event in events:
        if event.name == "[memory]" or event.name.startswith("gan_zero.phase."):
            yield event
        if event.name != "gan_zero.broadcast":  # Its buffers are brief, and gloo's thread may free them unseen.
            yield from _events(event.children)


def measure(job: Job, device: torch.device, cases: list[tuple[dict[str, Any], dict[str, Any]]]) -> dict[str, Any]:
    factory, batch = MODELS[job.model]
    return {"peaks": [measure_peaks(globals()[factory], batch(), keys, **settings) for keys, settings in cases]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--stages", nargs="+", type=int, choices=range(4), default=range(4))
    parser.add_argument("--precision", choices=("32-true", "bf16-mixed"), default="32-true")
    parser.add_argument("--recompute", nargs="+", choices=("no", "yes"), default=("no", "yes"))
    parser.add_argument("--micro-batches", type=int, default=1, help="for the phases that can be split")
    args = parser.parse_args()
    errors = []
    print("| Model | Stage | Recompute | Phase | Planned, MB | Measured, MB | Error |\n|---|---|---|---|---|---|---|")
    for model in args.models:
        planner = planner_for(MODELS[model][0], MODELS[model][1](), args.precision)
        cases, planned = [], []
        for recomputed in (answer == "yes" for answer in args.recompute):
            keys = {
                label: Keys(
                    recomputed and bool(planner.run.patterns(label)),
                    args.micro_batches if survey.can_split else 1,
                    recomputed and bool(planner.run.loose_patterns()),
                )
                for label, survey in planner.run.surveys.items()
            }
            for stage in args.stages:
                settings = {"stage": stage, "precision": args.precision}
                cases.append(
                    (planner.changes(keys), {**settings, "everywhere": planner.run.loose_patterns() * recomputed})
                )
                planned.append((stage, recomputed, planner.peaks(Settings(**settings), RANKS, keys)))
        job = Job(model=model, device="cpu", ranks=RANKS, blocks=0, shard_size=RANKS)
        ranks = launch.run(job, 1800, functools.partial(measure, cases=cases))
        for (stage, recomputed, peaks), *measured in zip(planned, *(rank["peaks"] for rank in ranks), strict=True):
            for phase in measured[0]:
                errors.append(peaks[phase] / (peak := max(each[phase] for each in measured)) - 1)
                cells = (
                    model,
                    stage,
                    "yes" if recomputed else "no",
                    phase,
                    f"{peaks[phase] / 1e6:.1f}",
                    f"{peak / 1e6:.1f}",
                )
                print("|", " | ".join(map(str, cells)), f"| {errors[-1]:+.1%} |", flush=True)
    print(f"\nThe errors of {len(errors)} peaks lie between {min(errors):+.1%} and {max(errors):+.1%}.")


if __name__ == "__main__":
    main()
