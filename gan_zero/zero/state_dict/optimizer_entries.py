"""What to write for an optimizer: what its `state_dict` returns, with each rank's slices in place of whole tensors.

`checkpoint.optimizer_states` puts that together again.
"""

import collections
import copy
import functools
from typing import Any

import torch
from torch import Tensor

from gan_zero import torch_private
from gan_zero.checkpoint import Deferred, Piece, optimizer_key
from gan_zero.zero.layout import Slot
from gan_zero.zero.optim.slices import Slice
from gan_zero.zero.player import Player
from gan_zero.zero.state_dict import optimizer_state
from gan_zero.zero.state_dict.model_entries import flat, pieces_of
from gan_zero.zero.state_dict.on_demand import with_values


class OptimizerEntries:
    """Collective: one call of the optimizer's `state_dict`. It gathers only what the user's code needs whole."""

    def __init__(self, player: Player) -> None:
        self._player, optimizer = player, player.optimizer
        self._held = {
            id(value): slot
            for slot, each, _ in optimizer_state.entries(player)
            for value in each.values()
            if not player.presenter.shards_state(slot) and value.layout == torch.strided
        }
        with optimizer_state.as_in_plain_torch(player, lazily=True):
            make = functools.partial(player.optimizer_class.state_dict, optimizer)
            self.state_dict = vars(optimizer).get("state_dict", make)()
        self.pieces: list[Piece] = []
        self._keys: dict[str, None] = {}
        split = self._as_it_is if optimizer_state.has_own_code(player, "state_dict") else self._by_name
        self.fields: dict[str, Any] = _gathered(split())

    def whole(self) -> Any:
        """Collective."""
        return _gathered(self.state_dict)

    def _by_name(self) -> dict[str, Any]:
        """Torch's own dict, so that any reader can tell which parameter each entry is for."""
        groups, loose = outline(self._player), dict(self.state_dict["state"])
        state = {}
        for number, name in enumerate(name for group in groups for name in group["params"]):
            if entries := loose.pop(number, None):
                state[name] = {key: value for key, value in entries.items() if not self._add(value, key, name)}
        options = self.state_dict["param_groups"]
        groups = [saved | {"params": group["params"]} for saved, group in zip(options, groups, strict=True)]
        return {"param_groups": groups, "state": state, "loose": loose}

    def _as_it_is(self) -> dict[str, Any]:
        """A dict of any structure. Each sharded tensor in it gives way to its key."""

        def with_keys(value: Any, label: str) -> Any:
            if type(value) in (dict, collections.OrderedDict, collections.defaultdict):
                (mapping := copy.copy(value)).update({key: with_keys(each, str(key)) for key, each in value.items()})
                return mapping
            if type(value) in (list, tuple):
                return type(value)(with_keys(each, label) for each in value)
            if (slot := self._slot_of(value)) is None:
                return value
            while optimizer_key(slot.name, label) in self._keys:
                label += "+"
            return self._add(value, label, slot.name)

        state_dict = with_keys(self.state_dict, "state")
        return {"param_groups": outline(self._player), "state": {}, "state_dict": state_dict, "keys": [*self._keys]}

    def _slot_of(self, value: Any) -> Slot | None:
        """The parameter for each of whose elements this has a value."""
        if isinstance(value, Slice):
            return value.elements.slot if value.shape == value.elements.slot.shape else None
        return self._held.get(id(value))

    def _add(self, value: Any, label: Any, name: str) -> str | None:
        """Returns its key, if each rank writes a part of it."""
        if (slot := self._slot_of(value)) is None or slot.name != name or not isinstance(label, str):
            return None
        data: Tensor | Deferred
        if isinstance(value, Slice):
            data = value.elements.settle()
        else:
            data = flat(functools.partial(slot.own, value), value.is_contiguous())
        self._keys[key := optimizer_key(name, label)] = None
        self.pieces += pieces_of(key, slot, data, self._player.group)
        return key


def outline(player: Player) -> list[dict[str, Any]]:
    """The names of each group's parameters, and its learning rate for `gan-zero inspect`."""
    return [
        {"params": [player.slot_of(param).name for param in group["params"]]}
        | ({"lr": group["lr"]} if isinstance(group.get("lr"), float) else {})
        for group in player.optimizer.param_groups
    ]


def _gathered(tree: Any) -> Any:
    if any(isinstance(leaf, Slice) for leaf in torch_private.tree_leaves(tree)):
        tree = torch_private.tree_map_only(Slice, with_values, tree)
    return with_values(tree)
