"""The cheapest case: the optimizer steps on plain tensors, this rank's slices of the masters."""

import collections
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gan_zero.zero.gradients.all_reduce import Gradients, Pieces
from gan_zero.zero.layout import Slot
from gan_zero.zero.optim.presenter import Presenter, as_gradient_of
from gan_zero.zero.weights.replicated import Weights


class OnMasters(Presenter):
    def attach(self, slots: Sequence[Slot], weights: Weights, gradients: Gradients) -> None:
        super().attach(slots, weights, gradients)
        self._by_id = {id(slot.param): slot for slot in self.slots}
        self._on_parameters = all(slot.master is slot.param for slot in self.slots)
        self._updated: list[Slot] = []
        self._hidden: tuple[Any, list[list[Tensor]]] | None = None  # The state, and each group's parameters.

    def kept_entries(self, slot: Slot, entries: dict[str, Any]) -> dict[str, Any]:
        return {} if slot.master is None else entries

    def _show(self, pieces: Pieces | None) -> None:
        pieces = self._collect() if pieces is None else pieces
        self._updated = list(pieces)
        self.weights.before_update(self._updated)
        if self._on_parameters:
            return
        optimizer, state = self.optimizer, self.optimizer.state
        gradients = {
            slot: as_gradient_of(slot.master, slot, piece)
            for slot, piece in pieces.items()
            if slot.master is not None and piece is not None
        }
        self._hidden = state, [group["params"] for group in optimizer.param_groups]
        optimizer.state = collections.defaultdict(dict)
        for group in optimizer.param_groups:
            slots = [slot for param in group["params"] if (slot := self._by_id.get(id(param))) in gradients]
            group["params"] = [slot.master for slot in slots]
            for slot, master in zip(slots, group["params"], strict=True):
                optimizer.state[master] = state[slot.param]  # Stock optimizers fill this in place.
                master.grad = gradients[slot]

    def _hide(self) -> list[Slot]:
        if self._hidden is not None:
            (self.optimizer.state, lists), self._hidden = self._hidden, None
            for group, params in zip(self.optimizer.param_groups, lists, strict=True):
                group["params"] = params
            for slot in self._updated:
                if slot.master is not None and slot.master is not slot.param:
                    slot.master.grad = None
        return self._updated
