"""`SlicedStorage`: the storage of a `ShardedTensor` of which each rank holds one run of elements.

Elementwise operators work on that run, and send nothing. Every rank has such a tensor, if only with an empty run, so
that all ranks take the same path through an optimizer's code.
"""

from typing import Any, Protocol

import torch
from torch import Tensor

from gan_zero.torch_private import tree_leaves, tree_map_only
from gan_zero.zero import operators
from gan_zero.zero.layout import Slot
from gan_zero.zero.tensor import (
    ALIASES,
    ShardedStorage,
    ShardedTensor,
    make_views,
    run_on_wholes,
    storage_of,
    strided_as,
)


class OptimizerAccess(Protocol):
    """What a `SlicedStorage` asks of the runner of the optimizer that it belongs to."""

    is_alone: bool

    @property
    def is_running(self) -> bool: ...

    def before_use(self) -> None: ...

    def after_operator(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None: ...

    def all_gather(self, slot: Slot, elements: Tensor) -> Tensor: ...

    def warn_of_gather(self, call: str) -> None: ...


class SlicedStorage(ShardedStorage):
    """This rank's `elements` of a tensor that is shaped and sliced as `slot` says."""

    def __init__(self, owner: OptimizerAccess, slot: Slot, elements: Tensor, *, is_temporary: bool = False) -> None:
        self.owner, self.slot, self.elements = owner, slot, elements
        # An operator's result is soon freed, so it keeps what is gathered, and later operators need not gather again.
        self.is_temporary = is_temporary
        self.is_written = False

    def tensor(self, shape: torch.Size | None = None) -> ShardedTensor:
        """Make a tensor of all of it, by default in the slot's shape."""
        return ShardedTensor.contiguous_of(self, self.slot.shape if shape is None else shape, self.elements)

    def describe(self) -> str:
        return f"for {self.slot.name}, {self.slot.size} elements on this rank"

    def local(self) -> Tensor:
        if self.whole is not None:
            self.elements.copy_(self.slot.own(self.whole.detach()))
        return self.elements

    def reshard(self) -> Tensor:
        """Keep only this rank's elements from now on, and return them."""
        elements = self.elements if self.whole is None else self.local()
        self.whole, self.is_temporary = None, False
        return elements

    def gather(self, tensor: ShardedTensor, *, keep: bool = False) -> Tensor:
        self.owner.before_use()
        if (whole := self.whole) is None:
            self.owner.warn_of_gather("a function")
            with torch.inference_mode(False):
                whole = self.owner.all_gather(self.slot, self.elements)
        if keep or self.is_temporary:
            self.whole = whole
        self.is_written |= keep
        return strided_as(whole, tensor)

    def after_write(self, *, was_whole: bool) -> None:
        if not (was_whole or self.is_temporary):
            self.reshard()

    def deep_copy(self, tensor: ShardedTensor) -> Tensor:
        return tensor.data.clone()

    def set_data(self, tensor: ShardedTensor, value: Tensor) -> None:
        self.owner.before_use()
        if value.numel() != self.slot.shape.numel():
            raise _refusal(f"resizes a tensor of {self.slot.name} by assigning `.data`")
        if not is_sliced(value) or storage_of(value).slot is not self.slot:
            whole = value.detach() if storage_of(value) is None else storage_of(value).gather(value, keep=True)
            storage = SlicedStorage(self.owner, self.slot, whole.new_empty(self.slot.size))
            storage.whole = whole.contiguous()
            value = storage.tensor(whole.shape)
        assert isinstance(value, ShardedTensor)
        tensor.become(value)

    def dispatch(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in ALIASES:
            return ShardedTensor.of(self, args[0])
        if torch.Tag.inplace_view in func.tags:
            raise _refusal(f"calls `{func.overloadpacket.__name__}` on a tensor of {self.slot.name}")
        if func.is_view:
            return make_views(func, args, kwargs, self.slot.shape.numel() * self.elements.itemsize)
        if func in operators.FACTORIES:
            return func(self.elements.new_empty(0, dtype=args[0].dtype), *args[1:], **kwargs)
        self.owner.before_use()
        result = self._compute(func, args, kwargs)
        self.owner.after_operator(func, args, kwargs, result)
        return result

    def _compute(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an operator on this rank's elements if those will do, and else on the whole values."""
        if func in operators.DRAWS and is_sliced(args[0]):
            drawn = func(self.elements.new_empty(args[0].shape), *args[1:], **kwargs)
            return _like(args[0], self.slot.own(drawn).clone()) if self.owner.is_running else drawn
        if operators.is_elementwise(func):
            arguments, written = operators.by_name(func, args, kwargs), operators.written_arguments(func)
            if self._may_stay_sliced(func, arguments, written) and (models := _models(arguments, written)) is not None:
                return _run_on_slices(func, arguments, written, models)
        if self.whole is None:
            self.owner.warn_of_gather(f"`{func.overloadpacket.__name__}`")
        return run_on_wholes(func, args, kwargs)

    def _may_stay_sliced(self, func: Any, arguments: dict[str, Any], written: tuple[str, ...]) -> bool:
        """Return whether an elementwise operator may take this rank's slice of its plain operands and of its result.

        Those are the same on every rank in the optimizer's code, and in an edit of its state. Elsewhere they may come
        from this rank's batch, as when a moment weighs a loss. A clone is whole there too, to be used as any tensor.
        """
        if self.owner.is_alone:  # The other ranks won't have their slices of the result.
            return False
        if self.owner.is_running or (written and not self.is_temporary):
            return True
        tensors = (leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor))
        return func is not torch.ops.aten.clone.default and all(isinstance(each, ShardedTensor) for each in tensors)


def covers_storage(value: Any) -> bool:
    """Return whether this is a tensor of all the elements of a `SlicedStorage`, in their order."""
    return (
        type(value) is ShardedTensor
        and type(storage := value.sharded_storage) is SlicedStorage
        and value.numel() == storage.slot.shape.numel()
        and value.dtype == storage.elements.dtype
        and value.is_contiguous()
    )


def is_sliced(value: Any) -> bool:
    """Return whether an elementwise operator can use this rank's elements in place of this tensor."""
    return covers_storage(value) and value.sharded_storage.whole is None


def _refusal(deed: str) -> RuntimeError:
    return RuntimeError(f"The code {deed}, which can't be done to a sharded one. Make a new tensor, or use stage 0.")


def _is_tensor_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], Tensor)


