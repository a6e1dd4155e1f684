"""The peak of live tensor bytes: the allocator's figure on a GPU, the profiler's allocation events on a CPU."""

import bisect
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

_MARK = "steady state"


class Peak:
    """Enter it before anything is built, and call `mark` where the peak should start to count."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._profiler = profile(activities=[ProfilerActivity.CPU], profile_memory=True)
        self.bytes = 0

    def __enter__(self) -> "Peak":
        if self._device.type == "cpu":
            self._profiler.start()
        self._running = True
        return self

    def mark(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
        else:
            with record_function(_MARK):
                pass

    def stop(self) -> None:
        if not self._running:
            return
        self._running = False
        if self._device.type == "cuda":
            self.bytes = torch.cuda.max_memory_allocated(self._device)
        else:
            self._profiler.stop()
            recorded: Any = self._profiler.profiler
            self.bytes = _replay(_flattened(recorded.kineto_results.experimental_event_tree()))

    def __exit__(self, *error: object) -> None:
        self.stop()


def _flattened(events: Iterable[Any]) -> Iterator[Any]:
    for event in events:
        if event.name in ("[memory]", _MARK):
            yield event
        yield from _flattened(event.children)


def _replay(events: Iterable[Any]) -> int:
    starts: list[int] = []
    sizes: dict[int, int] = {}
    live = peak = 0
    for event in sorted(events, key=lambda event: event.start_time_ns):
        if event.name == _MARK:
            peak = live
            continue
        start, size = event.extra_fields.ptr, event.extra_fields.alloc_size
        # The profiler misses a block that one of gloo's threads is the last to hold. Reuse shows that it is gone.
        first, last = bisect.bisect_left(starts, start), bisect.bisect_left(starts, start + max(size, 1))
        if first and starts[first - 1] + sizes[starts[first - 1]] > start:
            first -= 1
        live -= sum(sizes.pop(gone) for gone in starts[first:last])
        starts[first:last] = [start] if size > 0 else []
        if size > 0:
            sizes[start] = size
            live += size
            peak = max(peak, live)
    return peak
