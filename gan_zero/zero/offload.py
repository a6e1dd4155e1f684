"""Copies between a GPU and host memory: on a side stream, a bucket at a time, and with no wait on the host.

`to_host` and `to_device` take and free device memory on the computing stream alone, which waits for a copy just before
it frees that copy's buffer. So at most two buckets are in transit, however far the host runs ahead of the device.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor


@dataclasses.dataclass(eq=False)
class Span:
    """Flat tensors that lie in one buffer, as those of a bucket do, and so take one copy."""

    places: list[int]  # In the list that they came from.
    members: list[Tensor]

    @functools.cached_property
    def covering(self) -> Tensor:
        """One view from the first member to the last, with whatever lies between."""
        begin = min(member.storage_offset() for member in self.members)
        end = max(member.storage_offset() + len(member) for member in self.members)
        return self.members[0].detach().as_strided((end - begin,), (1,), begin)

    def views(self, copy: Tensor) -> list[Tensor]:
        """Return the members' parts of a copy of `covering`."""
        begin = self.covering.storage_offset()
        return [copy.narrow(0, member.storage_offset() - begin, len(member)) for member in self.members]

    def pick(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the entries of another list that are in the members' places."""
        return [tensors[place] for place in self.places]


def spans_of(tensors: Sequence[Tensor]) -> list[Span]:
    """Group flat tensors by the buffer that they lie in."""
    spans: dict[int, Span] = {}
    for place, tensor in enumerate(tensors):
        span = spans.setdefault(tensor.untyped_storage().data_ptr(), Span([], []))
        span.places.append(place)
        span.members.append(tensor)
    return list(spans.values())


class CopyStream:
    """The copies of one GPU, in the order in which they were asked for."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._leaving: Tensor | None = None
        self._is_busy = False

    def to_host(self, tensor: Tensor, out: Tensor | None = None) -> Tensor:
        """Begin a copy, which the host may read after `wait`. Only a small tensor may do without `out`."""
        if out is None:
            out = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        self.release()
        self._copy(out, tensor)
        self._leaving = tensor
        return out

    def to_device(self, spans: Sequence[Span]) -> Iterator[tuple[Span, Tensor]]:
        """Yield each span with a copy on the device. The next is on its way while the caller works on this one."""
        copies = (self._copy(torch.empty_like(span.covering, device=self._device), span.covering) for span in spans)
        coming = next(copies, None)
        for span in spans:
            self._computing.wait_stream(self._stream)
            arrived, coming = coming, next(copies, None)
            assert arrived is not None
            yield span, arrived

    @contextlib.contextmanager
    def entered(self) -> Iterator[Callable[[], None]]:
        """A context that runs on this stream. It yields a function that makes the current stream wait for its work.

        This stream first waits for the computing one, so it can't reuse memory that the other still reads.
        """
        self._stream.wait_stream(self._computing)
        done = torch.cuda.Event()
        with torch.cuda.stream(self._stream):
            yield lambda: self._computing.wait_event(done)
            done.record(self._stream)

    def release(self) -> None:
        """Let go of the device's side of the last copy to the host."""
        if self._leaving is not None:
            self._computing.wait_stream(self._stream)
            self._leaving = None

    def wait(self) -> None:
        """Wait for the copies. Call it before the host reads their targets, or writes their sources."""
        if self._is_busy:
            self._stream.synchronize()
            self._leaving, self._is_busy = None, False

    @property
    def _computing(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self._device)

    def _copy(self, target: Tensor, source: Tensor) -> Tensor:
        self._stream.wait_stream(self._computing)
        self._is_busy = True
        with torch.cuda.stream(self._stream):
            return target.copy_(source, non_blocking=True)


@functools.cache
def copy_stream(device: torch.device) -> CopyStream:
    """Return the one `CopyStream` of a GPU."""
    return CopyStream(device)
