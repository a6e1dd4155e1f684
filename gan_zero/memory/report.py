"""`memory_report`: which rank holds what."""

import collections
import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from gan_zero.memory.table import format_report
from gan_zero.ranks import Ranks
from gan_zero.zero import registry
from gan_zero.zero.settings import Settings
from gan_zero.zero.usage.census import KINDS, NO_PLAYER, Account, count_state

if TYPE_CHECKING:
    from gan_zero.zero.core import GANZero


@dataclasses.dataclass(frozen=True)
class _Rank:
    counts: dict[Account, int]
    gradients_at_once: dict[str, int]
    peaks: dict[str, int]


@dataclasses.dataclass(frozen=True, repr=False)
class MemoryReport:
    """The bytes of model state on every rank. `print` it, `save` it as a picture, or ask it for numbers."""

    players: tuple[str, ...]  # With "no player" last, if there are weights or buffers outside the optimizers.
    _ranks: tuple[_Rank, ...]
    _settings: Settings
    _on_gpu: bool
    _waiting: tuple[str, ...]  # Players that have not stepped yet.

    @property
    def world_size(self) -> int:
        return len(self._ranks)

    @property
    def peaks(self) -> dict[str, list[int]]:
        """For each phase that has run, each rank's peak of allocated bytes, activations included."""
        phases = dict.fromkeys(phase for rank in self._ranks for phase in rank.peaks)
        return {phase: [rank.peaks.get(phase, 0) for rank in self._ranks] for phase in phases}

    def bytes(self, *, player: str | None = None, kind: str | None = None, place: str = "device") -> list[int]:
        """Each rank's bytes, of one player and kind or of all.

        Gradients are counted at their most. Over all players, that is the most that were held at the same time.

        Args:
            kind: "weights", "gradients", "optimizer" (with any master weights), "ema" or "buffers".
            place: "device", or "host" for what is offloaded.
        """
        _require("player", player, [None, *self.players])
        _require("kind", kind, [None, *KINDS])
        _require("place", place, ["device", "host"])
        totals = []
        for rank in self._ranks:
            by_kind: collections.Counter[str] = collections.Counter()
            for account, count in rank.counts.items():
                if account.place == place and player in (None, account.player):
                    by_kind[account.kind] += count
            if player is None:
                by_kind["gradients"] = rank.gradients_at_once.get(place, 0)
            totals.append(by_kind.total() if kind is None else by_kind[kind])
        return totals

    def save(self, path: str | os.PathLike[str]) -> None:
        """Draw which rank holds what, as .png, .svg or .pdf. Call it on one rank."""
        try:
            from gan_zero.memory.picture import draw
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError("Drawing the report needs matplotlib. Run `pip install matplotlib`.") from error
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        draw(self).savefig(path, dpi=110)

    def __repr__(self) -> str:
        return format_report(self)


def memory_report(module: nn.Module) -> MemoryReport:
    """Collective: the measured bytes of model state by rank, player and kind, and each phase's peak.

    Every rank gets the whole report. Peaks and gradients come from the first two runs of each phase, and from the two
    after each earlier report.

    Args:
        module: A module that `GANZeroStrategy` or `GANZero` trains, or any part of it.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"`memory_report` takes the module that is being trained, not a {type(module).__name__}.")
    what = "gan_zero.memory_report(module)"
    if (zero := registry.find(module)) is None:
        raise ValueError(
            "Nothing shards this module. Call `memory_report` during `fit` under `GANZeroStrategy`, or after building "
            "a `GANZero` on the module. For figures ahead of a run, use `gan-zero plan`."
        )
    report = collect_report(zero, lambda mine: Ranks(zero._settings.collective_timeout).meet(what, mine))
    zero._peaks.measure_again()
    return report


def collect_report(zero: "GANZero", exchange: Callable[[Any], list[Any]]) -> MemoryReport:
    counts, peaks = count_state(zero), zero._peaks
    at_once = {
        place: max(
            sum(count for account, count in counts.items() if (account.place, account.kind) == (place, "gradients")),
            peaks.gradients_at_once.get(place, 0),
        )
        for place in ("device", "host")
    }
    for account, count in peaks.gradients.items():
        counts[account] = max(count, counts.get(account, 0))
    found = exchange([[[*account, count] for account, count in counts.items()], at_once, peaks.bytes])
    ranks = tuple(_Rank({Account(*row[:3]): row[3] for row in rows}, held, dict(tops)) for rows, held, tops in found)
    unowned = [NO_PLAYER] if any(account.player == NO_PLAYER for rank in ranks for account in rank.counts) else []
    waiting = tuple(name for name in zero._players if name not in peaks.stepped)
    return MemoryReport((*zero._players, *unowned), ranks, zero._settings, zero._device.type == "cuda", waiting)


def _require(name: str, value: str | None, allowed: Sequence[str | None]) -> None:
    if value not in allowed:
        raise ValueError(f"There is no {name} {value!r}. Use one of: {', '.join(filter(None, allowed))}.")
