"""`memory_report`: which rank holds what."""

import os
import types
from typing import Any

from torch import nn

from gan_zero.memory.accounting import NO_PLAYER, count_state
from gan_zero.memory.measurements import Measurements, RankMeasurements
from gan_zero.memory.peaks import peaks_of
from gan_zero.memory.table import format_report
from gan_zero.reports.common import (
    SHOWN_SETTINGS,
    Exchange,
    find_run,
    needing_matplotlib,
    save_figure,
    shard_size_of,
)
from gan_zero.zero.state import ShardedState


class MemoryReport(Measurements):
    """The bytes of model state on every rank. `print` it, `save` it as a picture, or ask it for numbers."""

    __module__ = "gan_zero.memory"  # The public path, for pickles.

    def save(self, path: str | os.PathLike[str]) -> None:
        """Draw which rank holds what, as .png, .svg or .pdf. Call it on one rank."""
        with needing_matplotlib():
            from gan_zero.memory.picture import draw
        save_figure(draw(self), path)

    def __repr__(self) -> str:
        return format_report(self)

    def __getstate__(self) -> dict[str, Any]:
        """Return the fields as plain data, so that a pickle names none of our private classes."""
        ranks = [vars(rank) | {"counts": {tuple(key): n for key, n in rank.counts.items()}} for rank in self._ranks]
        settings = {name: getattr(self._settings, name) for name in SHOWN_SETTINGS}
        return vars(self) | {
            "_ranks": tuple(types.SimpleNamespace(**rank) for rank in ranks),
            "_settings": types.SimpleNamespace(**settings),
        }


def memory_report(module: nn.Module) -> MemoryReport:
    """Return the measured bytes of model state by rank, player and kind, and each phase's peak. Collective.

    Every rank gets the whole report. Peaks and gradients come from the first two runs of each phase, and from the two
    after each earlier report.

    Args:
        module: A module that `GANZeroStrategy` or `GANZero` trains, or any part of it.
    """
    state, exchange = find_run(module, "memory_report", " For figures ahead of a run, use `gan-zero plan`.")
    report = collect_report(state, exchange)
    peaks_of(state).measure_again()
    return report


def collect_report(state: ShardedState, exchange: Exchange) -> MemoryReport:
    """Build the report. Collective."""
    state.weights.finish_gathers()
    counts, peaks = count_state(state), peaks_of(state)
    at_once = {
        place: max(
            sum(count for account, count in counts.items() if (account.place, account.kind) == (place, "gradients")),
            peaks.gradients_at_once.get(place, 0),
        )
        for place in ("device", "host")
    }
    for account, count in peaks.gradients.items():
        counts[account] = max(count, counts.get(account, 0))
    # Equal values travel once. Most ranks hold the same, so the peaks, which differ, go apart.
    held, highest = exchange((counts, at_once)), exchange(dict(peaks.bytes))
    ranks = tuple(RankMeasurements(each[0], each[1], peak) for each, peak in zip(held, highest, strict=True))
    unowned = [NO_PLAYER] if any(account.player == NO_PLAYER for rank in ranks for account in rank.counts) else []
    waiting = tuple(name for name in state.players if name not in peaks.stepped)
    on_gpu, shard_size = state.device.type == "cuda", shard_size_of(state)
    state.observer.note_pause()
    return MemoryReport((*state.players, *unowned), ranks, state.settings, on_gpu, waiting, shard_size)
