"""Guessing which backward is a player's last before its update, in a loop that does not say."""

import dataclasses
from collections.abc import Mapping
from typing import Any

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
