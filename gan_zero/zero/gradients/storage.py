"""The storages of the `ShardedTensor` that is in `p.grad` while this rank lacks the whole gradient.

Something has to be there. Otherwise `module.zero_grad()` could not be told from a gradient that is kept, and torch's
clipping would silently do nothing. The storage owns this rank's part, so clearing `p.grad` frees it.

These refer to their slots and owners weakly: the garbage collector can't see a cycle that runs through `.grad`.
"""

import dataclasses
import weakref
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from gan_zero import torch_private
from gan_zero.zero.gradients.edits import Edit
from gan_zero.zero.gradients.norms import KnownByNorm, consumed_error, from_norms, norm_order
from gan_zero.zero.layout import Slot, widened
from gan_zero.zero.streams import BackwardStream, record_use
from gan_zero.zero.tensor import ALIASES, ShardedStorage, ShardedTensor, storage_of

aten = torch.ops.aten


class GradientAccess(Protocol):
    """What a `PendingGradient` asks of the `ShardedGradients` that made it."""

    stream: BackwardStream

    def reduce(self, slot: Slot, what: str) -> Tensor: ...

    def make_whole(self, slot: Slot) -> Tensor: ...

    def norm_of(self, slot: Slot, order: float) -> Tensor: ...

    def is_unsynced(self, slot: Slot) -> bool: ...

    def prepare_edit(self, slot: Slot, call: str, *, is_collective: bool) -> bool: ...

    def pieces_to_edit(self, slots: list[Slot], call: str) -> list[Tensor]: ...

    def share_flag(self, flag: Tensor) -> None: ...

    def note_edit(self, slot: Slot) -> None: ...

    def finish_reductions(self) -> None: ...

    def wait_for_copies(self) -> None: ...


class GradientStorage(ShardedStorage):
    """What a gradient's storages have in common."""

    def __init__(self, slot: Slot, owner: Any) -> None:
        self.name, self.slot, self.owner = slot.name, weakref.ref(slot), weakref.ref(owner)

    def tensor(self, slot: Slot) -> ShardedTensor:
        """Make the tensor for `p.grad`."""
        return ShardedTensor.contiguous_of(self, slot.param.shape, slot.param)

    def untyped_storage(self, tensor: ShardedTensor) -> torch.UntypedStorage:
        """Return the wrapper's own, which can't be read. The compiler asks for that of each parameter's gradient."""
        return Tensor.untyped_storage(tensor)

    def gather(self, tensor: ShardedTensor, *, keep: bool = False) -> Tensor:
        if torch.compiler.is_exporting():  # It copies each parameter with its gradient, which it never uses.
            return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        return self._whole_values()

    def _whole_values(self) -> Tensor:
        raise NotImplementedError


