"""Check the race detector: `run PYTHON planted_races.py`. Needs only torch.

Each case runs twice, in a process of its own. With `careful` it must pass. Without, it must end in a report that names
its lines marked `# first` and `# second`.
"""

import contextlib
import inspect
import os
import resource
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator

import torch
import torch._dynamo  # The first operator imports it, which each case would then repeat.
import torch.distributed as dist
import triton
import triton.language as tl

Case = Callable[[bool], None]
CASES: list[Case] = []
SECONDS = 60


def case(function: Case) -> Case:
    CASES.append(function)
    return function


def ones(*shape: int) -> torch.Tensor:
    """A tensor that is ready for every stream."""
    tensor = torch.ones(shape or 8, device="cuda")
    torch.cuda.synchronize()
    return tensor


@contextlib.contextmanager
def aside(*, join: bool) -> Iterator[torch.cuda.Stream]:
    """Run the block on another stream, after what this one has so far. With `join`, this one then waits for it."""
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        yield side
    if join:
        main.wait_stream(side)


# Kernels.


@case
def read_after_write(careful: bool) -> None:
    x = ones()
    with aside(join=careful):
        x.add_(1)  # first
    x.sum()  # second


@case
def write_after_read_by_a_library(careful: bool) -> None:
    x = ones(4, 4)
    with aside(join=careful):
        x @ x  # first
    x.sum()  # Two reads are no race, and this one must not hide the other.
    torch._foreach_zero_([x])  # second


@case
def event_recorded_too_early(careful: bool) -> None:
    x = ones()
    with aside(join=False) as side:
        early = side.record_event()
        x.add_(1)  # first
        late = side.record_event()
    with aside(join=True) as third:
        third.wait_event(late if careful else early)
    x.zero_()  # second


@case
def columns_that_overlap(careful: bool) -> None:
    x = ones(4, 6)
    with aside(join=False):
        x[:, :3].add_(1)  # first
    x[:, 3 if careful else 2 :].add_(1)  # second


@case
def one_query_is_no_wait(careful: bool) -> None:
    x = ones()
    with aside(join=False) as side:
        x.add_(1)  # first
    event = side.record_event()
    while not event.query() and careful:
        pass
    x.sum()  # second


@case
def backward_reads_a_weight(careful: bool) -> None:
    x, weight = ones().requires_grad_(), ones()
    with aside(join=careful):
        (x * weight).sum().backward()  # first
    weight.zero_()  # second


# Copies.


@case
def item_of_an_unfinished_result(careful: bool) -> None:
    x = ones()
    with aside(join=careful):
        total = x.sum()  # first
    total.item()  # second


@case
def upload_that_does_not_block(careful: bool) -> None:
    pinned = torch.ones(8).pin_memory()
    with aside(join=False):
        x = pinned.to("cuda", non_blocking=not careful)  # first
    x.sum()  # second


@case
def host_reads_a_download(careful: bool) -> None:
    pinned = ones().to("cpu", non_blocking=True)  # first
    if careful:
        torch.cuda.current_stream().synchronize()
    pinned.sum()  # second


@case
def host_lists_a_download(careful: bool) -> None:
    pinned = ones().to("cpu", non_blocking=True)  # first
    if careful:
        torch.cuda.current_stream().record_event().synchronize()
    pinned.tolist()  # second


@case
def host_overwrites_an_upload(careful: bool) -> None:
    pinned = torch.ones(8).pin_memory()
    x = pinned.to("cuda", non_blocking=True)  # first
    if careful:
        x.sum().item()
    pinned.zero_()  # second


@case
def upload_of_a_download(careful: bool) -> None:
    x = ones()
    with aside(join=careful):
        pinned = x.to("cpu", non_blocking=True)  # first
    pinned.to("cuda", non_blocking=True)  # second


# The caching allocator.


@case
def memory_reused_without_record_stream(careful: bool) -> None:
    x = ones()
    with aside(join=False) as side:
        x.sum()  # first
    if careful:
        x.record_stream(side)
    del x
    torch.zeros(8, device="cuda")  # second


# Collectives.


def start_group(backend: str = "nccl") -> None:
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda", 0))


@case
def collective_of_an_unfinished_input(careful: bool) -> None:
    start_group()
    x = ones()
    with aside(join=careful):
        x.add_(1)  # first
    dist.all_reduce(x)  # second


@case
def collective_that_another_stream_waited_for(careful: bool) -> None:
    start_group("nccl-legacy" if "nccl-legacy" in dist.Backend.backend_list else "nccl")
    x = ones()
    work = dist.all_reduce(x, async_op=True)  # first
    with aside(join=careful):
        work.wait()
    x.sum()  # second


# Triton.


@triton.jit
def double(source, target, COUNT: tl.constexpr):
    places = tl.arange(0, COUNT)
    tl.store(target + places, 2 * tl.load(source + places))


@case
def triton_kernel_writes(careful: bool) -> None:
    x, y = ones(), ones()
    with aside(join=False):
        double[(1,)](x, y, 8)  # first
    (x if careful else y).sum()  # second


@case
def triton_kernel_reads(careful: bool) -> None:
    x, y = ones(), ones()
    with aside(join=careful):
        x.add_(1)  # first
    double[(1,)](x, y, 8)  # second


# Graphs.


@case
def replay_reads_an_unfinished_input(careful: bool) -> None:
    x, graph = ones(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x + torch.rand_like(x)
    with aside(join=careful):
        x.add_(1)  # first
    graph.replay()  # second


@case
def replay_of_a_triton_kernel_writes(careful: bool) -> None:
    x, y, graph = ones(), ones(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        double[(1,)](x, y, 8)
    with aside(join=careful):
        graph.replay()  # first
    y.sum()  # second


@case
def branches_inside_a_graph(careful: bool) -> None:
    x = ones()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        with aside(join=careful) as side:
            x.add_(1)  # first
        x.sum()  # second
        torch.cuda.current_stream().wait_stream(side)


def run_alone(function: Case, careful: bool) -> tuple[int, str]:
    """Its exit code, and what it wrote to stderr."""
    with tempfile.TemporaryFile("w+") as log:
        if not (child := os.fork()):
            os.dup2(log.fileno(), sys.stderr.fileno())
            signal.alarm(SECONDS)
            try:
                function(careful)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        log.seek(0)
        return code, log.read()


def marked_line(function: Case, mark: str) -> str:
    lines, start = inspect.getsourcelines(function)
    [number] = [number for number, line in enumerate(lines, start) if line.endswith(f"# {mark}\n")]
    return f"{__file__}:{number}\n"


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for function in CASES:
        code, report = run_alone(function, careful=True)
        assert code == 0, f"{function.__name__} fails although it is careful:\n{report}"
        code, report = run_alone(function, careful=False)
        assert code == -signal.SIGABRT and "emulator: race" in report, f"{function.__name__} got no report:\n{report}"
        _, first, second = report.split("\n  A ")
        assert marked_line(function, "first") in first and marked_line(function, "second") in second, report
        print("ok", function.__name__, flush=True)
    print(f"All {len(CASES)} checks passed on torch {torch.__version__}.")


if __name__ == "__main__":
    main()
