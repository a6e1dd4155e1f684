"""The cheapest swaps: the optimizer steps on plain tensors, and none of our code runs meanwhile."""

import collections
from typing import Any

from torch import Tensor

from gan_zero import torch_private
from gan_zero.zero.gradients.all_reduce import Pieces
from gan_zero.zero.layout import Slot
from gan_zero.zero.optim.base import Swap, as_gradient_of
from gan_zero.zero.tensor import ShardedTensor


class OnParameters(Swap):
    """Nothing is swapped, because the parameters are their own masters: at stage 0, or on one rank."""

    def swap_in(self, pieces: Pieces | None) -> None:
        self._updated = list(self.shards.collect_gradients() if pieces is None else pieces)
        self.shards.weights.before_update(self._updated)

    def swap_out(self) -> list[Slot]:
        return self._updated


class OnPlainTensors(Swap):
    """The base of the swaps for known classes, which don't mind that their groups hold other objects, or fewer."""

    def replace_parameters(self, tensors: dict[Slot, Tensor], states: dict[Slot, dict[str, Any]]) -> None:
        """Leave only these tensors in the groups, each with these entries as its state."""
        optimizer, slot_by_id = self.shards.optimizer, self.shards.slot_by_id
        self._tensors, self._states = tensors, states
        self._hidden = optimizer.state, [group["params"] for group in optimizer.param_groups]
        optimizer.state = collections.defaultdict(dict, {tensors[slot]: dict(states[slot]) for slot in tensors})
        for group in optimizer.param_groups:
            slots = (slot_by_id.get(id(param)) for param in group["params"])
            group["params"] = [tensors[slot] for slot in slots if slot in tensors]

    def restore_parameters(self) -> dict[Slot, dict[str, Any]]:
        """Undo `replace_parameters`. Returns the entries that the optimizer has added or replaced."""
        optimizer, state = self.shards.optimizer, self.shards.optimizer.state
        optimizer.state, lists = self._hidden
        for group, params in zip(optimizer.param_groups, lists, strict=True):
            group["params"] = params
        changes = {}
        for slot, tensor in self._tensors.items():
            before = self._states[slot]
            changes[slot] = {k: v for k, v in state[tensor].items() if k not in before or v is not before[k]}
            if tensor is not slot.param:
                tensor.grad = None
        self._tensors, self._states = {}, {}
        return changes


class OnSlices(OnPlainTensors):
    """A known elementwise optimizer steps on this rank's slices of the masters.

    Every rank keeps the state of every parameter, such as its step count. So a rank that owns none of a parameter steps
    on one dummy element in its place. An empty tensor would not do: DeepSpeed's kernel skips a list that ends in one.
    """

    def swap_in(self, pieces: Pieces | None) -> None:
        assert pieces is not None  # A known class calls no closure in the middle of its step.
        shards = self.shards
        self._updated = list(pieces)
        self._counters: list[Tensor] = []
        shards.weights.before_update(self._updated)
        tensors, states = {}, {}
        for slot, piece in pieces.items():
            entries = shards.optimizer.state[slot.param]
            local = shards.shard_entries(slot, entries)
            if (master := slot.master) is not None and piece is not None:
                if master is not slot.param:
                    master.grad = as_gradient_of(master, slot, piece)
                tensors[slot], states[slot] = master, local
            elif _only_counts_steps(entries) and id(slot.param) not in shards.listed_again:
                self._counters.append(entries["step"])
            else:
                dummy = shards.empty_master(slot).new_zeros(1)
                tensors[slot] = dummy.view(1)
                tensors[slot].grad = dummy
                states[slot] = {k: dummy if isinstance(entries[k], ShardedTensor) else v for k, v in local.items()}
        self.replace_parameters(tensors, states)

    def swap_out(self) -> list[Slot]:
        shards = self.shards
        for slot, changes in self.restore_parameters().items():
            for key, value in changes.items():
                is_slice = slot.sliced and isinstance(value, Tensor) and value.ndim
                entry = shards.sharded(slot, value[: slot.size]) if is_slice else value
                shards.optimizer.state[slot.param][key] = entry
        return self._updated

    def publish(self, written: list[Slot]) -> None:
        if self._counters:
            torch_private.foreach_add_(self._counters, 1)
            # A fused optimizer takes back the count of a step that this flag has skipped.
            if (skipped := vars(self.shards.optimizer).get("found_inf")) is not None:
                torch_private.foreach_sub_(self._counters, [skipped.reshape(())] * len(self._counters))
        super().publish(written)


def _only_counts_steps(entries: dict[str, Any]) -> bool:
    """Return whether a step would change nothing else on a rank with no elements, which spares Adam the dummy."""
    kinds = list(map(type, entries.values()))
    return type(entries.get("step")) is Tensor and kinds.count(ShardedTensor) == len(kinds) - 1
