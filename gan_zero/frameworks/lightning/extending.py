"""Overriding methods of objects that Lightning has built already, and offers no way to replace."""

import functools
from typing import Any


def extend(instance: Any, mixin: type) -> None:
    """Give `instance` a subclass of its class, in which `mixin` comes first."""
    if not isinstance(instance, mixin):
        instance.__class__ = _subclass(instance.__class__, mixin)


def revert(instance: Any, mixin: type) -> None:
    if type(instance).__bases__[0] is mixin:
        instance.__class__ = type(instance).__bases__[1]


@functools.cache
def _subclass(base: type, mixin: type) -> type:
    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (base, mixin), self.__getstate__()

    # Checkpoints keep a callback's state under its qualified name.
    members = {"__qualname__": base.__qualname__, "__module__": base.__module__, "__reduce_ex__": reduce}
    return type(base)(base.__name__, (mixin, base), members)


def _blank(base: type, mixin: type) -> Any:
    return object.__new__(_subclass(base, mixin))
