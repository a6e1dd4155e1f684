"""Which backward is a player's last before its update. In a loop that does not say, that is a guess."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

from gan_zero.zero.gradients.bare_backward import Backward
from gan_zero.zero.gradients.no_sync import NoSync
from gan_zero.zero.layout import Bucket, Slot, mask_of

_REMEMBERED = 2


@dataclasses.dataclass
class BackwardCount:
    """How many backwards a player has had since its last update, and before each of its latest ones.

    A guess that comes too early costs traffic, and splits a sum in two, which rounds differently. So it goes by the
    longer of the latest runs, and a checkpoint holds it.
    """

    since_update: int = 0
    per_update: list[int] = dataclasses.field(default_factory=list)

    @property
    def expects_update(self) -> bool:
        """Whether the update is likely to follow the next backward."""
        return bool(self.per_update) and self.since_update + 1 >= max(self.per_update)

    def note_update(self) -> None:
        if self.since_update:
            self.per_update, self.since_update = [*self.per_update, self.since_update][-_REMEMBERED:], 0

    def saved(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def restore(self, saved: Mapping[str, Any]) -> None:
        self.since_update, self.per_update = saved.get("since_update", 0), list(saved.get("per_update", ()))


class DueGradients:
    """Finds the gradients in these buckets that a backward completes, which may be sent while it runs."""

    def __init__(self, buckets: list[Bucket]) -> None:
        self.counts: dict[str, BackwardCount] = collections.defaultdict(BackwardCount)  # By player.
        slots: dict[str, list[Slot]] = collections.defaultdict(list)
        for slot in (slot for bucket in buckets for slot in bucket.slots):
            if slot.player is not None:
                slots[slot.player].append(slot)
        # The mask and the slots of each player that has several buckets. One alone fills only as backward ends.
        self.players: dict[str, tuple[int, list[Slot]]] = {}
        for player, each in slots.items():
            mask = mask_of(each)
            if sum(bool(bucket.mask & mask) for bucket in buckets) > 1:
                self.players[player] = mask, each

    def find(self, backward: Backward, is_last: bool | None, no_sync: NoSync) -> tuple[int, list[BackwardCount]]:
        """Return the mask of the gradients that are complete after a backward, and the counts that guessed at it."""
        if is_last is False or not self.players:
            return 0, []
        due, guessed, blocked = 0, [], no_sync.blocked
        for player, (mask, slots) in self.players.items():
            is_idle = bool(backward.players) and player not in backward.players
            if is_idle or not any(slot.param.requires_grad for slot in slots if not slot.bit & blocked):
                continue
            if is_last is None:
                guessed.append(self.counts[player])
            if is_last or guessed[-1].expects_update:
                due |= mask
        return 0 if backward.is_bare else due & ~blocked, guessed

    def note_update(self, player: str | None) -> None:
        if player in self.players:
            self.counts[player].note_update()

    def forget_backwards(self) -> None:
        """Stop counting the backwards whose gradients are discarded. Only some ranks may have finished the last."""
        for count in self.counts.values():
            count.since_update = 0
