"""Getting a rank out of collectives that will never end.

Aborting NCCL's communicator frees the GPU, but leaves arbitrary numbers in the results. So the main thread is
signalled first: it raises as soon as its wait returns, before it can use them.
"""

import contextlib
import datetime
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from gan_zero import torch_private
from gan_zero.comm import threads
from gan_zero.comm.errors import CollectiveError

_UNUSED_TAG = 2**31 - 7


class Interruption:
    _requested: "Interruption | None" = None  # Each process group has one, and all share the signal.

    def __init__(self, explain: Callable[[], str]) -> None:
        """`explain` gives the error's message. It runs on the main thread, and may take its time."""
        self._explain = explain
        self._signal = signal.SIGRTMAX - 7  # No launcher or scheduler sends this one.
        self.is_noticed = threading.Event()  # Set once the training code has been given an error, by anyone.
        if threading.current_thread() is threading.main_thread():
            signal.signal(self._signal, self._raise)

    def request(self) -> bool:
        """From another thread. False if the main thread can't be told, and then nothing is aborted."""
        if not self.is_noticed.is_set() and (main := threading.main_thread()).is_alive():
            if signal.getsignal(self._signal) != self._raise:
                return False
            assert main.ident is not None
            if (other := Interruption._requested) is not None and not other.is_noticed.is_set():
                self.is_noticed = other.is_noticed
            Interruption._requested = self
            signal.pthread_kill(main.ident, self._signal)
        else:
            self.is_noticed.set()
        abort_communicators()
        return True

    @classmethod
    def _raise(cls, number: int, frame: FrameType | None) -> None:
        if (requested := cls._requested) is not None and not requested.is_noticed.is_set():
            requested.is_noticed.set()
            raise CollectiveError(requested._explain())  # noqa: SLF001


def abort_communicators() -> None:
    """All of this process's, as the GPU may wait in any. An abort may block, so each has a thread."""
    for group in torch_private.process_groups():
        if torch_private.backend_name(group) == "nccl":
            threads.start(_abort, group)


def _abort(group: dist.ProcessGroup) -> None:
    with contextlib.suppress(RuntimeError):
        group.abort()


def hang_up(gloo: Any) -> None:
    """Make all of a group's collectives raise. Gloo can't abort, but closes every connection if a receive times out.

    A receive from a rank that has already hung up fails at once and closes nothing, so each rank is tried.
    """
    for peer in set(range(gloo.size())) - {gloo.rank()}:
        with contextlib.suppress(RuntimeError):
            gloo.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(datetime.timedelta(milliseconds=1))
