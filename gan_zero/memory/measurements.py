"""What a memory report knows."""

import collections
import dataclasses

from gan_zero.memory.accounting import KINDS, Account
from gan_zero.reports.common import require_one_of
from gan_zero.zero.settings import Settings


@dataclasses.dataclass(frozen=True)
class RankMeasurements:
    """One rank's bytes: of model state by account, of gradients by place, and at the peak of each phase."""

    counts: dict[Account, int]
    gradients_at_once: dict[str, int]
    peaks: dict[str, int]


@dataclasses.dataclass(frozen=True, repr=False)
class Measurements:
    """The bytes of model state on every rank."""

    players: tuple[str, ...]  # With "no player" last, if there are weights or buffers outside the optimizers.
    _ranks: tuple[RankMeasurements, ...]
    _settings: Settings
    _on_gpu: bool
    _waiting: tuple[str, ...]  # Players that have not stepped yet.
    _shard_size: int | None = None  # If the state is replicated across runs of this many ranks.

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
        require_one_of("player", player, [None, *self.players])
        require_one_of("kind", kind, [None, *KINDS])
        require_one_of("place", place, ["device", "host"])
        totals = []
        for rank in self._ranks:
            by_kind: collections.Counter[str] = collections.Counter()
            for (its_place, its_player, its_kind), count in rank.counts.items():
                if its_place == place and player in (None, its_player):
                    by_kind[its_kind] += count
            if player is None:
                by_kind["gradients"] = rank.gradients_at_once.get(place, 0)
            totals.append(by_kind.total() if kind is None else by_kind[kind])
        return totals
