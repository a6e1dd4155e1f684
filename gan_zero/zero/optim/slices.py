"""A tensor that has its true shape, but holds only this rank's elements.

An elementwise operator runs on those. Any other gathers its operands first, so no result can differ from plain torch.
Every rank holds such a tensor, if only an empty one, so that all take the same path through an optimizer's code.
"""

import dataclasses
from typing import Any, Protocol

import torch
from torch import Tensor

from gan_zero import torch_private
from gan_zero.torch_private import tree_leaves, tree_map_only
from gan_zero.zero.layout import Slot
from gan_zero.zero.optim import operators


class Owner(Protocol):
    def prepare(self) -> None:
        """Values are about to be used."""

    def gather(self, slot: Slot, piece: Tensor) -> Tensor: ...

    def notice(self, call: str) -> None:
        """This call has needed whole tensors."""


@dataclasses.dataclass(eq=False)
class Elements:
    """What a `Slice` and its reshaped views share."""

    owner: Owner
    slot: Slot
    piece: Tensor
    whole: Tensor | None = None  # Once it has been written or viewed whole, `piece` is out of date.
    is_written: bool = False

    def read(self, *, to_edit: bool) -> Tensor:
        """Collective: all of them."""
        self.owner.prepare()
        whole = self.owner.gather(self.slot, self.piece) if self.whole is None else self.whole
        if to_edit:
            self.whole, self.is_written = whole, True
        return whole

    def settle(self) -> Tensor:
        """Keep only this rank's, and return them."""
        if self.whole is not None:
            self.piece.copy_(self.slot.own(self.whole.detach()))
            self.whole = None
        return self.piece


class Slice(Tensor):
    __torch_function__ = torch_private.no_torch_function
    elements: Elements

    @classmethod
    def of(cls, elements: Elements, shape: torch.Size | None = None) -> Any:
        shape, piece = elements.slot.shape if shape is None else shape, elements.piece
        made = torch_private.make_wrapper_subclass(cls, shape, dtype=piece.dtype, device=piece.device)
        made.elements = elements
        return made

    def whole(self, *, to_edit: bool = False) -> Tensor:
        """Collective."""
        whole = self.elements.read(to_edit=to_edit)
        return whole if whole.shape == self.shape else whole.view(self.shape)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<sharded tensor of shape {tuple(self.shape)}, for {self.elements.slot.name}>"

    # What does not pass through the dispatcher.

    @property
    def data(self) -> Tensor:
        return Slice.of(self.elements, self.shape)

    @data.setter
    def data(self, value: Tensor) -> None:
        owner, slot = self.elements.owner, self.elements.slot
        owner.prepare()
        if value.numel() != self.numel():
            raise cannot(f"resizes a tensor of {slot.name} by assigning `.data`")
        if not isinstance(value, Slice) or value.elements.slot is not slot:
            whole = value.whole(to_edit=True) if isinstance(value, Slice) else value.detach()
            value = Slice.of(Elements(owner, slot, whole.new_empty(slot.size), whole), whole.shape)
        assert isinstance(value, Slice)
        torch_private.data_property.__set__(self, value)
        self.elements = value.elements

    def tolist(self) -> Any:
        return self._exposed("tolist").tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._exposed("numpy").numpy(force=force)

    def data_ptr(self) -> int:
        return self._exposed("data_ptr").data_ptr()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self.data.clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.whole().__reduce_ex__(protocol)

    def _exposed(self, call: str) -> Tensor:
        self.elements.owner.notice(call)
        return self.whole(to_edit=True)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        arguments = operators.by_name(func, args, kwargs or {})
        first = next(leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Slice))
        elements = first.elements
        elements.owner.prepare()
        if func in operators.RESHAPES:
            return Slice.of(elements, func(torch.empty(first.shape, device="meta"), *args[1:]).shape)
        if func in operators.FACTORIES:
            return func(elements.piece, *args[1:], **kwargs or {})
        if func in operators.DRAWS:
            drawn = func(elements.piece.new_empty(first.shape), *args[1:], **kwargs or {})
            return _like(first, elements.slot.own(drawn).clone())
        if torch.Tag.inplace_view in func.tags:
            raise cannot(f"calls `{func.overloadpacket.__name__}` on a tensor of {elements.slot.name}")
        written = operators.written_arguments(func)
        if not operators.is_elementwise(func):
            elements.owner.notice(func.overloadpacket.__name__)
        elif (leaders := _leaders(arguments, written)) is not None:
            return _on_pieces(func, arguments, written, leaders)
        return _on_wholes(func, arguments, written)


