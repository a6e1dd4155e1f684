"""Finding the `GANZero` that trains a module, for the functions that are given only the module."""

import weakref
from typing import TYPE_CHECKING

from torch import nn

from gan_zero.zero.settings import DEFAULT_TIMEOUT

if TYPE_CHECKING:
    from gan_zero.zero.core import GANZero

_instances: list["weakref.ref[GANZero]"] = []


def register(zero: "GANZero") -> None:
    _instances[:] = [*(reference for reference in _instances if reference() is not None), weakref.ref(zero)]


def find(module: nn.Module | None) -> "GANZero | None":
    """The latest one whose model shares a parameter with `module`; with `None`, the latest of all."""
    for zero in (reference() for reference in reversed(_instances)):
        if zero is not None and (module is None or any(param in zero._slots for param in module.parameters())):
            return zero
    return None


def timeout_of(module: nn.Module | None) -> float:
    zero = find(module)
    return zero._settings.collective_timeout if zero else DEFAULT_TIMEOUT
