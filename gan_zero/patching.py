"""Changes that last for one block: to somebody else's object, or to a list of hooks."""

import contextlib
from collections.abc import Iterator, MutableMapping
from typing import Any, TypeVar

_T = TypeVar("_T")
_ABSENT = object()


@contextlib.contextmanager
def registered(hooks: list[_T], hook: _T) -> Iterator[None]:
    """Put a hook at the front of a list, so that the innermost block's comes first."""
    hooks.insert(0, hook)
    try:
        yield
    finally:
        hooks.remove(hook)


@contextlib.contextmanager
def patched(owner: Any, **values: Any) -> Iterator[None]:
    """Set attributes of an object, a class or a module. One that it only inherited is deleted again afterwards."""
    before = {name: vars(owner).get(name, _ABSENT) for name in values}
    for name, value in values.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, value)


@contextlib.contextmanager
def patched_items(mapping: MutableMapping[str, Any], **values: Any) -> Iterator[None]:
    """Set entries of a mapping, such as `os.environ`. `None` removes one."""

    def assign(items: dict[str, Any]) -> None:
        for key, value in items.items():
            if value is None:
                mapping.pop(key, None)
            else:
                mapping[key] = value

    before = {key: mapping.get(key) for key in values}
    assign(values)
    try:
        yield
    finally:
        assign(before)