def _models(arguments: dict[str, Any], written: tuple[str, ...]) -> list[Any] | None:
    """Return a sliced operand that the others fit: one for each place in a `foreach` operator's lists, or just one.

    Returns `None` if the operands are sliced differently, or the result is larger, or it goes into an unsliced tensor.
    """
    lists = {name: value for name, value in arguments.items() if _is_tensor_list(value)}
    if lists and any(isinstance(value, ShardedTensor) for value in arguments.values()):
        return None
    lists = lists or {name: [value] for name, value in arguments.items() if isinstance(value, Tensor)}
    models = []
    for operands in zip(*lists.values(), strict=True):
        sliced = [is_sliced(operand) for operand in operands]
        models.append(model := operands[sliced.index(True)] if any(sliced) else None)
        for name, operand, is_part in zip(lists, operands, sliced, strict=True):
            if model is None:
                fits = not isinstance(operand, ShardedTensor)
            elif is_part:
                fits = operand.sharded_storage.slot is model.sharded_storage.slot and operand.shape == model.shape
            else:
                fits = name not in written and torch.broadcast_shapes(operand.shape, model.shape) == model.shape
            if not fits:
                return None
    return models


def _run_on_slices(func: Any, arguments: dict[str, Any], written: tuple[str, ...], models: list[Any]) -> Any:
    def elements_of(operand: Any, model: Any, name: str) -> Tensor:
        if is_sliced(operand):
            operand.sharded_storage.is_written |= name in written
            return operand.sharded_storage.elements
        if isinstance(operand, ShardedTensor):
            operand = operand.full_tensor()
        if model is None or not operand.ndim:
            return operand
        if operand.numel() == 1:
            return operand.reshape(1)
        return model.sharded_storage.slot.own(operand.expand(model.shape))

    over_lists = any(map(_is_tensor_list, arguments.values()))
    local = {name: value for name, value in arguments.items() if name != "memory_format"}
    for name, value in local.items():
        if _is_tensor_list(value):
            local[name] = [elements_of(operand, model, name) for operand, model in zip(value, models, strict=True)]
        elif isinstance(value, Tensor) and not over_lists:
            local[name] = elements_of(value, models[0], name)
    result = func(**local)
    if written:
        return operators.as_returned(result, arguments, written)
    if over_lists:
        return [_like(model, each) for model, each in zip(models, result, strict=True)]
    return tree_map_only(Tensor, lambda each: _like(models[0], each), result)


def _like(model: Any, elements: Tensor) -> Tensor:
    """Wrap this rank's elements of a result that is shaped and sliced like `model`, if there is one."""
    if model is None:
        return elements
    storage = model.sharded_storage
    return SlicedStorage(storage.owner, storage.slot, elements, is_temporary=True).tensor(model.shape)
