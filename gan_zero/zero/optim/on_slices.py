"""An optimizer that is not known to be elementwise, nor known not to be: it works on `Slice`s."""

import collections
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gan_zero import torch_private
from gan_zero.text import readable_size
from gan_zero.torch_private import tree_leaves, tree_map_only
from gan_zero.zero.gradients.all_reduce import Gradients, Pieces
from gan_zero.zero.gradients.placeholders import Consumed
from gan_zero.zero.layout import Slot
from gan_zero.zero.optim.presenter import Presenter, as_gradient_of
from gan_zero.zero.optim.slices import Elements, Slice, cannot
from gan_zero.zero.state_dict.stored import source_of
from gan_zero.zero.weights.replicated import Weights


class SlicedParameter(Slice):
    presenter: "OnSlices"

    @property
    def grad(self) -> Tensor | None:
        return self.presenter.gradient_of(self.elements.slot)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self.presenter.shown_gradients[self.elements.slot] = value


torch_private.allow_foreach(SlicedParameter)


class OnSlices(Presenter):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._params: dict[Slot, SlicedParameter] = {}  # The same objects each time, as they may be used as keys.
        self._homes: dict[Slot, Elements] = {}  # Those that are the masters.
        self._per_element: dict[Slot, set[str]] = collections.defaultdict(set)
        self.shown_gradients: dict[Slot, Tensor | None] = {}
        self._pieces: Pieces | None = None
        self._viewed: Slot | None = None
        self._is_prepared, self._has_noticed = True, False

    def attach(self, slots: Sequence[Slot], weights: Weights, gradients: Gradients) -> None:
        super().attach(slots, weights, gradients)
        self._by_id = {id(slot.param): slot for slot in self.slots}

    def stand_in_for(self, value: Any) -> Any:
        return self._params[slot] if self._is_shown and (slot := self._by_id.get(id(value))) else value

    def is_per_element(self, slot: Slot, key: str, value: Any) -> bool:
        return key in self._per_element[slot] and isinstance(value, Tensor) and value.shape == (slot.size,)

    def note_per_element(self, slot: Slot, keys: set[str]) -> None:
        self._per_element[slot] = keys

    # What the slices ask for.

    def prepare(self) -> None:
        """Put off until now, so that a method which uses no values may be called on one rank alone."""
        if not self._is_prepared:
            self._is_prepared = True
            with torch.no_grad():
                if self.is_closed:
                    for slot in self.slots:
                        self._homes[slot].piece.copy_(self.weights.read(slot))
                else:
                    self.weights.before_update(self.slots)

    def notice(self, call: str) -> None:
        if not self._has_noticed and self.group.shards.size > 1 and self.group.rank == 0:
            size = readable_size(sum(slot.shape.numel() * self.empty_master(slot).itemsize for slot in self.slots))
            warnings.warn(
                f'The optimizer of "{self.player}" has called `{call}`, which needs whole tensors. It stays exact, but '
                f"each such call gathers its operands. That takes time, and on every rank up to {size} for each of the "
                "weights, the gradients and the entries of its state.",
                stacklevel=2,
            )
        self._has_noticed = True

    def gradient_of(self, slot: Slot) -> Tensor | None:
        if slot not in self.shown_gradients:
            if self._pieces is None:
                with torch.no_grad():
                    self._pieces = self._collect()
            gradient = slot.param.grad if type(slot.param.grad) is Consumed else None
            if slot in self._pieces:
                master, piece = self._homes[slot].piece, self._pieces[slot]
                piece = torch.empty_like(master) if piece is None else as_gradient_of(master, slot, piece)
                gradient = Slice.of(Elements(self, slot, piece))
            self.shown_gradients[slot] = gradient
        return self.shown_gradients[slot]

    # Showing and hiding.

    def _helps_methods(self) -> bool:
        return True

    def _show(self, pieces: Pieces | None) -> None:
        self._pieces, self._is_stepping, self._is_prepared = pieces, pieces is not None, False
        state = self.optimizer.state
        for slot in self.slots:
            param, home = self._show_parameter(slot), self._homes[slot]
            if slot.param in state:
                entries = state[param] = state.pop(slot.param)
                for key, value in entries.items():
                    if self.is_per_element(slot, key, value):
                        entries[key] = Slice.of(home if value is home.piece else Elements(self, slot, value))
        self._replace_parameters({id(slot.param): self._params[slot] for slot in self.slots})

    def _show_parameter(self, slot: Slot) -> SlicedParameter:
        master = slot.master
        if master is None or self.is_closed:  # After `close`, the weights are edited through a copy.
            master = self.empty_master(slot).new_empty(slot.size)
            if self.is_closed and not self.settings.offload_optimizer:
                master = master.to(slot.param.device)  # Lightning has moved the model and the state to the host.
        if slot not in self._params or self._params[slot].device != master.device:
            self._homes[slot] = Elements(self, slot, master)
            self._params[slot] = SlicedParameter.of(self._homes[slot])
            torch_private.forbid_raw_access(self._params[slot])
        param = self._params[slot]
        self._homes[slot].piece, self._homes[slot].is_written = master, False
        vars(param).update(vars(slot.param), presenter=self)  # Such as an `lr_scale` that the optimizer looks for.
        torch_private.pass_for_parameter(param)
        param.requires_grad_(slot.param.requires_grad)
        return param

    def _hide(self) -> list[Slot]:
        self._is_prepared = True
        self._replace_parameters({id(self._params[slot]): slot.param for slot in self.slots})
        self._viewed = next((slot for slot in self.slots if self._keeps_view(slot)), None)
        written = [slot for slot in self.slots if self._take_weights(slot)]
        for slot, gradient in self.shown_gradients.items():
            self._take_gradient(slot, gradient)
        self.shown_gradients, self._pieces = {}, None
        state = self.optimizer.state
        for slot in self.slots:
            if self._params[slot] in state:
                self._take_state(slot, state.setdefault(slot.param, state.pop(self._params[slot])))
        return written

    def _keeps_view(self, slot: Slot) -> bool:
        """Whether its state holds another view of the parameter or of an entry. Between calls, that would be a copy."""
        param = self._params[slot]
        tensors = [each for each in self.optimizer.state.get(param, {}).values() if isinstance(each, Tensor)]
        sliced = {each.elements for each in (param, *tensors) if isinstance(each, Slice) and each.shape == slot.shape}
        wholes = {each.whole.untyped_storage().data_ptr() for each in sliced if each.whole is not None}
        return any(
            each.shape != slot.shape and each.elements in sliced
            if isinstance(each, Slice)
            else wholes and each.layout == torch.strided and each.untyped_storage().data_ptr() in wholes
            for each in tensors
        )

    def _take_weights(self, slot: Slot) -> bool:
        param, home = self._params[slot], self._homes[slot]
        if param.requires_grad != slot.param.requires_grad:
            slot.param.requires_grad_(param.requires_grad)
        if (assigned := param.elements) is home:
            home.settle()
            return home.is_written
        # After `p.data = new`, whoever holds the old tensor keeps its values, and `new` follows the parameter.
        master, home.piece = home.piece, home.piece.clone()
        master.copy_(assigned.settle())
        if (assigned.piece.dtype, assigned.piece.device) != (master.dtype, master.device):
            param.data = Slice.of(assigned := Elements(self, slot, master))
        assigned.piece, self._homes[slot] = master, assigned
        return True

    def _take_gradient(self, slot: Slot, gradient: Tensor | None) -> None:
        if gradient is None:
            slot.param.grad = None
        elif not self._is_stepping and (piece := (self._pieces or {}).get(slot)) is not None:
            own = gradient.elements.settle() if isinstance(gradient, Slice) else slot.own(gradient)
            piece.copy_(own.view(piece.shape))

    def _take_state(self, slot: Slot, entries: dict[str, Any]) -> None:
        keys = self._per_element[slot] = set()
        for key, value in entries.items():
            if isinstance(value, Slice):
                if value.elements.slot is slot and value.shape == slot.shape:
                    entries[key] = value.elements.settle()
                    keys.add(key)
            elif isinstance(value, Tensor) and value.shape == slot.shape and value.numel() > 1:
                entries[key] = slot.own(value).clone()
                keys.add(key)

    def _publish(self, slots: list[Slot]) -> None:
        if self._viewed is not None:
            raise cannot(f"keeps a view of a tensor of {self._viewed.name} in its state")
        self._gather_strays()
        if not slots:
            return
        self.group.agree(f'updating the weights of "{self.player}"')
        if not self.is_closed:
            super()._publish(slots)
            return
        with torch.no_grad():
            self.weights.before_writes()
            for slot in slots:
                self.weights.write(slot, source_of(self.gather(slot, self._homes[slot].piece)))
            self.weights.after_writes()

    def _gather_strays(self) -> None:
        """Checkpoints slice only the entries that are shaped like their parameter. All else is kept whole."""
        for holder in (*self.optimizer.state.values(), *self.optimizer.param_groups):
            for key, value in holder.items() if isinstance(holder, dict) else ():
                if key != "params" and any(isinstance(leaf, Slice) for leaf in tree_leaves(value)):
                    holder[key] = tree_map_only(Slice, Slice.whole, value)

    def _replace_parameters(self, replacements: dict[int, Any]) -> None:
        for group in self.optimizer.param_groups:
            group["params"][:] = [replacements.get(id(param), param) for param in group["params"]]
