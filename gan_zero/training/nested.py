"""Replacing values inside a batch, which may nest them in collections and in the attributes of any object."""

import copy
import dataclasses
import types
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

LOOK_INSIDE: Any = object()  # What a `change` returns for a value that it leaves to the values inside it.

_NUMBERS_AND_TEXT = (str, bytes, int, float, types.NoneType)
# The model and the program are no part of a batch that refers to them.
_NOT_DATA = (Tensor, nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType)


def replace(batch: Any, change: Callable[[Any], Any]) -> Any:
    """Return the batch with `change(value)` in place of each value in it. The batch itself stays as it is.

    The collections around the values are always copied, so that the caller may edit them. Any other object is copied
    only if something in it changes. `change` is not asked about numbers and strings.
    """
    return _visit(batch, change, {}, in_object=False)


def _visit(value: Any, change: Callable[[Any], Any], done: dict[int, tuple[Any, Any]], *, in_object: bool) -> Any:
    """Do `replace`. `done` has each value so far by its `id`, with what takes its place."""
    if isinstance(value, _NUMBERS_AND_TEXT):
        return value
    if id(value) in done:
        return done[id(value)][1]
    done[id(value)] = value, value  # A cycle leads back to the original.
    if (result := change(value)) is LOOK_INSIDE and isinstance(value, _NOT_DATA):
        result = value
    elif result is LOOK_INSIDE:
        in_object = in_object or not is_collection(value)
        items, attributes = (
            {
                key: new
                for key, old in found.items()
                if (new := _visit(old, change, done, in_object=in_object)) is not old
            }
            for found in (_items(value), _attributes(value))
        )
        result = _copy_with(value, items, attributes) if items or attributes or not in_object else value
    done[id(value)] = value, result
    return result


def is_collection(value: Any) -> bool:
    """Return whether a value is plain data around other values, such as a tuple, a dict or a dataclass."""
    kinds = (Mapping, list, tuple, types.SimpleNamespace)
    return isinstance(value, kinds) or dataclasses.is_dataclass(value)


def contents(value: Any) -> list[tuple[Any, Any]]:
    """Return the values directly inside a value, each after its key, index or attribute name."""
    return [*_items(value).items(), *_attributes(value).items()]


def _items(value: Any) -> Mapping[Any, Any]:
    """Return the items of a built-in collection. One that is written in Python has its items in an attribute."""
    if isinstance(value, dict | types.MappingProxyType):
        return value
    return dict(enumerate(value)) if isinstance(value, list | tuple | deque) else {}


def _attributes(value: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(value)  # `None`, its `__dict__`, or a pair of that and its slots.
    return {
        name: each for part in (state if isinstance(state, tuple) else [state]) for name, each in (part or {}).items()
    }


def _copy_with(value: Any, items: Mapping[Any, Any], attributes: Mapping[str, Any]) -> Any:
    if isinstance(value, types.MappingProxyType):
        return types.MappingProxyType({**value, **items})
    if isinstance(value, tuple):
        make = getattr(type(value), "_make", type(value))
        return make([items.get(index, item) for index, item in enumerate(value)]) if items else value
    if type(value).__new__ is object.__new__:  # `copy` would go through its own `__getstate__` and `__getattr__`.
        twin, attributes = object.__new__(type(value)), _attributes(value) | dict(attributes)
    else:
        twin = copy.copy(value)
    for key, item in items.items():
        twin[key] = item
    for name, attribute in attributes.items():
        object.__setattr__(twin, name, attribute)  # It may be a frozen dataclass.
    return twin
