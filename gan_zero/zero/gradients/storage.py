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
from gan_zero.zero import operators
from gan_zero.zero.gradients.norms import KnownByNorm, consumed_error, from_norms, norm_order
from gan_zero.zero.layout import Slot, widened
from gan_zero.zero.streams import BackwardStream, record_use
from gan_zero.zero.tensor import ALIASES, ShardedStorage, ShardedTensor, storage_of

aten = torch.ops.aten
_SCALINGS = (aten.mul_.Tensor, aten.mul_.Scalar, aten.div_.Tensor, aten.div_.Scalar)


class GradientAccess(Protocol):
    """What a `PendingGradient` asks of the `ShardedGradients` that made it."""

    stream: BackwardStream

    def reduce(self, slot: Slot, what: str) -> Tensor: ...

    def make_whole(self, slot: Slot) -> Tensor: ...

    def norm_of(self, slot: Slot, order: float) -> Tensor: ...

    def is_unsynced(self, slot: Slot) -> bool: ...

    def note_edit(self, slot: Slot) -> None: ...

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
    makes one, first puts the whole gradient in `p.grad`. Norms, and edits by numbers, work on the parts.
    """

    def __init__(self, slot: Slot, owner: GradientAccess, local: Tensor | None) -> None:
        super().__init__(slot, owner)
        self.parts = Parts(local)

    def describe(self) -> str:
        return f"gradient of {self.name}"

    def _whole_values(self) -> Tensor:
        if self.whole is None:
            owner, slot = self._current()
            return owner.make_whole(slot)
        return self.whole

    def local(self) -> Tensor:
        owner, slot = self._current()
        return owner.reduce(slot, f"reading the gradient of {self.name}")

    def dispatch(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensor = args[0]
        if storage_of(tensor) is not self or self.whole is not None:
            return super().dispatch(func, args, kwargs)
        (owner, slot), parts = self._current(), self.parts
        if func is aten.add_.Tensor and torch_private.in_backward() and not kwargs:
            owner.stream.note_writer()
            record_use([parts.local], tensor.device)
            # Autograd may hand the same tensor to several parameters.
            new = args[1]
            parts.local = new.clone() if parts.local is None else parts.local.to(widened(tensor.dtype)).add_(new)
        elif func is aten.zero_.default:
            self.parts = Parts()  # A backward that raised may have left reductions on their way to the old ones.
        elif func in _SCALINGS and not getattr(args[1], "ndim", 0) and not isinstance(args[1], ShardedTensor):
            self._scale(func, args[1], owner, tensor.device)
        elif owner.is_unsynced(slot):
            return super().dispatch(func, args, kwargs)
        elif _is_edit_by_numbers(func, args, kwargs):
            # The numbers are part of the agreement, which so refuses ranks that use different ones.
            call = f"{func.overloadpacket.__name__}{(*args[1:], *kwargs.values())}"
            func(owner.reduce(slot, f"calling `{call}` on the gradient of {self.name}"), *args[1:], **kwargs)
        elif (order := norm_order(func, args, kwargs)) is not None:
            return owner.norm_of(slot, order).to(tensor.device, kwargs.get("dtype") or tensor.dtype, copy=True)
        else:
            return super().dispatch(func, args, kwargs)
        owner.note_edit(slot)
        return tensor

    def after_write(self, *, was_whole: bool) -> None:
        assert self.whole is not None
        increment_version(self.whole)  # Operators don't, inside `__torch_dispatch__`.

    def _scale(self, func: Any, factor: Any, owner: GradientAccess, device: torch.device) -> None:
        """Multiply or divide both parts, which needs no reduction."""
        owner.wait_for_copies()
        with owner.stream.entered():
            record_use([self.parts.local, factor if isinstance(factor, Tensor) else None], device)
            for part in (self.parts.local, self.parts.reduced):
                if part is not None:
                    func(part, factor.to(part.device) if isinstance(factor, Tensor) else factor)

    def _current(self) -> tuple[GradientAccess, Slot]:
        owner, slot = self.owner(), self.slot()
        if owner is None or slot is None or storage_of(slot.param.grad) is not self:
            raise RuntimeError(
                "This sharded gradient has been cleared, replaced or consumed since it was taken from `p.grad`. "
                "To keep a gradient for later, take `p.grad.clone()`."
            )
        return owner, slot


def is_consumed(gradient: Tensor | None) -> bool:
    return type(storage_of(gradient)) is ConsumedGradient


def pending_storage(slot: Slot) -> PendingGradient | None:
    """Return the storage of this parameter's `p.grad`, if that is its own gradient and is still sharded."""
    storage = storage_of(slot.param.grad)
    return storage if type(storage) is PendingGradient and storage.slot() is slot and storage.whole is None else None


def _is_edit_by_numbers(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether it is elementwise, in place, and has no other tensor, as `clamp_(-1, 1)`."""
    has_tensor = any(isinstance(each, Tensor | list) for each in (*args[1:], *kwargs.values()))
    return not has_tensor and operators.written_arguments(func) == ("self",) and operators.is_elementwise(func)


def _is_converted(param: Tensor, gradient: Tensor, options: dict[str, Any]) -> bool:
    """Return whether `module.to` has converted the parameter, and now comes to its gradient."""
    is_reordered = options.get("memory_format") not in (None, torch.preserve_format)
    return is_reordered or (param.dtype, param.device) != (gradient.dtype, gradient.device)
