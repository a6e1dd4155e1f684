"""Changing somebody else's object for the length of a block."""

import contextlib
from collections.abc import Iterator, MutableMapping
from typing import Any

_ABSENT = object()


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
