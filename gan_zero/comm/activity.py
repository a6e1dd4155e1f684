"""What the training code is doing, as far as another thread can tell."""

import sys
import threading
import traceback
from collections.abc import Mapping
from types import FrameType
from typing import Any

import torch.distributed as dist

from gan_zero import torch_private
from gan_zero.comm import backends


class Activity:
    def __init__(self) -> None:
        self.thread = threading.get_ident()  # The latest to have made a collective call.
        self._earlier_error = getattr(sys, "last_value", None)  # As a notebook has, from any cell that failed.

    def fatal_error(self) -> BaseException | None:
        """The one whose traceback the process is ending with."""
        error = getattr(sys, "last_value", None)
        return None if error is self._earlier_error else error

    def error_in_flight(self) -> BaseException | None:
        """The one whose `except` or `finally` block is running. That alone does not show that the rank has failed."""
        error: Any = sys._current_exceptions().get(self.thread)  # noqa: SLF001
        error = error[1] if isinstance(error, tuple) else error  # A tuple before Python 3.12.
        if isinstance(error, SystemExit):
            return (error.__context__ or error) if error.code else None
        return None if isinstance(error, GeneratorExit) else error

    def has_ended(self) -> bool:
        """Whether the script is over. Its process may stay, to wait for a thread or for NCCL's other ranks."""
        if self.fatal_error() is not None and not threading.main_thread().is_alive():
            return True
        for frame in self._frames():
            place = frame.f_globals.get("__name__"), frame.f_code.co_name
            if place == ("threading", "_shutdown"):
                return True
            if place == (dist.destroy_process_group.__module__, "destroy_process_group"):
                return frame.f_locals.get("group") in (None, dist.group.WORLD)
        return False

    def _frames(self) -> list[FrameType]:
        """The innermost first."""
        frame = sys._current_frames().get(self.thread)  # noqa: SLF001
        return [] if frame is None else [each for each, _ in traceback.walk_stack(frame)]


def count_collectives() -> dict[str, int]:
    """How many this rank has entered in each of its process groups, under names that all members share."""
    return {name: torch_private.count_collectives(backend) for name, backend in backends.watched().items()}


def ahead_of(counts: Mapping[str, int]) -> list[Any]:
    """The backends on which this rank is in a collective that a rank with these `counts` has not entered."""
    ahead = {
        name: backend
        for name, backend in backends.watched().items()
        if name in counts and torch_private.count_collectives(backend) > counts[name]
    }
    # Gloo also counts sends and receives, of which healthy ranks make different numbers.
    unfinished = torch_private.groups_with_unfinished_gloo_collectives() if ahead else set()
    return [each for name, each in ahead.items() if backends.is_nccl(each) or name.rpartition("/")[0] in unfinished]


def has_other_threads() -> bool:
    """Any that the interpreter would wait for, such as that of a background save."""
    return any(not thread.daemon and thread is not threading.main_thread() for thread in threading.enumerate())
