"""What to write for an optimizer: what its `state_dict` returns, with each rank's slices in place of whole tensors.

`checkpoint.optimizer_states` puts that together again.
"""

import collections
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gan_zero.checkpoint import Deferred, Piece, optimizer_key
from gan_zero.comm.reads import Reads
from gan_zero.zero.layout import Slot
from gan_zero.zero.player import Player
from gan_zero.zero.sliced import covers_storage
from gan_zero.zero.state_dict import optimizer_state
from gan_zero.zero.state_dict.detached import with_values
from gan_zero.zero.state_dict.model_entries import flat, pieces_of
from gan_zero.zero.tensor import gather_all, storage_of


class OptimizerEntries:
    """One call of the optimizer's `state_dict`. Collective; it gathers only what can't be saved in parts."""

    def __init__(self, player: Player, suffix: str = "") -> None:
        """`suffix` goes into the keys of the tensors, for an optimizer that shares parameters with another."""
        self._player, self._suffix, optimizer = player, suffix, player.optimizer
        # Entries that every rank holds whole. The ranks write equal parts of them too.
        self._replicated = {
            id(value): slot
            for slot, _, value in optimizer_state.per_element_entries(player)
            if type(value) is Tensor and value.layout == torch.strided
        }
        self._shapes = {slot.bit: slot.shape for slot in player.slots.values()}
        with optimizer_state.reading(player):
            make = functools.partial(player.optimizer_class.state_dict, optimizer)
            self.state_dict = vars(optimizer).get("state_dict", make)()
        self._reads = Reads(player.group, self._prepare)
        self.pieces: list[Piece] = []
        self._keys: dict[str, None] = {}
        split = self._as_it_is if suffix or optimizer_state.has_own_code(player, "state_dict") else self._by_name
        self.fields: dict[str, Any] = _gathered(split())

    def whole(self) -> Any:
        """Return the state dict with whole tensors. One rank may call this alone."""
        self._reads.ask(f'gathering the optimizer state of "{self._player.name}"', None)
        return _gathered(self.state_dict)

    def _prepare(self, key: None) -> Callable[[], Any]:
        return lambda: _gathered(self.state_dict)

    def _by_name(self) -> dict[str, Any]:
        """Split torch's own dict, naming the parameter of each entry, so that any reader can tell it."""
        groups, loose = outline(self._player), dict(self.state_dict["state"])
        state = {}
        for number, name in enumerate(name for group in groups for name in group["params"]):
            if entries := loose.pop(number, None):
                state[name] = {key: value for key, value in entries.items() if not self._add(value, key, name)}
        options = self.state_dict["param_groups"]
        groups = [saved | {"params": group["params"]} for saved, group in zip(options, groups, strict=True)]
        return {"param_groups": groups, "state": state, "loose": loose}

    def _as_it_is(self) -> dict[str, Any]:
        """Split a dict of any structure. Each tensor that is saved in parts gives way to its key."""

        def with_keys(value: Any, label: str) -> Any:
            if type(value) in (dict, collections.OrderedDict, collections.defaultdict):
                (mapping := copy.copy(value)).update({key: with_keys(each, str(key)) for key, each in value.items()})
                return mapping
            if type(value) in (list, tuple):
                return type(value)(with_keys(each, label) for each in value)
            if (slot := self._slot_of(value)) is None:
                return value
            label += self._suffix
            while optimizer_key(slot.name, label) in self._keys:
                label += "+"
            return self._add(value, label, slot.name)

        state_dict = with_keys(self.state_dict, "state")
        return {"param_groups": outline(self._player), "state": {}, "state_dict": state_dict, "keys": [*self._keys]}

    def _slot_of(self, value: Any) -> Slot | None:
        """Return which elements this rank writes of a tensor that has one value for each of a parameter's."""
        if not covers_storage(value):
            return self._replicated.get(id(value))
        slot = storage_of(value).slot
        return slot if value.shape == slot.shape == self._shapes.get(slot.bit) else None

    def _add(self, value: Any, label: Any, name: str) -> str | None:
        """Add this rank's piece of a value, and return its key, if it is saved in parts."""
        if (slot := self._slot_of(value)) is None or slot.name != name or not isinstance(label, str):
            return None
        data: Tensor | Deferred
        if covers_storage(value):
            data = storage_of(value).local()
        else:
            data = flat(functools.partial(slot.own, value), value.is_contiguous())
        self._keys[key := optimizer_key(name, label)] = None
        self.pieces += pieces_of(key, slot, data, self._player.group)
        return key


def outline(player: Player) -> list[dict[str, Any]]:
    """Return the names of each group's parameters, and its learning rate for `gan-zero inspect`."""
    return [
        {"params": [player.slot_of(param).name for param in group["params"]]}
        | ({"lr": group["lr"]} if isinstance(group.get("lr"), float) else {})
        for group in player.optimizer.param_groups
    ]


def _gathered(tree: Any) -> Any:
    return with_values(gather_all(tree, "cpu"))