torch_private.allow_foreach(Slice)


def cannot(deed: str) -> RuntimeError:
    return RuntimeError(
        f"The optimizer {deed}, which can't be done to a sharded one. Make a new tensor, or use stage 0."
    )


def _is_sharded(value: Any) -> bool:
    return isinstance(value, Slice) and value.elements.whole is None


def _is_tensor_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], Tensor)


def _leaders(arguments: dict[str, Any], written: tuple[str, ...]) -> list[Slice | None] | None:
    """For each place in a `foreach` operator's lists, or for the one of any other, a `Slice` that all operands fit.

    `None` if some do not fit: they are sliced differently, or the result is larger, or it goes into a whole tensor.
    """
    lists = {name: value for name, value in arguments.items() if _is_tensor_list(value)}
    if lists and any(isinstance(value, Slice) for value in arguments.values()):
        return None
    lists = lists or {name: [value] for name, value in arguments.items() if isinstance(value, Tensor)}
    leaders: list[Slice | None] = []
    for operands in zip(*lists.values(), strict=True):
        leaders.append(leader := next(filter(_is_sharded, operands), None))
        if leader is not None:
            for name, operand in zip(lists, operands, strict=True):
                if _is_sharded(operand):
                    fits = operand.elements.slot is leader.elements.slot and operand.shape == leader.shape
                else:
                    fits = name not in written and torch.broadcast_shapes(operand.shape, leader.shape) == leader.shape
                if not fits:
                    return None
    return leaders


def _on_pieces(func: Any, arguments: dict[str, Any], written: tuple[str, ...], leaders: list[Slice | None]) -> Any:
    def piece(operand: Tensor, leader: Slice | None, name: str) -> Tensor:
        if isinstance(operand, Slice):
            operand.elements.is_written |= name in written
            if operand.elements.whole is None:
                return operand.elements.piece
            operand = operand.whole()
        if leader is None or not operand.ndim:
            return operand
        return operand.reshape(1) if operand.numel() == 1 else leader.elements.slot.own(operand.expand(leader.shape))

    over_lists = any(map(_is_tensor_list, arguments.values()))
    local = {name: value for name, value in arguments.items() if name != "memory_format"}
    for name, value in local.items():
        if _is_tensor_list(value):
            local[name] = [piece(operand, leader, name) for operand, leader in zip(value, leaders, strict=True)]
        elif isinstance(value, Tensor) and not over_lists:
            local[name] = piece(value, leaders[0], name)
    result = func(**local)
    if written:
        return _as_returned(result, arguments, written)
    if over_lists:
        return [_like(leader, each) for leader, each in zip(leaders, result, strict=True)]
    return tree_map_only(Tensor, lambda each: _like(leaders[0], each), result)


def _on_wholes(func: Any, arguments: dict[str, Any], written: tuple[str, ...]) -> Any:
    wholes = {
        name: tree_map_only(Slice, lambda each, edit=name in written or func.is_view: each.whole(to_edit=edit), value)
        for name, value in sorted(arguments.items(), key=lambda item: item[0] not in written)
    }
    result = func(**wholes)
    return _as_returned(result, arguments, written) if written else result


def _as_returned(result: Any, arguments: dict[str, Any], written: tuple[str, ...]) -> Any:
    """An operator that writes to its operands returns those, or nothing."""
    if isinstance(result, Tensor):
        return arguments[written[0]]
    return result and tuple(arguments[name] for name in written)


def _like(leader: Slice | None, piece: Tensor) -> Tensor:
    if leader is None:
        return piece
    return Slice.of(Elements(leader.elements.owner, leader.elements.slot, piece), leader.shape)
