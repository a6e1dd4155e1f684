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

from gan_zero.comm.errors import CollectiveError

_UNUSED_TAG = 2**31 - 7


class Interruption:
    def __init__(self, explain: Callable[[], str]) -> None:
        """`explain` gives the error's message. It runs on the main thread, and may take its time."""
        self._explain = explain
        self._signal = signal.SIGRTMAX - 7  # No launcher or scheduler sends this one.
        self._is_requested = False
        self.is_noticed = threading.Event()  # Set once the training code has been given an error, by anyone.
        if threading.current_thread() is threading.main_thread():
            signal.signal(self._signal, self._raise)

    def request(self) -> bool:
        """From another thread. False if the main thread can't be told, and then nothing is aborted."""
        if not self.is_noticed.is_set() and (main := threading.main_thread()).is_alive():
            if signal.getsignal(self._signal) != self._raise:
                return False
            assert main.ident is not None
            self._is_requested = True
            signal.pthread_kill(main.ident, self._signal)
        else:
            self.is_noticed.set()
        # An abort may itself block, as on a communicator that is still connecting.
        threading.Thread(target=abort_communicator, name="gan_zero abort", daemon=True).start()
        return True

    def _raise(self, number: int, frame: FrameType | None) -> None:
        if self._is_requested and not self.is_noticed.is_set():
            self.is_noticed.set()
            raise CollectiveError(self._explain())


def abort_communicator() -> None:
    if (world := dist.group.WORLD) is not None:
        with contextlib.suppress(RuntimeError):
            world.abort()


def hang_up(gloo: Any) -> None:
    """Make all of a group's collectives raise. Gloo can't abort, but closes every connection if a receive times out.

    A receive from a rank that has already hung up fails at once and closes nothing, so each rank is tried.
    """
    if gloo is None:
        return
    for peer in set(range(gloo.size())) - {gloo.rank()}:
        with contextlib.suppress(RuntimeError):
            gloo.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(datetime.timedelta(milliseconds=1))
