"""The only calls into CUDA that `cuda_graph` makes: a stream to warm up on, and capture into one memory pool."""

import contextlib
import gc
from collections.abc import Callable, Iterator

import torch

from gan_zero import activity, torch_private


class Recorder:
    """Captures the graphs of all phases of a run. They share a pool, so a replay may overwrite another's results."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device)
        # A pool can't be used again once all its graphs are gone, so one is always kept.
        self._latest: torch.cuda.CUDAGraph | None = None

    @contextlib.contextmanager
    def on_capture_stream(self) -> Iterator[None]:
        """Run for real on the stream of the capture, so that libraries set up their workspaces for it beforehand.

        Each stream waits for the other, which also makes it safe to free on one what was allocated on the other.
        """
        ordinary = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(ordinary)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            ordinary.wait_stream(self._stream)

    @contextlib.contextmanager
    def capturing(self) -> Iterator[Callable[[], None]]:
        """Record the block's kernels without running them. Yields the function that replays them afterwards."""
        graph = torch.cuda.CUDAGraph()
        pool = torch.cuda.graph_pool_handle() if self._latest is None else self._latest.pool()
        # Not `torch.cuda.graph`: after a failure it hides the cause, and stays on the capturing stream.
        with _no_garbage_collection(), self.on_capture_stream(), _own_workspaces():
            torch.cuda.synchronize(self.device)
            torch.cuda.empty_cache()  # The pool can't take cached blocks, and none can be released during a capture.
            # Other threads go on calling CUDA: the loader's pinning, NCCL's watchdog, a background save.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                with activity.current.stopwatch.capturing(graph.replay) as replay:
                    yield replay
            except BaseException:
                with contextlib.suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
        self._latest = graph


@contextlib.contextmanager
def _own_workspaces() -> Iterator[None]:
    """Have cuBLAS take its workspaces from the pool: since torch 2.13, destroying a graph frees its stream's."""
    torch_private.clear_cublas_workspaces()
    try:
        yield
    finally:
        torch_private.clear_cublas_workspaces()


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Turn the collector off for a block. Destroying an old graph would invalidate a capture in progress."""
    gc.collect()
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
