"""Code that gan_zero knows nothing about runs on `ShardedTensor`s: of the masters, the gradients and the state."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gan_zero import torch_private
from gan_zero.zero.gradients.all_reduce import Pieces
from gan_zero.zero.gradients.storage import is_consumed
from gan_zero.zero.layout import Slot
from gan_zero.zero.optim.base import OptimizerShards, Swap, as_gradient_of
from gan_zero.zero.sliced import SlicedStorage, covers_storage
from gan_zero.zero.state_dict.stored import source_of
from gan_zero.zero.tensor import ShardedTensor, gather_all, storage_of
from gan_zero.zero.weights.drift import SAME_OPTIONS, Terms, describe_options


class OnShardedTensors(Swap):
    """Nothing is sent until the code uses values, so one rank alone may call a method that uses none."""

    def __init__(self, shards: OptimizerShards) -> None:
        super().__init__(shards)
        self._params: dict[Slot, ShardedTensor] = {}  # The same objects each time, as they may be used as keys.
        self._masters: dict[Slot, SlicedStorage] = {}
        self._pieces: Pieces | None = None
        self._gradients: dict[Slot, Tensor | None] = {}  # Those that the code has read or assigned.
        self._terms: Terms | None = None  # Of the weights before a method, which may overwrite them.
        self._stack = contextlib.ExitStack()

    def swapped_for(self, value: Any) -> Any:
        return self._params[slot] if (slot := self.shards.slot_by_id.get(id(value))) else value

    def parameter_for(self, value: Any) -> Any:
        source = value.gradient_source if isinstance(value, ShardedTensor) else None
        return source.slot.param if isinstance(source, _GradientOf) else value

    def swap_in(self, pieces: Pieces | None) -> None:
        optimizer = self.shards.optimizer
        self._pieces = None if pieces is None else dict(pieces)
        self._backwards, self._has_masters = self.shards.gradients.backwards, False
        for slot in self.shards.slots:
            self._prepare_parameter(slot)
        self._replace_in_groups(self.swapped_for)
        self._state, optimizer.state = optimizer.state, _StateByEitherKey(dict)
        vars(optimizer.state)["swapped_for"] = self.swapped_for
        optimizer.state.update((self.swapped_for(key), entries) for key, entries in self._state.items())
        self._state.clear()
        # The compiler can't trace these tensors, and an optimizer may have compiled a part of itself.
        self._stack.enter_context(torch.compiler.set_stance("force_eager"))

    def before_use(self) -> None:
        if not self._has_masters:
            self._has_masters, shards = True, self.shards
            self._terms = shards.terms_before_method()
            with torch.no_grad():
                if shards.is_closed:
                    for slot in shards.slots:
                        self._masters[slot].elements.copy_(shards.weights.read(slot))
                else:
                    shards.weights.before_update(shards.slots)

    def gradient_of(self, slot: Slot) -> Tensor | None:
        """Return the code's `p.grad`. In a method, the first call is collective."""
        if self.shards.swap is not self:  # Somebody has kept the tensor after the code has returned.
            return slot.param.grad
        self._notice_backward()
        if slot not in self._gradients:
            if self._pieces is None:
                with torch.no_grad():
                    self._pieces = self.shards.collect_gradients()
            gradient = slot.param.grad if is_consumed(slot.param.grad) else None
            if slot in self._pieces:
                master, piece = self._masters[slot].elements, self._pieces[slot]
                piece = torch.empty_like(master) if piece is None else as_gradient_of(master, slot, piece)
                gradient = self.shards.sharded(slot, piece)
            self._gradients[slot] = gradient
        return self._gradients[slot]

    def set_gradient(self, slot: Slot, gradient: Tensor | None) -> None:
        """Do the code's `p.grad = gradient`. In a method, a plain tensor counts as this rank's share of the mean."""
        self._notice_backward()
        is_own_slice = covers_storage(gradient) and storage_of(gradient).slot is slot and slot in (self._pieces or ())
        if gradient is None:
            slot.param.grad = None
            (self._pieces or {}).pop(slot, None)
        elif not (self.shards.is_stepping or is_own_slice):
            slot.param.grad = gather_all(gradient).to(slot.param.device, slot.param.dtype)
            self._gradients.pop(slot, None)
            self._keep_gradients()
            return
        self._gradients[slot] = gradient

    def swap_out(self) -> list[Slot]:
        self._stack.close()
        slots, optimizer = self.shards.slots, self.shards.optimizer
        self._replace_in_groups(self.parameter_for)
        self._state.update((self.parameter_for(key), entries) for key, entries in optimizer.state.items())
        optimizer.state = self._state
        self._viewed = next((slot for slot in slots if self._keeps_view(slot)), None)
        self._notice_backward()
        self._keep_gradients()
        return [slot for slot in slots if self._take_weights(slot)]

    def publish(self, written: list[Slot]) -> None:
        shards = self.shards
        if self._viewed is not None:
            raise RuntimeError(
                f'The optimizer of "{shards.player}" keeps a view of a tensor of {self._viewed.name} in its state, '
                "which a checkpoint would turn into a copy. Take the view anew in each step, or use stage 0."
            )
        for slot in shards.slots:
            shards.shard_entries(slot, shards.optimizer.state.get(slot.param, {}))
        if not written:
            return
        what, options = f'updating the weights of "{shards.player}"', describe_options(shards.optimizer)
        shards.group.agree_and_compare(what, 0, f"options while {what}", options, SAME_OPTIONS)
        if not shards.is_closed:
            super().publish(written)
            shards.compare(self._terms)
            return
        shards.weights.before_writes()
        for slot in written:
            shards.weights.write(slot, source_of(shards.all_gather(slot, self._masters[slot].elements)))
        shards.weights.after_writes()

    def _prepare_parameter(self, slot: Slot) -> None:
        """Make or update the `ShardedTensor` that stands for a parameter."""
        shards, master = self.shards, slot.master
        if master is None or shards.is_closed:  # After `close`, the weights are edited through a copy.
            master = shards.empty_master(slot).new_empty(slot.size)
            if shards.is_closed and not shards.settings.offload_optimizer:
                master = master.to(slot.param.device)  # Lightning has moved the model and the state to the host.
        if slot not in self._params or self._params[slot].device != master.device:
            self._masters[slot] = SlicedStorage(shards, slot, master)
            self._params[slot] = self._masters[slot].tensor()
            self._params[slot].gradient_source = _GradientOf(self, slot)
        param = self._params[slot]
        self._masters[slot].elements, self._masters[slot].is_written = master, False
        vars(param).update(vars(slot.param))  # Such as an `lr_scale` that the optimizer looks for.
        torch_private.pass_for_parameter(param)
        param.requires_grad_(slot.param.requires_grad)

    def _replace_in_groups(self, replacement: Callable[[Any], Any]) -> None:
        for group in self.shards.optimizer.param_groups:
            group["params"][:] = map(replacement, group["params"])

    def _keeps_view(self, slot: Slot) -> bool:
        """Return whether the state holds a view, in another shape or order, of the parameter or of an entry."""
        entries = self.shards.optimizer.state.get(slot.param, {}).values()
        sharded = [each for each in (self._params[slot], *entries) if isinstance(each, ShardedTensor)]
        views = {storage_of(each) for each in sharded if each.shape != slot.shape or not covers_storage(each)}
        return any(each.shape == slot.shape and covers_storage(each) and storage_of(each) in views for each in sharded)

    def _take_weights(self, slot: Slot) -> bool:
        """Leave the parameter's new values in its master. Returns whether there are any."""
        param, storage = self._params[slot], self._masters[slot]
        if param.requires_grad != slot.param.requires_grad:
            slot.param.requires_grad_(param.requires_grad)
        if (assigned := storage_of(param)) is storage:
            storage.reshard()
            return storage.is_written
        # After `p.data = new`, whoever holds the old tensor keeps its values, and `new` follows the parameter.
        master, storage.elements = storage.elements, storage.elements.clone()
        master.copy_(assigned.reshard())
        if (assigned.elements.dtype, assigned.elements.device) != (master.dtype, master.device):
            param.data = (assigned := SlicedStorage(self.shards, slot, master)).tensor()
        assigned.elements, self._masters[slot] = master, assigned
        return True

    def _notice_backward(self) -> None:
        """Forget the gradients that the code has seen, if it has run a backward since."""
        if self._backwards != self.shards.gradients.backwards:
            self._gradients, self._pieces, self._backwards = {}, None, self.shards.gradients.backwards

    @torch.no_grad()
    def _keep_gradients(self) -> None:
        """Write what a method has done to the gradients into their pieces, and forget them. A step consumes its own."""
        for slot, gradient in () if self.shards.is_stepping else self._gradients.items():
            if gradient is not None and (piece := (self._pieces or {}).get(slot)) is not None:
                piece.copy_(storage_of(gradient).local().view(piece.shape))
        self._gradients, self._pieces = {}, None


@dataclasses.dataclass(frozen=True)
class _GradientOf:
    """The `GradientSource` of one parameter."""

    swap: OnShardedTensors
    slot: Slot

    def get(self) -> Tensor | None:
        return self.swap.gradient_of(self.slot)

    def set(self, gradient: Tensor | None) -> None:
        self.swap.set_gradient(self.slot, gradient)


class _StateByEitherKey(collections.defaultdict[Any, Any]):
    """`optimizer.state` during the swap. A method may come by a real parameter, from a module say, and use that."""

    @staticmethod
    def swapped_for(key: Any) -> Any:
        return key


def _taking_either_key(name: str) -> Callable[..., Any]:
    return lambda state, key, *args: getattr(collections.defaultdict, name)(state, state.swapped_for(key), *args)


for _name in ("__contains__", "__delitem__", "__getitem__", "__setitem__", "get", "pop", "setdefault"):
    setattr(_StateByEitherKey, _name, _taking_either_key(_name))
