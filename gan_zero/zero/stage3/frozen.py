"""Stage 3: a frozen network that is needed again and again stays whole, if the budget has room for all of it.

No step changes it, so it would be gathered with the same values each time. Every rank counts the same uses, so all
decide alike without a message.
"""

from collections.abc import Iterable

from torch import Tensor, nn

from gan_zero.zero.stage3 import placement
from gan_zero.zero.stage3.coordinator import Coordinator
from gan_zero.zero.stage3.parameter import shard_of
from gan_zero.zero.stage3.shard import Shard, State


class FrozenNetworks:
    """Makes frozen networks persistent once they have been needed twice."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._kept: set[Shard] = set()
        self._waiting: list[list[Shard]] = []  # Those that would fit, the smallest first.
        self._room = self._held = 0  # Elements.

    def find(self, model: nn.Module, trained: set[Tensor]) -> list[Shard]:
        """List the frozen networks that would fit, and return the shards that were kept whole and are now trained.

        Call it at the start, and whenever the optimizers have changed.
        """
        now_trained = [shard for shard in self._kept if shard.param in trained]
        self._kept.difference_update(now_trained)
        self._update_budget()
        elements = sum(param.numel() for param in model.parameters())
        coordinator = self._coordinator
        self._room = placement.room_for_frozen(coordinator.settings, elements, coordinator.budget.window)
        self._waiting = []
        for network in placement.frozen_networks(model, trained):
            found = filter(None, map(shard_of, network.parameters()))
            shards = [shard for shard in found if State.PERSISTENT not in shard.states and not shard.offloaded]
            if 0 < _elements(shards) <= self._room:
                self._waiting.append(shards)
        self._waiting.sort(key=_elements)
        return now_trained

    def keep_reused(self) -> None:
        """Make the networks persistent that have been reused and fit. Collective, between two passes."""
        waiting, self._waiting = self._waiting, []
        room, added = self._room - self._held, list[Shard]()
        for shards in waiting:
            if not any(shard.uses > 1 for shard in shards):
                self._waiting.append(shards)
            elif _elements(shards) <= room:
                room -= _elements(shards)
                added += shards
        if added:
            self._coordinator.make_persistent(list(dict.fromkeys(added)))
            self._kept.update(added)
            self._update_budget()

    def _update_budget(self) -> None:
        self._held = _elements(self._kept)
        self._coordinator.reset_prefetcher(self._held)


def _elements(shards: Iterable[Shard]) -> int:
    return sum(shard.stub.numel() for shard in shards)
