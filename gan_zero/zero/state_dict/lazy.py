"""`LazyDict`: an optimizer's state dict in a checkpoint, which is gathered only if a hook uses it."""

import collections
from collections.abc import Callable, Mapping
from typing import Any

from gan_zero import torch_private
from gan_zero.zero.state_dict.contents import fingerprint

_USES_OF_A_DICT = (
    "__contains__", "__delitem__", "__eq__", "__getitem__", "__ior__", "__iter__", "__len__", "__ne__", "__or__",
    "__repr__", "__reversed__", "__ror__", "__setitem__", "clear", "copy", "get", "items", "keys", "pop", "popitem",
    "setdefault", "update", "values",
)  # fmt: skip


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
        """Whether it has been filled, and changed since."""
        return self._get is None and fingerprint(self) != self._fingerprint

    def fill(self) -> None:
        if self._get is not None:
            dict.update(self, self._get())
            self._get = None
            self._fingerprint = fingerprint(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle as an `OrderedDict`, the one mapping that `torch.load(weights_only=True)` builds by a call."""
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
