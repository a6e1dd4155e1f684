"""Muon and Adafactor, which need whole tensors, one at a time. Each tensor's *owner* holds its state and updates it.

On the other ranks, the tensor's entries in `optimizer.state` are `ShardedTensor`s with no elements, and copies of its
scalars, such as the step count.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from gan_zero.zero.gradients.all_reduce import Pieces
from gan_zero.zero.layout import HALF, Slot
from gan_zero.zero.optim.base import OptimizerShards, is_per_element
from gan_zero.zero.optim.exchange import Exchange, of_own_shards
from gan_zero.zero.optim.on_slices import OnPlainTensors
from gan_zero.zero.tensor import ShardedTensor


@dataclasses.dataclass(frozen=True)
class _Description:
    """A tensor in a message: a scalar with its value, or a sharded entry without any."""

    shape: torch.Size
    dtype: torch.dtype
    value: Any = None


class OnOwners(OnPlainTensors):
    """Each rank steps on the whole tensors that it owns. All-to-alls bring the gradients, and take the weights back."""

    def __init__(self, shards: OptimizerShards) -> None:
        super().__init__(shards)
        self._layouts: dict[tuple[Slot, torch.Size], Slot] = {}
        self._exchange: Exchange | None = None
        self._exchanged: list[Slot] = []  # The parameters that `_exchange` was made for.

    def layout_of(self, slot: Slot, key: str, value: Tensor) -> Slot | None:
        return self._layout(slot, value.shape) if value.ndim or is_per_element(slot, key, value) else None

    def swap_in(self, pieces: Pieces | None) -> None:
        assert pieces is not None  # A known class calls no closure in the middle of its step.
        shards, settings = self.shards, self.shards.settings
        if self._exchange is None or self._exchanged is not shards.slots:
            self._exchange = Exchange(shards.group, shards.slots, shards.device, shards.empty_master)
            self._exchanged = shards.slots
        self._updated = list(pieces)
        shards.weights.before_update(self._updated)
        states = {slot: self._whole_entries(slot) for slot in pieces}
        shards.group.agree(f'sending the tensors of "{shards.player}" to their owners')
        gradients = self._exchange.to_owners(pieces)
        # Below stage 3 the owner has the whole weight already, unless its master is another tensor.
        has_weights = settings.stage < 3 and not settings.offload_optimizer
        missing = {slot: slot.master for slot in pieces if not has_weights or slot.param.dtype in HALF}
        sent = self._exchange.to_owners(missing)
        self._wholes = {slot: sent[slot] if slot in missing else slot.param.detach() for slot in gradients}
        for slot, whole in self._wholes.items():
            whole.grad = gradients[slot]
        self.replace_parameters(dict(self._wholes), states)

    def swap_out(self) -> list[Slot]:
        for slot, changes in self.restore_parameters().items():
            entries = self.shards.optimizer.state[slot.param]
            for key, value in changes.items():
                layout = self.shards.layout_of(slot, key, value)
                entries[key] = value if layout is None else self.shards.sharded(layout, value.reshape(-1))
        return self._updated

    def publish(self, written: list[Slot]) -> None:
        assert self._exchange is not None
        self._share_entries(written)
        for slot, piece in self._exchange.from_owners(written, self._wholes):
            if slot.master is not None and slot.size:
                slot.master.copy_(piece)
        super().publish(written)

    def _owns(self, slot: Slot) -> bool:
        return slot.owner == self.shards.group.shards.rank

    def _layout(self, slot: Slot, shape: torch.Size) -> Slot:
        """Return the layout of an entry of this shape: all elements on the owner, and none elsewhere."""
        if (slot, shape) not in self._layouts:
            size = shape.numel() if self._owns(slot) else 0
            self._layouts[slot, shape] = dataclasses.replace(slot, shape=shape, start=0, size=size)
        return self._layouts[slot, shape]

    def _whole_entries(self, slot: Slot) -> dict[str, Any]:
        """Return a parameter's entries as plain tensors on its owner, and nothing on the other ranks."""
        entries = self.shards.optimizer.state[slot.param]
        local = self.shards.shard_entries(slot, entries)
        return {
            key: local[key].view(value.shape) if isinstance(value, ShardedTensor) else value
            for key, value in (entries.items() if self._owns(slot) else ())
        }

    def _share_entries(self, slots: list[Slot]) -> None:
        """Give the other ranks the owners' scalars, and their new sharded entries. Collective."""
        shards, state = self.shards, self.shards.optimizer.state
        own = {slot.bit: {k: _describe(v) for k, v in state[slot.param].items()} for slot in slots if self._owns(slot)}
        by_owner = of_own_shards(shards.group, shards.group.collect(f'ending the step of "{shards.player}"', own))
        for slot in (slot for slot in slots if not self._owns(slot)):
            entries = state[slot.param]
            for key, found in by_owner[slot.owner][slot.bit].items():
                if not isinstance(found, _Description):
                    entries[key] = found
                elif found.value is not None:
                    entries[key] = torch.tensor(found.value, dtype=found.dtype, device="cpu")
                elif _describe(entries.get(key)) != found:
                    empty = shards.empty_master(slot).to(found.dtype)
                    entries[key] = shards.sharded(self._layout(slot, found.shape), empty)


def _describe(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return _Description(value.shape, value.dtype, None if isinstance(value, ShardedTensor) else value.item())
