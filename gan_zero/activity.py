"""Marking what this rank is doing, for `time_report` and for profilers.

Code that may wait for other ranks runs in `waiting`, wherever the collective was started. So a gather that one phase
starts and the next one needs costs the first its bytes, and the second its wait.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Literal

import torch

from gan_zero import torch_private

FORWARD, BACKWARD, STEP = "forward", "backward", "step"
Wait = Literal["gather", "reduce", "broadcast", "all_to_all", "agree"]
Replay = Callable[[], None]
OpenRange = Callable[[str], contextlib.AbstractContextManager[Any]]


class Stopwatch:
    """Charges each moment to one account: a kind of work, or of `Wait`. This one measures nothing."""

    def switch(self, account: Hashable) -> Hashable:
        """Charge the time from now on to this account, and return the one that was charged so far."""
        return account

    def count_sent(self, count: float) -> None:
        """Count bytes that this rank sends."""

    def capturing(self, replay: Replay) -> contextlib.AbstractContextManager[Replay]:
        """Return a context for the inside of a CUDA graph's capture. It yields a `replay` that is timed."""
        return contextlib.nullcontext(replay)


class _Current:
    """What listens in this process. It is not thread-local, as autograd runs a GPU's hooks on a thread of its own."""

    stopwatch = Stopwatch()  # That of the `GANZero` that trained last.
    open_range: OpenRange | None = None  # That of a framework's profiler.


current = _Current()


class Span:
    """A context that profilers show as `gan_zero.NAME`, and whose time goes to `account`. Either may be `None`."""

    __slots__ = ("_account", "_before", "_name", "_ranges", "_stopwatch")

    def __init__(self, name: str | None, account: Hashable = None) -> None:
        self._name, self._account = name, account
        self._ranges: contextlib.ExitStack | None = None

    def __enter__(self) -> None:
        if self._name is not None and (current.open_range is not None or torch_private.is_profiling()):
            self._ranges = _open_ranges(f"gan_zero.{self._name}")
        if self._account is not None:
            self._stopwatch = current.stopwatch
            self._before = self._stopwatch.switch(self._account)

    def __exit__(self, *error: object) -> None:
        if self._account is not None:
            self._stopwatch.switch(self._before)
        if self._ranges is not None:
            self._ranges.close()


def waiting(wait: Wait) -> Span:
    """Return a context in which the host, or the current stream, waits for other ranks."""
    return Span(f"{wait}.wait", wait)


def sending(wait: Wait, count: float) -> Span:
    """Count the bytes that this rank sends in a collective, and return a context in which to start it."""
    current.stopwatch.count_sent(count)
    return Span(wait)


@contextlib.contextmanager
def also_shown_by(open_range: OpenRange | None) -> Iterator[None]:
    """Within this context, show each span in another profiler than torch's too."""
    before, current.open_range = current.open_range, open_range
    try:
        yield
    finally:
        current.open_range = before


def _open_ranges(name: str) -> contextlib.ExitStack:
    with contextlib.ExitStack() as ranges:
        if current.open_range is not None:
            ranges.enter_context(current.open_range(name))
        if torch_private.is_profiling():
            ranges.enter_context(torch.profiler.record_function(name))
        return ranges.pop_all()
