"""What `p.grad` holds when it can't hold the gradient.

Something has to be there. Otherwise `module.zero_grad()` could not be told from a gradient that is kept, and stock
clipping would silently do nothing. A placeholder owns what it stands for, so clearing `p.grad` frees it.

Placeholders refer to their owners weakly: the garbage collector can't see a cycle that runs through `.grad`.
"""

import dataclasses
import weakref
from typing import Any, Protocol

import torch
from torch import Tensor

from gan_zero import torch_private
from gan_zero.torch_private import tree_map_only
from gan_zero.uncompiled import uncompiled
from gan_zero.zero.layout import Slot, widened
from gan_zero.zero.streams import BackwardStream, record_use

aten = torch.ops.aten
_SCALINGS = (aten.mul_.Tensor, aten.mul_.Scalar, aten.div_.Tensor, aten.div_.Scalar)


class Owner(Protocol):
    """What a `Consumed` asks of the gradients that made it."""

    def consumed(self, slot: Slot, *, anew: bool = False) -> "Consumed": ...

    def set_to_zero(self, slot: Slot) -> None: ...


class ShardedOwner(Protocol):
    """What a `Pending` asks of them."""

    stream: BackwardStream

    def make_whole(self, slot: Slot) -> Tensor: ...

    def norm_of(self, slot: Slot, order: float) -> Tensor: ...

    def forget_norms(self) -> None: ...

    def wait_for_copies(self) -> None: ...


def _is_converted(param: Tensor, gradient: Tensor, options: dict[str, Any]) -> bool:
    """Whether `module.to` has converted the parameter, and now comes to its gradient."""
    is_reordered = options.get("memory_format") not in (None, torch.preserve_format)
    return is_reordered or (param.dtype, param.device) != (gradient.dtype, gradient.device)


class Placeholder(Tensor):
    __torch_function__ = torch_private.no_torch_function

    @classmethod
    def shaped_like(cls, param: Tensor) -> Any:
        made = torch_private.make_wrapper_subclass(cls, param.shape, dtype=param.dtype, device=param.device)
        torch_private.forbid_raw_access(made)
        return made

    @uncompiled
    def values_or_raise(self) -> Tensor:
        if torch.compiler.is_exporting():  # It copies each parameter with its gradient, which it never uses.
            return torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        return self._values()

    def _values(self) -> Tensor:
        raise NotImplementedError

    # What does not pass through the dispatcher.

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:
            self.values_or_raise().data = value

    def detach(self) -> Tensor:
        return self

    def share_memory_(self) -> Tensor:
        return self

    def tolist(self) -> Any:
        return self.values_or_raise().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.values_or_raise().numpy(force=force)

    def data_ptr(self) -> int:
        return self.values_or_raise().data_ptr()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.values_or_raise().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.values_or_raise().__reduce_ex__(protocol)

    @staticmethod
    def on_values(func: Any, args: Any, kwargs: dict[str, Any] | None) -> Any:
        args, kwargs = tree_map_only(Placeholder, lambda p: p.values_or_raise(), (args, kwargs or {}))
        return func(*args, **kwargs)


class Consumed(Placeholder):
    """Left by a step until `zero_grad`. Stray gradients that arrive meanwhile could never be used, and are dropped."""

    name_of_parameter: str
    slot: "weakref.ref[Slot]"
    owner: "weakref.ref[Owner]"

    @classmethod
    def of(cls, slot: Slot, owner: Owner) -> "Consumed":
        placeholder = cls.shaped_like(slot.param)
        placeholder.name_of_parameter = slot.name
        placeholder.slot, placeholder.owner = weakref.ref(slot), weakref.ref(owner)
        return placeholder

    def _values(self) -> Tensor:
        raise RuntimeError(
            f"The gradient of {self.name_of_parameter} was consumed by its optimizer's last step. Read or clip a "
            "player's gradients between backward and step, or call `optimizer.zero_grad()` right after each step."
        )

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        """`module.to` assigns what it has converted."""
        if value is not self and (slot := self.slot()) is not None:
            slot.param.grad = value

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<gradient of {self.name_of_parameter}, consumed by step>"

    @classmethod
    @uncompiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0]
        if isinstance(first, cls) and (owner := first.owner()) is not None and (slot := first.slot()) is not None:
            if func in (aten.add_.Tensor, aten.add.Tensor) and torch_private.in_backward():
                return first
            if func is torch_private.to_copy and _is_converted(slot.param, first, kwargs or {}):
                return owner.consumed(slot, anew=True)
            if func is aten.zero_.default:
                owner.set_to_zero(slot)
                return first
        return cls.on_values(func, args, kwargs)


@dataclasses.dataclass(eq=False)
class Parts:
    """A gradient is the mean over ranks of `local`, plus what each rank has in `reduced` for its own elements.

    Under `shard_size`, it is the mean of `reduced` over the replicas that counts.
    """

    local: Tensor | None = None
    reduced: Tensor | None = None
    replicas_differ: bool = False
    # Once the user has been given the whole gradient, that tensor is all there is.
    whole: Tensor | None = None


class Pending(Placeholder):
    """A gradient that is spread over the ranks. Norms and scaling work on the parts; all else gathers it."""

    parts: Parts
    slot: "weakref.ref[Slot]"
    owner: "weakref.ref[ShardedOwner]"

    @classmethod
    def of(cls, slot: Slot, owner: ShardedOwner, local: Tensor | None) -> "Pending":
        placeholder = cls.shaped_like(slot.param)
        placeholder.parts, placeholder.slot, placeholder.owner = Parts(local), weakref.ref(slot), weakref.ref(owner)
        return placeholder

    def _values(self) -> Tensor:
        if self.parts.whole is None:
            owner, slot = self.current()
            self.parts.whole = owner.make_whole(slot)
        return self.parts.whole

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<sharded gradient of shape {tuple(self.shape)}>"

    def current(self) -> tuple[ShardedOwner, Slot]:
        owner, slot = self.owner(), self.slot()
        if owner is None or slot is None or slot.param.grad is not self:
            raise RuntimeError(
                "This sharded gradient has been cleared, replaced or consumed since it was taken from `p.grad`. "
                "To keep a gradient for later, take `p.grad.clone()`."
            )
        return owner, slot

    @classmethod
    @uncompiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0]
        if not isinstance(first, cls) or first.parts.whole is not None:
            return cls.on_values(func, args, kwargs)
        owner, slot = first.current()
        parts = first.parts
        if func is aten.add_.Tensor and torch_private.in_backward() and not kwargs:
            owner.stream.note_writer()
            record_use([parts.local], first.device)
            # Autograd may hand the same tensor to several parameters.
            parts.local = args[1].clone() if parts.local is None else parts.local.to(widened(first.dtype)).add_(args[1])
        elif func is aten.zero_.default:
            first.parts = Parts()  # A backward that raised may have left reductions on their way to the old ones.
        elif func in _SCALINGS and not getattr(args[1], "ndim", 0) and not isinstance(args[1], Placeholder):
            owner.wait_for_copies()
            with owner.stream.entered():
                record_use([parts.local, args[1] if isinstance(args[1], Tensor) else None], first.device)
                for part in (parts.local, parts.reduced):
                    if part is not None:
                        func(part, args[1].to(part.device) if isinstance(args[1], Tensor) else args[1])
        elif func is aten.linalg_vector_norm.default and len(args) <= 2 and not kwargs and (*args, 2)[1] > 0:
            return owner.norm_of(slot, float((*args, 2)[1]))
        else:
            return cls.on_values(func, args, kwargs)
        owner.forget_norms()
        return first