class ConsumedGradient(GradientStorage, KnownByNorm):
    """What a step leaves until `zero_grad`: only the norm. Gradients that arrive meanwhile are dropped."""

    norms: Tensor | None = None  # Of all the step's gradients, if they are known.
    place = 0  # In `norms`.

    def describe(self) -> str:
        return f"gradient of {self.name}, consumed by step"

    def _whole_values(self) -> Tensor:
        return self.local()

    def local(self) -> Tensor:
        raise consumed_error(self.name)

    def known_norm(self) -> Tensor | None:
        return None if self.norms is None else self.norms[self.place]

    def set_data(self, tensor: ShardedTensor, value: Tensor) -> None:
        if (slot := self.slot()) is not None:  # `module.to` assigns what it has converted.
            slot.param.grad = value

    def dispatch(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensor, owner, slot = args[0], self.owner(), self.slot()
        if storage_of(tensor) is self and owner is not None and slot is not None:
            if func in (aten.add_.Tensor, aten.add.Tensor) and torch_private.in_backward():
                self.norms = None
                return tensor
            if func is torch_private.to_copy and _is_converted(slot.param, tensor, kwargs):
                return owner.consumed(slot, anew=True)
            if func is aten.zero_.default:
                owner.set_to_zero(slot)
                return tensor
        if func not in ALIASES and (result := from_norms(func, args, kwargs)) is not None:
            return result
        return super().dispatch(func, args, kwargs)


@dataclasses.dataclass(eq=False)
class Parts:
    """A gradient is the mean over ranks of `local`, plus what each rank has in `reduced` for its own elements.

    Under `shard_size`, it is the mean of `reduced` over the replicas that counts.
    """

    local: Tensor | None = None
    reduced: Tensor | None = None
    replicas_differ: bool = False
    # The number of the backward that first made it a mean over the ranks. Until then it is this rank's own.
    shared_since: int | None = None


class PendingGradient(GradientStorage):
    """A gradient that waits for its step, spread over the ranks.

    A plain tensor in `p.grad` counts as this rank's contribution to the mean. So an operator that involves one, or that
    makes one, first puts the whole gradient in `p.grad`. Norms, edits by numbers and a `GradScaler`'s unscaling work on
    the parts.
    """

    def __init__(self, slot: Slot, owner: GradientAccess, local: Tensor | None) -> None:
        super().__init__(slot, owner)
        self.parts = Parts(local)

    def describe(self) -> str:
        return f"gradient of {self.name}"

    def _whole_values(self) -> Tensor:
        if self.whole is None:
            owner, slot = self.current()
            return owner.make_whole(slot)
        return self.whole

    def local(self) -> Tensor:
        owner, slot = self.current()
        return owner.reduce(slot, f"reading the gradient of {self.name}")

    def dispatch(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (edit := Edit.of(func, args, kwargs)) is not None:
            return self._edit(edit)
        tensor = args[0]
        if storage_of(tensor) is not self or self.whole is not None:
            return super().dispatch(func, args, kwargs)
        (owner, slot), parts = self.current(), self.parts
        if func is aten.add_.Tensor and torch_private.in_backward() and not kwargs:
            owner.stream.note_writer()
            record_use([parts.local], tensor.device)
            # Autograd may hand the same tensor to several parameters.
            new = args[1]
            parts.local = new.clone() if parts.local is None else parts.local.to(widened(tensor.dtype)).add_(new)
        elif func is aten.zero_.default:
            self.parts = Parts()  # A backward that raised may have left reductions on their way to the old ones.
        elif not owner.is_unsynced(slot) and (order := norm_order(func, args, kwargs)) is not None:
            return owner.norm_of(slot, order).to(tensor.device, kwargs.get("dtype") or tensor.dtype, copy=True)
        else:
            return super().dispatch(func, args, kwargs)
        owner.note_edit(slot)
        return tensor

    def after_write(self, *, was_whole: bool) -> None:
        assert self.whole is not None
        increment_version(self.whole)  # Operators don't, inside `__torch_dispatch__`.

    def _edit(self, edit: Edit) -> Any:
        """Edit the parts of the listed gradients that are this player's, and pass the other tensors on."""
        rest = edit.tensors
        if self.whole is None:
            owner, slot = self.current()
            if owner.is_unsynced(slot) and not edit.is_scaling:
                return edit.run(rest, on_wholes=True)
            # While it waits, it may serve reads, which make gradients whole. So they are sorted afterwards.
            if edit.is_scaling or owner.prepare_edit(slot, edit.call, is_collective=edit.is_unscaling):
                rest = _edit_parts(edit, owner, slot.player)
        if whole := [each for each in rest if _is_kept_whole(each)]:
            edit.run(whole, on_wholes=True)
        if others := [each for each in rest if not _is_kept_whole(each)]:
            edit.run(others)
        return None if edit.is_foreach else edit.tensors[0]

    def current(self) -> tuple[GradientAccess, Slot]:
        """Return its owner and its slot, or raise if it is no longer in `p.grad`."""
        owner, slot = self.owner(), self.slot()
        if owner is None or slot is None or storage_of(slot.param.grad) is not self:
            raise RuntimeError(
                "This sharded gradient has been cleared, replaced or consumed since it was taken from `p.grad`. "
                "To keep a gradient for later, take `p.grad.clone()`."
            )
        return owner, slot


def _edit_parts(edit: Edit, owner: GradientAccess, player: str | None) -> list[Tensor]:
    """Edit this rank's parts of those gradients that are a player's and are sharded. Returns the other tensors."""
    slots, parts, rest = [], [], []
    for tensor in edit.tensors:
        if type(storage := storage_of(tensor)) is PendingGradient and storage.whole is None:
            its_owner, slot = storage.current()
            if its_owner is owner and slot.player == player and (edit.is_scaling or not owner.is_unsynced(slot)):
                slots.append(slot)
                parts.append(storage.parts)
                continue
        rest.append(tensor)
    with owner.stream.entered():
        owner.finish_reductions()  # In a backward, a gradient that is being sent is in neither of its parts.
        owner.wait_for_copies()
        if edit.is_scaling:
            held = [each for part in parts for each in (part.local, part.reduced) if each is not None]
        else:
            held = owner.pieces_to_edit(slots, edit.call)
        record_use([*held, *(each for each in edit.args if isinstance(each, Tensor))], edit.tensors[0].device)
        edit.run_on_parts(held)
        if edit.is_unscaling:
            owner.share_flag(edit.args[0])
    for slot in slots:
        owner.note_edit(slot)
    return rest


def _is_kept_whole(tensor: Tensor) -> bool:
    return type(storage := storage_of(tensor)) is PendingGradient and storage.whole is not None


def is_consumed(gradient: Tensor | None) -> bool:
    return type(gradient) is ShardedTensor and type(gradient.sharded_storage) is ConsumedGradient


def pending_storage(slot: Slot) -> PendingGradient | None:
    """Return the storage of this parameter's `p.grad`, if that is its own gradient and is still sharded."""
    if type(gradient := slot.param.grad) is not ShardedTensor:
        return None
    storage = gradient.sharded_storage
    return storage if type(storage) is PendingGradient and storage.slot() is slot and storage.whole is None else None


def _is_converted(param: Tensor, gradient: Tensor, options: dict[str, Any]) -> bool:
    """Return whether `module.to` has converted the parameter, and now comes to its gradient."""
    is_reordered = options.get("memory_format") not in (None, torch.preserve_format)
    return is_reordered or (param.dtype, param.device) != (gradient.dtype, gradient.device)
