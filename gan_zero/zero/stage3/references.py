"""Stage 3: weights that were read outside their module's forward.

The reader may keep the tensor, as a state dict does, or edit it. So the weight stays whole and follows the updates,
until the ranks have checked that none of them holds it any more. What one rank reads alone and still holds at the next
agreement, all ranks then gather, so that they go on making the same gathers.
"""

import re
from collections.abc import Sequence
from typing import cast

from torch import Tensor

from gan_zero.comm.group import Group
from gan_zero.zero.stage3.gather import GatheredWeights
from gan_zero.zero.stage3.shard import Shard, State
from gan_zero.zero.weights.checksum import checksums
from gan_zero.zero.weights.drift import differing


class References:
    """The shards that are in the state `REFERENCED`."""

    def __init__(self, shards: Sequence[Shard], gathered: GatheredWeights, group: Group) -> None:
        self._all, self._gathered, self._group = shards, gathered, group
        self.shards: set[Shard] = set()
        # Those that a forward or backward has added since the last check, without telling the other ranks.
        self.unannounced: set[Shard] = set()
        self.unannounced_elements = 0
        self._held_at_last_check = 0
        self._checksums: dict[Shard, Tensor] = {}  # Of what this rank has read alone, to tell whether it has edited it.

    @property
    def has_grown(self) -> bool:
        """Whether another check is worth its cost. One for each entry of a state dict would take quadratic time."""
        return len(self.shards) >= self._held_at_last_check + self._held_at_last_check // 8

    def add(self, shard: Shard, *, announced: bool = True) -> None:
        """Put a shard whose whole values are here into the state."""
        if shard in self.shards:
            return
        self.shards.add(shard)
        shard.enter(State.REFERENCED)
        self._gathered.note(shard.index)
        if not announced:
            self.unannounced.add(shard)
            self.unannounced_elements += shard.stub.numel()

    def discard(self, shard: Shard) -> None:
        """Take a shard out of the state, if it is in it."""
        if shard in self.shards:
            self.shards.remove(shard)
            shard.leave(State.REFERENCED)
            self._gathered.note(shard.index)
            self._checksums.pop(shard, None)
            self._held_at_last_check = min(self._held_at_last_check, len(self.shards))
        if shard in self.unannounced:
            self.unannounced.remove(shard)
            self.unannounced_elements -= shard.stub.numel()

    def record_checksum(self, shard: Shard) -> None:
        """Remember the values that this rank has just gathered alone."""
        self._checksums[shard] = _checksum(shard)

    def unused(self) -> list[Shard]:
        """Return the shards that this rank has read alone or in a pass, and neither holds nor has edited."""

        def is_unedited(shard: Shard) -> bool:
            if shard in self._checksums:
                return _checksum(shard).equal(self._checksums[shard])
            return shard in self.unannounced and not shard.may_be_edited

        found = [shard for shard in self.shards if not (shard.is_unsharded or shard.has_aliases) and is_unedited(shard)]
        self._note_check(len(self.shards) - len(found))
        return found

    def share(self) -> None:
        """Put the shards that are in the state on any rank into it on every rank. Collective."""
        what = "sharing the weights that some ranks have read"
        anywhere = self._group.select(what, self._all, self.shards.__contains__, on="any")
        missing = {shard for shard in anywhere if shard not in self._gathered.held}
        self._gathered.complete(self._group.select(what, anywhere, missing.__contains__, on="any"))
        for shard in anywhere:
            if shard in missing:
                shard.mark_unedited()
            self.add(shard)
        self._checksums.clear()
        self._note_check(len(anywhere))

    def check(self, what: str, priority: int | None) -> tuple[set[Shard], list[Shard]] | None:
        """Return the shards that some rank still holds, and those that some rank may have edited. Collective.

        With a `priority` of `try_agree`, returns `None` if the other ranks make no such call.
        """
        count = len(self._all)
        bits = [shard.index for shard in self.shards if shard.is_unsharded or shard.has_aliases]
        bits += [count + shard.index for shard in self.shards if not shard.is_pinned and shard.may_be_edited]
        mask = sum(1 << bit for bit in bits)
        union = (
            self._group.agree(what, mask) if priority is None else self._group.try_agree(what, mask, priority=priority)
        )
        if union is None:
            return None
        bits = [match.start() for match in re.finditer("1", f"{union:b}"[::-1])]
        held = {self._all[bit] for bit in bits if bit < count}
        self._note_check(len(held))
        self._checksums.clear()
        # The agreement may have reconciled the ranks, which releases what has proved to be unedited.
        return held, [shard for bit in bits if bit >= count and (shard := self._all[bit - count]) in self.shards]

    def compare(self, edited: Sequence[Shard]) -> list[Shard]:
        """Return those of these whose values differ by rank, as those of a running codebook do. Collective."""
        self._gathered.wait(edited)
        for shard in edited:
            shard.mark_unedited()
        differs = differing(self._group, [cast(Tensor, shard.whole) for shard in edited], "comparing edited weights")
        return [shard for shard, flag in zip(edited, differs, strict=True) if flag]

    def _note_check(self, held: int) -> None:
        self._held_at_last_check, self.unannounced, self.unannounced_elements = held, set(), 0


def _checksum(shard: Shard) -> Tensor:
    return checksums([cast(Tensor, shard.whole)], shard.stub.device)
