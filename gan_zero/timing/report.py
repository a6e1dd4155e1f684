"""`time_report`: where each rank's time goes."""

import collections
import os
import types
from typing import Any

from torch import nn

from gan_zero.comm.hybrid import this_node
from gan_zero.reports.common import SHOWN_SETTINGS, Exchange, find_run, needing_matplotlib, save_figure, shard_size_of
from gan_zero.timing import diagnosis
from gan_zero.timing.measurements import Measurements, PhaseTimes, summarize
from gan_zero.timing.table import format_report
from gan_zero.timing.timeline import Timeline
from gan_zero.zero.state import ShardedState


class TimeReport(Measurements):
    """The time of each phase on every rank. `print` it, `save` it as a picture, or ask it for numbers."""

    __module__ = "gan_zero.timing"  # The public path, for pickles.

    @property
    def slow_ranks(self) -> list[int]:
        """The ranks that hold the others up."""
        return diagnosis.slow_ranks(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Draw where each rank's time goes, as .png, .svg or .pdf. Call it on one rank."""
        with needing_matplotlib():
            from gan_zero.timing.picture import draw
        save_figure(draw(self), path)

    def __repr__(self) -> str:
        return format_report(self)

    def __getstate__(self) -> dict[str, Any]:
        """Return the fields as plain data, so that a pickle names none of our private classes."""
        plain = {phase: tuple(types.SimpleNamespace(**vars(t)) for t in times) for phase, times in self._times.items()}
        return vars(self) | {"_times": plain}


def time_report(module: nn.Module) -> TimeReport:
    """Return each rank's time in the forward, backward and step of each phase, and in waiting for others. Collective.

    Every rank gets the whole report. It describes the latest runs that the device has finished, and does not wait for
    any others.

    Args:
        module: A module that `GANZeroStrategy` or `GANZero` trains, or any part of it.
    """
    return collect_report(*find_run(module, "time_report"))


def collect_report(state: ShardedState, exchange: Exchange) -> TimeReport:
    """Build the report. Collective."""
    timeline = state.observer.find(Timeline)
    mine = {phase: summarize(history) for phase, history in timeline.histories().items()}
    ranks, counts, nodes = zip(*exchange((mine, collections.Counter(timeline.recent), this_node())), strict=True)
    phases = dict.fromkeys(phase for rank in ranks for phase in rank)
    times = {phase: tuple(rank.get(phase, PhaseTimes()) for rank in ranks) for phase in phases}
    frequencies = {phase: counts[0][phase] / (counts[0].total() or 1) for phase in phases}
    settings = types.SimpleNamespace(**{name: getattr(state.settings, name) for name in SHOWN_SETTINGS})
    state.observer.note_pause()
    return TimeReport(times, frequencies, settings, shard_size_of(state), len(set(nodes)), len(ranks))
