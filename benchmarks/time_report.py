"""What `time_report`'s measuring costs, and how closely it finds a delay, on the models of `compare.py`.

    python benchmarks/time_report.py --models small large --stages 2 3

Blocks of iterations with and without the measuring take turns, and the cost is the median of their ratios. As that is
noisy, an iteration's marks are also timed alone, with no training between them. Then the last rank sleeps in the
generator's forward. "Found" is how much longer the report says that forward is than rank 0's, and how much longer it
says rank 0 waits.
"""

import argparse
import contextlib
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from zero import workloads

import gan_zero
from gan_zero import activity
from gan_zero.core import state_of
from gan_zero.memory.peaks import peaks_of
from gan_zero.timing import timeline
from gan_zero.zero.observer import Observer, Observers


@contextlib.contextmanager
def unmeasured(zero: gan_zero.GANZero) -> Iterator[None]:
    """Train with no timeline, and with spans that do nothing."""
    state = state_of(zero)
    observer = state.observer
    state.observe(peaks_of(state))
    with (
        mock.patch.object(activity.current, "stopwatch", activity.Stopwatch()),
        mock.patch.multiple(activity, Span=lambda *_: contextlib.nullcontext()),
    ):
        yield
    state.observe(observer)
    observer.note_pause()


def marks_alone(zero: gan_zero.GANZero, iterate: Callable[[], object]) -> float:
    """Return the seconds that the measuring of one iteration takes by itself."""
    state = state_of(zero)
    with mock.patch.object(activity, "Span", wraps=activity.Span) as spans:
        iterate()
    observer = timeline.Timeline(state.device, peaks_of(state))
    both, loss = Observers(observer, Observer()), torch.zeros(())

    def mark() -> None:
        for player in workloads.PLAYERS:
            with both.watching(player), both.watching_backward(loss), both.watching_step(player):
                for _ in range(-(-spans.call_count // len(workloads.PLAYERS))):
                    with activity.waiting("gather"):
                        pass

    seconds = min(timeit.repeat(mark, number=32, repeat=10)) / 32
    observer.close()
    state.observer.note_pause()
    return seconds


def measure(model: str, stage: int, device: torch.device, options: argparse.Namespace) -> str:
    """Return a row of the table."""
    workload, block = workloads.build(model, device), workloads.RECIPES[model][device.type].block
    zero = gan_zero.GANZero(workload, {name: workload.optimizer(name) for name in workloads.PLAYERS}, stage=stage)
    real = workload.real(device, dist.get_rank())

    def train(iterations: int, delay: float = 0) -> float:
        began = time.perf_counter()
        for iteration in range(iterations):
            for step in workload.due(iteration):
                with zero.phase(step.player) as optimizer:
                    if delay and step.player == "generator":
                        time.sleep(delay)
                    zero.backward(workload.loss(step, real))
                    optimizer.step()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - began) / iterations

    def train_unmeasured() -> float:
        with unmeasured(zero):
            return train(block)

    train(100 if device.type == "cuda" else 4)  # A GPU is timed in every run at first.
    pairs = []
    for index in range(options.pairs):
        pairs.append((train(block), train_unmeasured()) if index % 2 else (train_unmeasured(), train(block))[::-1])
    seconds = statistics.median(without for _, without in pairs)
    low, cost, high = (ratio - 1 for ratio in statistics.quantiles(with_ / without for with_, without in pairs))
    alone = marks_alone(zero, lambda: train(1))

    delay = options.delay / 1000
    runs = timeline.KEPT_RUNS * (9 if device.type == "cuda" else 1)
    train(runs, delay * (dist.get_rank() == options.ranks - 1))
    report = gan_zero.time_report(workload)
    forward, waiting = report.seconds("generator", "forward"), report.seconds(kind="waiting")
    found = (
        f"{1000 * each:.1f} ({each / delay - 1:+.0%})" for each in (forward[-1] - forward[0], waiting[0] - waiting[-1])
    )
    if options.picture and dist.get_rank() == 0:
        print(report)
        report.save(options.picture)
    zero.close()
    costs = f"{cost:+.1%} ({low:+.1%} to {high:+.1%})", f"{1000 * alone:.2f} ({alone / seconds:.1%})"
    cells = model, stage, f"{1000 * seconds:.0f}", *costs, *found, report.slow_ranks
    return f"| {' | '.join(map(str, cells))} |"


def run_rank(rank: int, store: str, options: Any) -> None:
    torch.set_num_threads(1)
    device = torch.device("cuda", rank) if options.device == "cuda" else torch.device("cpu")
    torch.get_device_module(device).set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.FileStore(store, options.ranks), rank=rank, world_size=options.ranks)
    for model in options.models:
        for stage in options.stages:
            row = measure(model, stage, device, options)
            if rank == 0:
                print(row, flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=["tiny", "small", "large"], default=["small", "large"])
    parser.add_argument("--stages", type=int, nargs="+", default=[2, 3])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--pairs", type=int, default=40, help="of blocks, with and without the measuring")
    parser.add_argument("--delay", type=float, default=100, help="in milliseconds")
    parser.add_argument("--picture", help="print each report, and save the last one to this file")
    options = parser.parse_args()
    print(
        "| Model | Stage | Iteration, ms | Cost (quartiles) | Marks alone, ms | Found in forward | In waiting | Slow |"
    )
    print("|---|---:|---:|---:|---:|---:|---:|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (f"{folder}/store", options), options.ranks)


if __name__ == "__main__":
    main()
