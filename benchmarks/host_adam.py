"""The time of one AdamW step on the host: DeepSpeedCPUAdam beside torch's, on tensors like a rank's offloaded slices.

    python benchmarks/host_adam.py --threads 1 8

It compiles DeepSpeed's kernel on the first run, which needs a C++ compiler and ninja.
"""

import argparse
import functools
import statistics
import time

import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam

OPTIMIZERS = {
    "DeepSpeedCPUAdam": DeepSpeedCPUAdam,
    "AdamW(fused=True)": functools.partial(torch.optim.AdamW, fused=True),
    "AdamW": torch.optim.AdamW,
}
STEPS = 9


def measure(tensors: int, elements: int) -> dict[str, tuple[float, float]]:
    """Each optimizer's median milliseconds, on the clock and of the CPU. They take turns, so noise hits all alike."""
    params = [torch.nn.Parameter(part) for part in torch.randn(tensors, elements // tensors)]
    for param in params:
        param.grad = torch.randn_like(param)
    optimizers = {name: make(params, lr=1e-3, weight_decay=0.01) for name, make in OPTIMIZERS.items()}
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in optimizers}
    for _ in range(1 + STEPS):  # The first step allocates the state.
        for name, optimizer in optimizers.items():
            clock, cpu = time.perf_counter(), time.process_time()
            optimizer.step()
            times[name].append((time.perf_counter() - clock, time.process_time() - cpu))
    return {
        name: (1000 * statistics.median(t[0] for t in each[1:]), 1000 * statistics.median(t[1] for t in each[1:]))
        for name, each in times.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--elements", type=int, default=2**25, help="of all tensors together")
    parser.add_argument("--tensors", type=int, nargs="+", default=[32, 2048])
    parser.add_argument("--threads", type=int, nargs="+", default=[1])
    arguments = parser.parse_args()
    rows = []
    for threads in arguments.threads:
        torch.set_num_threads(threads)
        for tensors in arguments.tensors:
            found = measure(tensors, arguments.elements)
            rows.append([threads, tensors, *(f"{clock:.0f} ms ({cpu:.0f} of CPU)" for clock, cpu in found.values())])
    print(f"{arguments.elements:,} elements, torch {torch.__version__}, {torch.backends.cpu.get_cpu_capability()}\n")
    for row in (["Threads", "Tensors", *OPTIMIZERS], ["---"] * (2 + len(OPTIMIZERS)), *rows):
        print("|", " | ".join(map(str, row)), "|")


if __name__ == "__main__":
    main()
