"""Passing the players' metrics to the trainer's loggers, and gan_zero's spans to its profiler."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from gan_zero.activity import OpenRange
from gan_zero.frameworks.lightning import private
from gan_zero.frameworks.lightning.namespace import lightning


def log_metrics(trainer: Any, metrics: Mapping[str, Tensor]) -> None:
    """Log these values for the current training step."""
    if not trainer.barebones:
        for name, value in metrics.items():
            private.log_for_step(trainer, name, value)


def ranges_of(trainer: Any) -> OpenRange | None:
    """Return what opens a range in the trainer's profiler, unless it has none, or torch's, which sees them anyway."""
    profiler, profilers = trainer.profiler, lightning(trainer, "profilers")
    if type(profiler) is profilers.PassThroughProfiler or isinstance(profiler, profilers.PyTorchProfiler):
        return None
    # That one follows a single thread, and stops recording a range for good when another starts inside it.
    uses_cprofile = isinstance(profiler, profilers.AdvancedProfiler)
    thread, open_names = threading.current_thread(), []

    @contextlib.contextmanager
    def open_range(name: str) -> Iterator[None]:
        if name in open_names or (uses_cprofile and threading.current_thread() is not thread):
            yield
            return
        open_names.append(name)
        try:
            with profiler.profile(name):
                yield
        finally:
            open_names.remove(name)
            if uses_cprofile and open_names:
                profiler.start(open_names[-1])

    return open_range
