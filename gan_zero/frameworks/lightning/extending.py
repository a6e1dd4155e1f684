"""Overriding methods of objects that Lightning has built already, and offers no way to replace."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any


def extend(instance: Any, mixin: type) -> None:
    """Give `instance` a subclass of its class, in which `mixin` comes first."""
    if not isinstance(instance, mixin):
        instance.__class__ = _subclass(instance.__class__, mixin)


@contextlib.contextmanager
def extended(instance: Any, mixin: type) -> Iterator[None]:
    """Do `extend` for the length of a block."""
    own = instance.__class__
    extend(instance, mixin)
    try:
        yield
    finally:
        instance.__class__ = own


@functools.cache
def _subclass(base: type, mixin: type) -> type:
    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        """Pickle or copy it with its original class and without the mixin's fields, as nothing would undo them."""
        fields = inspect.get_annotations(mixin)
        state = {name: value for name, value in self.__getstate__().items() if name not in fields}
        return object.__new__, (base,), state

    # Checkpoints keep a callback's state under its qualified name.
    members = {"__qualname__": base.__qualname__, "__module__": base.__module__, "__reduce_ex__": reduce}
    return type(base)(base.__name__, (mixin, base), members)
