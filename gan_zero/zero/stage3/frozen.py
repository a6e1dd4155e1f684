"""Stage 3: a frozen network that is needed again and again stays whole, if the budget has room for all of it.

No step changes it, so it would be gathered with the same values each time. Every rank counts the same uses, so all
decide alike without a message.
"""

from collections.abc import Iterable

from torch import Tensor, nn

from gan_zero.zero.stage3 import placement
from gan_zero.zero.stage3.coordinator import Coordinator
from gan_zero.zero.stage3.parameter import shard_of
from gan_zero.zero.stage3.shard import Shard


class FrozenNetworks:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._kept: set[Shard] = set()
        self._waiting: list[list[Shard]] = []  # Those that would fit, the smallest first.
        self._room = self._held = 0  # Elements.

    def find(self, model: nn.Module, trained: set[Tensor]) -> list[Shard]:
        """At the start, and whenever the optimizers have changed. Returns what was kept whole, and is now trained."""
        thawed = [shard for shard in self._kept if shard.param in trained]
        self._kept.difference_update(thawed)
        self._plan_anew()
        elements = sum(param.numel() for param in model.parameters())
        coordinator = self._coordinator
        self._room = placement.room_for_frozen(coordinator.settings, elements, coordinator.budget.window)
        self._waiting = []
        for network in placement.frozen_networks(model, trained):
            found = (shard_of(param) for param in network.parameters())
            shards = [shard for shard in found if shard is not None and not shard.kept_whole and not shard.offloaded]
            if 0 < _elements(shards) <= self._room:
                self._waiting.append(shards)
        self._waiting.sort(key=_elements)
        return thawed

    def keep_reused(self) -> None:
        """Collective, between two passes."""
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
            self._plan_anew()

    def _plan_anew(self) -> None:
        self._held = _elements(self._kept)
        self._coordinator.forget_traces(self._held)


def _elements(shards: Iterable[Shard]) -> int:
    return sum(shard.stub.numel() for shard in shards)
