"""Measure the StyleGAN2 example as it trains: images a second, time for each phase, and peak memory.

All four phases, the EMA and the data loader run. The defaults are 256 x 256, batch 32, channel base 16384 and
eight mapping layers.
"""

import argparse
import itertools
import json
import resource
import statistics
import sys
import tempfile
import time
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from pytorch_lightning import Callback, Trainer

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "stylegan"))

from stylegan2.arguments import at_least, precision
from stylegan2.errors import exit_on_input_error
from stylegan2.hardware import add_hardware_arguments, hardware_from
from stylegan2.module import StyleGAN, generator_ema
from stylegan2.plan import plan_new
from stylegan2.training import build_module, build_trainer, fit

CYCLE = 16  # iterations, after which the schedule repeats
REST = "EMA and loader"


class Stopwatch(Callback):
    """Marks the end of each phase. On a GPU the marks are events, so that timing does not stall the queue."""

    def __init__(self, first_iteration: int) -> None:
        self.first_iteration = first_iteration
        self.marks: list[tuple[str, Any]] = []
        self.milliseconds: dict[str, list[float]] = defaultdict(list)

    def on_train_start(self, trainer: Trainer, module: StyleGAN) -> None:
        self.on_gpu = module.device.type == "cuda"
        log = module.log

        def log_and_mark(name: str, *args: Any, **kwargs: Any) -> None:
            log(name, *args, **kwargs)
            if name.startswith("loss/") and self.marks:  # a phase's last act, whether it ran eagerly or as a graph
                self._mark(name.removeprefix("loss/"))

        module.log = log_and_mark

    def on_train_batch_start(self, trainer: Trainer, module: StyleGAN, *_: Any) -> None:
        if trainer.global_step >= self.first_iteration:
            self._mark(REST)

    def on_train_end(self, trainer: Trainer, module: StyleGAN) -> None:
        self._mark(REST)
        if self.on_gpu:
            torch.cuda.synchronize()
        for (_, start), (name, end) in itertools.pairwise(self.marks):
            self.milliseconds[name].append(start.elapsed_time(end) if self.on_gpu else (end - start) * 1000)

    def _mark(self, name: str) -> None:
        if self.on_gpu:
            self.marks.append((name, torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))))
        else:
            self.marks.append((name, time.perf_counter()))


def peak_gib(device: torch.device) -> dict[str, float]:
    """Reserved memory counts too, since between replays a CUDA graph's pool is reserved but not allocated."""
    if device.type == "cuda":
        return {
            "allocated": torch.cuda.max_memory_allocated(device) / 2**30,
            "reserved": torch.cuda.max_memory_reserved(device) / 2**30,
        }
    unit = 1 if sys.platform == "darwin" else 1024
    return {"resident": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30}


def write_noise(path: Path, resolution: int) -> None:
    """A zip of uncompressed PNGs, as the official data tool writes."""
    pixels = np.random.default_rng(0)
    with zipfile.ZipFile(path, "w") as archive:
        for index in range(64):
            with archive.open(f"{index}.png", "w") as file:
                image = Image.fromarray(pixels.integers(256, size=(resolution, resolution, 3), dtype=np.uint8))
                image.save(file, "PNG", compress_level=0)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cfg", default="paper256", help="a preset or a YAML file (paper256)")
    add("--resolution", type=at_least(8), default=256)
    add("--batch", type=at_least(1), default=32)
    add("--ada", action="store_true", help="with adaptive augmentation")
    add("--precision", type=precision)
    add("--data", help="real images, in place of a zip of noise")
    add("--warm-up", type=at_least(0), default=4, metavar="CYCLES", help=f"of {CYCLE} iterations, not timed (4)")
    add("--cycles", type=at_least(1), default=8, help=f"of {CYCLE} iterations, timed (8)")
    add("--json", action="store_true", help="print one JSON object")
    add_hardware_arguments(parser)
    return parser.parse_args(argv)


def measure(args: argparse.Namespace, data: str) -> dict[str, Any] | None:
    """The result on rank 0, and None on the others."""
    hardware = hardware_from(args)
    changes = {"data": data, "resolution": args.resolution, "batch": args.batch, "aug": "ada" if args.ada else "noaug"}
    plan = plan_new(args.cfg, changes | ({"precision": args.precision} if args.precision else {}), hardware)
    stopwatch = Stopwatch(args.warm_up * CYCLE)
    iterations = (args.warm_up + args.cycles) * CYCLE
    callbacks = [generator_ema(plan.config), stopwatch]
    trainer = build_trainer(hardware, iterations=iterations, callbacks=callbacks, enable_progress_bar=False)
    fit(trainer, module := build_module(plan.config, hardware), plan.dataset, hardware)
    if not trainer.is_global_zero:
        return None
    device = trainer.strategy.root_device
    device_name = torch.cuda.get_device_name(device) if hardware.gpu else "CPU"
    seconds = sum(map(sum, stopwatch.milliseconds.values())) / 1000
    return {
        "setting": f"{args.cfg} at {args.resolution} x {args.resolution}, batch {args.batch}, {plan.config.precision}, "
        f"{plan.config.aug}, stage {hardware.stage}, {hardware.ranks} x {device_name}",
        "compiled": any(phase.compile for phase in module.schedule.phases),
        "cuda_graphs": any(phase.cuda_graph for phase in module.schedule.phases),
        "images_per_second": args.cycles * CYCLE * args.batch / seconds,
        "mean_ms": {name: statistics.fmean(times) for name, times in stopwatch.milliseconds.items()},
        "calls": {name: len(times) for name, times in stopwatch.milliseconds.items()},
        "peak_gib": peak_gib(device),
    }


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    with exit_on_input_error(), tempfile.TemporaryDirectory() as scratch:
        noise = Path(scratch, "noise.zip")
        if not args.data:
            write_noise(noise, args.resolution)
        result = measure(args, args.data or str(noise))
    if result is None:
        return
    if args.json:
        print(json.dumps(result))
        return
    path = ", ".join(f"{name}: {'yes' if result[name] else 'no'}" for name in ("compiled", "cuda_graphs"))
    print(f"{result['setting']}; {path}\n{result['images_per_second']:.1f} images/s")
    for name, mean in result["mean_ms"].items():
        print(f"  {name:<16}{mean:9.1f} ms, {result['calls'][name]} times")
    print("Peak memory of rank 0:", ", ".join(f"{size:.2f} GiB {kind}" for kind, size in result["peak_gib"].items()))


if __name__ == "__main__":
    main()
