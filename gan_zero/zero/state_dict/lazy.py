"""What a checkpoint's dict holds in place of what is costly to get, because it is on disk or sharded."""

import collections
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from gan_zero import torch_private
from gan_zero.zero.gradients.placeholders import Placeholder
from gan_zero.zero.stage3.parameter import CONVERSIONS, WITHOUT_VALUES
from gan_zero.zero.state_dict.contents import fingerprint

_USES_OF_A_DICT = (
    "__contains__", "__delitem__", "__eq__", "__getitem__", "__ior__", "__iter__", "__len__", "__ne__", "__or__",
    "__repr__", "__reversed__", "__ror__", "__setitem__", "clear", "copy", "get", "items", "keys", "pop", "popitem",
    "setdefault", "update", "values",
)  # fmt: skip


class Lazy(Placeholder):
    """The user's code may treat it as any tensor. Only an operation that needs the values gets them."""

    loaded: Tensor | None = None  # Once set, this tensor is all there is.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(first := args[0], Lazy) and first.loaded is None:
            with torch_private.without_subclasses():
                if func in WITHOUT_VALUES and func not in (Tensor.requires_grad_, Tensor.new_tensor):
                    return func(*args, **kwargs)
                if func in CONVERSIONS and "memory_format" not in kwargs:
                    sample = torch.empty(0, dtype=first.dtype, device=first.device)
                    if func(sample, *args[1:], **kwargs) is sample:
                        return first
        return cls.on_values(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls.on_values(func, args, kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.values_or_raise())


class LazyDict(dict[Any, Any]):
    """A dict that is filled when it is first used."""

    label: str | None = None
    _get: Callable[[], Mapping[Any, Any]] | None = None
    _fingerprint = ""

    @classmethod
    def of(cls, label: str, get: Callable[[], Mapping[Any, Any]]) -> "LazyDict":
        lazy = cls()
        lazy.label, lazy._get = label, get
        return lazy

    @property
    def is_edited(self) -> bool:
        return self._get is None and fingerprint(self) != self._fingerprint

    def fill(self) -> None:
        if self._get is not None:
            dict.update(self, self._get())
            self._get = None
            self._fingerprint = fingerprint(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is an `OrderedDict`, the one mapping that `torch.load(weights_only=True)` builds by a call."""
        return collections.OrderedDict, (), None, None, iter(self.items())


def _filling_first(name: str) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        for each in args:
            if isinstance(each, LazyDict):
                each.fill()
        return getattr(dict, name)(*args, **kwargs)

    return method


for _name in _USES_OF_A_DICT:
    setattr(LazyDict, _name, _filling_first(_name))
# Torch's `tree_map` would take a subclass of `dict` for a leaf, and leave it as it is.
torch_private.register_pytree_node(
    LazyDict, lambda lazy: ([*lazy.values()], [*lazy]), lambda values, keys: dict(zip(keys, values, strict=True))
)
