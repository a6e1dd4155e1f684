"""`Edit`: the in-place operators that each rank can apply to its own parts of sharded gradients."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from gan_zero.torch_private.gradients import foreach_scalings, unscale_operator
from gan_zero.zero import operators
from gan_zero.zero.tensor import ShardedTensor, run_on_wholes, storage_of

aten = torch.ops.aten
_SCALINGS = (aten.mul_.Tensor, aten.mul_.Scalar, aten.div_.Tensor, aten.div_.Scalar, *foreach_scalings)


@dataclasses.dataclass(eq=False)
class Edit:
    """A call that changes each element of its `tensors` in place, by that element and a few numbers alone."""

    func: Any
    tensors: list[Tensor]
    is_foreach: bool
    args: tuple[Any, ...]  # Those after the tensors.
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Edit | None":
        """Return the call as an edit, if it is one: as `mul_(factor)` and `clamp_(-1, 1)` are, or their `foreach`."""
        first, rest = args[0], args[1:]
        if func is unscale_operator or func in _SCALINGS:
            is_edit = not any(isinstance(each, ShardedTensor) for each in rest)
            is_edit &= func is unscale_operator or not getattr(rest[0], "ndim", 0)
        else:
            writes_itself = storage_of(first) is not None and storage_of(kwargs.get("out")) is storage_of(first)
            options = (value for name, value in kwargs.items() if name != "out")
            is_edit = (
                operators.written_arguments(func) == ("out" if writes_itself else "self",)
                and not any(isinstance(each, Tensor | list) for each in (*rest, *options))
                and operators.is_elementwise(func)
                and func is not aten.zero_.default
            )
        is_foreach = isinstance(first, list)
        return cls(func, first if is_foreach else [first], is_foreach, rest, kwargs) if is_edit else None

    @property
    def is_scaling(self) -> bool:
        """Whether it can be made to each rank's share of a mean."""
        return self.func in _SCALINGS

    @property
    def is_unscaling(self) -> bool:
        """Whether it is a `GradScaler`'s, which also sets a flag if any element is not finite."""
        return self.func is unscale_operator

    @property
    def call(self) -> str:
        """The call with its numbers, which must be the same on all ranks."""
        numbers = (each for each in (*self.args, *self.kwargs.values()) if not isinstance(each, Tensor))
        return f"{self.func.overloadpacket.__name__}{tuple(numbers)}"

    def run(self, tensors: list[Tensor], *, on_wholes: bool = False) -> Any:
        """Make the call on these tensors in place of its own."""
        if not self.is_foreach and len(tensors) > 1:
            return [self.run([each]) for each in tensors]
        args = tensors if self.is_foreach else tensors[0], *self.args
        kwargs = self.kwargs | {"out": tensors[0]} if "out" in self.kwargs else self.kwargs
        return run_on_wholes(self.func, args, kwargs) if on_wholes else self.func(*args, **kwargs)

    def run_on_parts(self, parts: list[Tensor]) -> None:
        """Do `run` on plain tensors, of which the offloaded ones are on another device than the call's operands."""
        for device in dict.fromkeys(part.device for part in parts):
            moved = tuple(each.to(device) if isinstance(each, Tensor) else each for each in self.args)
            edit = Edit(self.func, self.tensors, self.is_foreach, moved, self.kwargs)
            edit.run([part for part in parts if part.device == device])
            if self.is_unscaling and moved[0] is not self.args[0]:
                self.args[0].copy_(moved[0])
