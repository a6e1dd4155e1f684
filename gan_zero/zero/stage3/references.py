"""Stage 3: weights that were read outside their module's forward.

The reader may keep the tensor, as a state dict does, or edit it. So the weight stays whole and follows the updates,
until the ranks have checked that none of them holds it any more.
"""

import re
from collections.abc import Sequence
from typing import cast

from torch import Tensor

from gan_zero.comm.group import Group
from gan_zero.zero.stage3.gather import GatheredWeights
from gan_zero.zero.stage3.shard import Shard, State
from gan_zero.zero.weights.drift import differing, drifted


class References:
    """The shards that are in the state `REFERENCED`."""

    def __init__(self, shards: Sequence[Shard], gathered: GatheredWeights, group: Group) -> None:
        self._all, self._gathered, self._group = shards, gathered, group
        self.shards: set[Shard] = set()
        # Those that a forward or backward has added since the last check, without telling the other ranks.
        self.unannounced: set[Shard] = set()
        self.unannounced_elements = 0
        self._held_at_last_check = 0

    @property
    def has_grown(self) -> bool:
        """Whether another check is worth its cost. One for each entry of a state dict would take quadratic time."""
        return len(self.shards) >= self._held_at_last_check + self._held_at_last_check // 8

    def add(self, shard: Shard, *, announced: bool = True) -> None:
        """Put a shard whose whole values are here into the state."""
        if shard in self.shards:
            return
        self.shards.add(shard)
        shard.states.append(State.REFERENCED)
        if not announced:
            self.unannounced.add(shard)
            self.unannounced_elements += shard.stub.numel()

    def discard(self, shard: Shard) -> None:
        """Take a shard out of the state, if it is in it."""
        if shard in self.shards:
            self.shards.remove(shard)
            shard.states.remove(State.REFERENCED)
            self._held_at_last_check = min(self._held_at_last_check, len(self.shards))
        if shard in self.unannounced:
            self.unannounced.remove(shard)
            self.unannounced_elements -= shard.stub.numel()

    def check(self, what: str) -> tuple[set[Shard], list[Shard]]:
        """Return the shards that some rank still holds, and those that some rank may have edited. Collective."""
        count = len(self._all)
        bits = [shard.index for shard in self.shards if shard.is_unsharded or shard.has_aliases]
        bits += [count + shard.index for shard in self.shards if not shard.is_pinned and shard.may_be_edited]
        union = self._group.agree(what, sum(1 << bit for bit in bits))
        bits = [match.start() for match in re.finditer("1", f"{union:b}"[::-1])]
        held = {self._all[bit] for bit in bits if bit < count}
        self._held_at_last_check, self.unannounced, self.unannounced_elements = len(held), set(), 0
        return held, [self._all[bit - count] for bit in bits if bit >= count]

    def compare(self, edited: Sequence[Shard]) -> list[Shard]:
        """Return those of these whose values differ by rank, as those of a running codebook do. Collective."""
        if self._group.agree("comparing edited weights", any(shard not in self._gathered.held for shard in edited)):
            raise drifted(edited[0].name)  # Some rank has not even read it.
        self._gathered.wait(edited)
        for shard in edited:
            self.add(shard)
            shard.mark_unedited()
        differs = differing(self._group, [cast(Tensor, shard.whole) for shard in edited], "comparing edited weights")
        return [shard for shard, flag in zip(edited, differs, strict=True) if flag]
