"""Measure the peak memory of each phase of the StyleGAN2 example, with and without `--recompute`.

One process runs each phase's loss and backward once, eagerly, on the images that a rank takes at once. The tensors are
fake, so any size fits. With `--real` they are real, the allocator counts the bytes, and the phases are timed too.
"""

import argparse
import contextlib
import sys
import time
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from zero.memory import Peak

import gan_zero
from gan_zero.schedule import Phase

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "stylegan"))

from stylegan2.arguments import at_least, precision
from stylegan2.blank import BlankStyleGAN
from stylegan2.data import Batch
from stylegan2.errors import exit_on_input_error
from stylegan2.hardware import one_device
from stylegan2.module import StyleGAN
from stylegan2.ops import use_backend


class FakePeak(TorchDispatchMode):
    """The peak bytes of the storages that operators make. Torch's `MemTracker` fails on R1 and on frozen networks."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes = self._live = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        for storage in _storages(result) - _storages((args, kwargs)):
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, count: int) -> None:
        self._live += count
        self.bytes = max(self.bytes, self._live)


def _storages(values: Any) -> set[torch.UntypedStorage]:
    return {each.untyped_storage() for each in tree_leaves(values) if isinstance(each, torch.Tensor)}


@contextlib.contextmanager
def fake_kernels() -> Iterator[None]:
    """Use a GPU's ops, which keep fewer activations. The Triton kernels only allocate their results."""
    stand_ins = dict.fromkeys(("bias_act", "gate"), lambda x, *_: torch.empty_like(x))
    with use_backend("fast"), mock.patch.multiple("stylegan2.ops.kernels", **stand_ins):
        yield


def state_bytes(module: StyleGAN) -> int:
    """The weights, Adam's two moments and the generator's moving average, on a rank that holds all of them."""
    return sum(each.nbytes for each in (*3 * list(module.parameters()), *module.generator.parameters()))


def run_phase(module: StyleGAN, phase: Phase, batch: Batch) -> None:
    module.requires_grad_(False).get_submodule(phase.players[0]).requires_grad_(True)
    blocks = [module.get_submodule(path) for path in phase.recompute]
    with gan_zero.recompute(blocks) if blocks else contextlib.nullcontext():
        getattr(module, f"{phase.name}_loss")(batch).backward()
    module.zero_grad()


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
        return time.perf_counter()
    return time.process_time()


def measure(args: argparse.Namespace, recompute: int) -> Iterator[tuple[Phase, int, float]]:
    """Yield each phase with its peak bytes, model state included, and its seconds."""
    device = one_device(cpu=not args.real)
    with (
        fake_kernels() if args.kernels else contextlib.nullcontext(),
        contextlib.nullcontext() if args.real else FakeTensorMode(),
    ):
        with exit_on_input_error(), device:
            module = BlankStyleGAN(args.cfg, args.resolution, recompute, batch=args.batch, precision=args.precision)
            batch = module.train_dataloader().dataset[0]
        for phase in module.schedule.phases:
            held = 0
            if device.type == "cuda":
                run_phase(module, phase, batch)  # builds the kernels
                torch.cuda.reset_peak_memory_stats()
                held = torch.cuda.memory_allocated()
            with Peak(device) if args.real else FakePeak() as peak:
                start = now(device)
                run_phase(module, phase, batch)
                seconds = now(device) - start
            yield phase, state_bytes(module) + peak.bytes - held, seconds


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cfg", default="paper256", help="a preset or a YAML file (paper256)")
    add("--resolution", type=at_least(8), default=256)
    add("--batch", type=at_least(1), default=8, help="images at once (8, as in paper256)")
    add("--precision", type=precision, default="fp32")
    add("--recompute", type=at_least(1), nargs="+", default=[4], metavar="PARTS", help="the values to compare (4)")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--real", action="store_true", help="use real tensors, on a GPU if there is one")
    add("--kernels", action="store_true", help="use the ops of a GPU on the fake tensors; needs Triton")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    print(f"{args.cfg} at {args.resolution} x {args.resolution}, {args.batch} images, {args.precision}")
    totals = []
    for recompute in (0, *args.recompute):
        print(f"--recompute {recompute}")
        highest, iteration = 0, 0.0
        for phase, peak, seconds in measure(args, recompute):
            print(f"  {phase.name:<16}{peak / 2**20:8.0f} MiB" + f"{seconds:9.3f} s" * args.real, flush=True)
            highest, iteration = max(highest, peak), iteration + seconds / phase.every
        totals.append((highest, iteration))
        if recompute:
            time_ratio = f", and a mean iteration takes {iteration / totals[0][1]:.2f} times as long" * args.real
            print(f"  The peak is {highest / totals[0][0]:.2f} of that without{time_ratio}.")


if __name__ == "__main__":
    main()
