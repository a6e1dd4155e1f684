"""Ordering gan_zero's own work when a model runs on several CUDA streams.

Hooks run on whichever stream the model is using, and the model waits only for what plain torch needs. Nothing here
makes the host wait. With one stream it adds no work for the device, and on the CPU it does nothing.
"""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from gan_zero import torch_private


def current_stream(device: torch.device) -> torch.Stream | None:
    """Return the current stream of a GPU, or `None` for the CPU."""
    return torch.accelerator.current_stream(device.index) if device.type == "cuda" else None


def record_use(tensors: Iterable[Tensor | None], device: torch.device) -> None:
    """Keep their memory from being reused until the current stream is done with it, whichever stream made them."""
    if (stream := current_stream(device)) is not None:
        for tensor in tensors:
            if type(tensor) is Tensor and tensor.is_cuda and tensor.layout == torch.strided:
                tensor.record_stream(stream)


class BackwardStream:
    """The stream that called backward. Gradients are reduced on it, and no other stream waits for that."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.begin()

    def begin(self) -> None:
        """Take the current stream as the caller's. Call this before each backward."""
        self._caller = current_stream(self._device)
        self._writers: set[torch.Stream] = set()

    def note_writer(self) -> None:
        """Note that the current stream has written a gradient."""
        if (stream := current_stream(self._device)) is not None and stream != self._caller:
            self._writers.add(stream)

    @contextlib.contextmanager
    def entered(self, *, wait: bool = True) -> Iterator[None]:
        """In a hook, run the block on this stream, after the gradients so far. With `wait`, the hook's stream follows.

        Outside backward there is nothing to do, because autograd ends by waiting for every stream.
        """
        self.note_writer()
        if self._caller is None or not self._writers or not torch_private.in_backward():
            yield
            return
        caller, hooked = self._caller, torch.accelerator.current_stream(self._device.index)
        for writer in self._writers:
            caller.wait_stream(writer)
        with on_stream(caller):
            yield
        if wait and hooked != caller:
            hooked.wait_stream(caller)


class StreamOrder:
    """Puts work in the host's order, on whichever streams it runs: each waits for the one that came before."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._latest = current_stream(device)
        self.has_switched = False

    def join(self) -> torch.Stream | None:
        """Have the current stream wait for the last that joined, and return it."""
        stream = current_stream(self._device)
        # A capture may not wait for work outside it, and is begun with the device idle.
        if stream != self._latest and not torch.cuda.is_current_stream_capturing():
            assert stream is not None and self._latest is not None
            stream.wait_stream(self._latest)
            self._latest, self.has_switched = stream, True
        return stream

    @contextlib.contextmanager
    def resuming(self, earlier: torch.Stream | None) -> Iterator[None]:
        """Finish some work on the stream that began it, which owns its buffers. The current stream then waits."""
        if (stream := self.join()) == earlier:
            yield
            return
        assert stream is not None and earlier is not None
        with on_stream(earlier):
            yield
        stream.wait_stream(earlier)


@contextlib.contextmanager
def on_stream(stream: torch.Stream | None) -> Iterator[None]:
    """A context in which this stream is the current one. On the CPU there is none."""
    if stream is None:
        yield
        return
    before = torch.accelerator.current_stream(stream.device_index)
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)
