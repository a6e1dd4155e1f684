"""Stage 3: a loop over the weights outside any forward, such as a hand-written moving average, is served in runs.

Each read would otherwise take an agreement, a gather and a comparison of edits. Such a loop goes through the parameters
in the order in which they were sharded, and through several networks side by side.
"""

import collections
from collections.abc import Sequence

from gan_zero.zero.stage3.shard import SHARD, Shard

_SHORTEST_RUN = 2**20  # Elements.
_NETWORKS = 4  # How many a loop may go through side by side.


class ReadAhead:
    """The weights that all ranks have gathered along with an earlier read. Reading one needs no message."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._all = shards
        self.unread: set[Shard] = set()
        self._latest: collections.deque[Shard] = collections.deque(maxlen=_NETWORKS)

    def note_read(self, shard: Shard) -> None:
        """Record a read."""
        self.unread.discard(shard)
        self._latest.append(shard)

    def extend(self, shard: Shard, window: int) -> list[Shard]:
        """Return the run of weights that follows this one, if reading it goes on with a loop. They become `unread`."""
        room = max(window, _SHORTEST_RUN) if window else 0
        if self._neighbour(shard, -1) not in self._latest or _elements(list(self.unread)) > _NETWORKS * room:
            return []
        run = [shard]
        room -= shard.stub.numel()
        while (following := self._neighbour(run[-1], 1)) and (room := room - following.stub.numel()) >= 0:
            run.append(following)
        self.unread.update(run[1:])
        return run[1:]

    def clear(self) -> set[Shard]:
        """Forget the reads, and return the weights that were gathered in vain."""
        unread, self.unread = self.unread, set()
        self._latest.clear()
        return unread

    def _neighbour(self, shard: Shard, step: int) -> Shard | None:
        """Return the nearest weight before or after this one that would have to be gathered."""
        places = range(shard.index + step, len(self._all) if step > 0 else -1, step)
        found = (self._all[place] for place in places)
        return next((each for each in found if not each.is_pinned and SHARD in vars(each.param)), None)


def _elements(shards: Sequence[Shard]) -> int:
    return sum(shard.stub.numel() for shard in shards)
