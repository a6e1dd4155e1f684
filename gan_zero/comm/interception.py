"""Running something before each collective of the user's own."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from gan_zero.comm.group import Group
from gan_zero.patching import patched

_COLLECTIVES = ("allgather", "allreduce", "barrier", "broadcast", "gather", "reduce", "scatter")


@contextlib.contextmanager
def before_collectives(group: Group, callback: Callable[[], None]) -> Iterator[None]:
    """A context in which this thread calls `callback` before it enters a collective of all of the group's ranks.

    Torch has no hook for the user's own collectives, so the methods of its `ProcessGroup` are patched.
    """
    if group.size == 1:
        yield
        return
    thread, watched = threading.current_thread(), group.process_group

    def preceded(collective: Callable[..., Any]) -> Callable[..., Any]:
        def method(ranks: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            if threading.current_thread() is thread and ranks is watched:
                callback()
            return collective(ranks, *args, **kwargs)

        return method

    with patched(dist.ProcessGroup, **{name: preceded(getattr(dist.ProcessGroup, name)) for name in _COLLECTIVES}):
        yield
