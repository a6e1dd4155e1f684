"""Keeping torch's compiler out of gan_zero, for users who compile a whole module or training step.

Every way in from such code is marked: the public calls, the hooks that torch calls, and the methods of our tensors.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Generic, ParamSpec, TypeVar, cast

import torch

_P = ParamSpec("_P")
_T = TypeVar("_T")


def uncompiled(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Make a function run eagerly, with all that it calls, except what was itself passed through `torch.compile`."""
    return cast(Callable[_P, _T], torch.compiler.disable(function))


class UncompiledContext(contextlib.ContextDecorator, Generic[_T]):
    """A context manager and decorator that is entered and left eagerly."""

    def __init__(self, make: Callable[[], contextlib.AbstractContextManager[_T]]) -> None:
        self._make = make
        self._open: list[contextlib.AbstractContextManager[_T]] = []  # As a decorator, it is entered for each call.

    @uncompiled
    def __enter__(self) -> _T:
        value = (context := self._make()).__enter__()
        self._open.append(context)
        return value

    @uncompiled
    def __exit__(self, *error: Any) -> bool | None:
        return self._open.pop().__exit__(*error)


def uncompiled_context(generator: Callable[_P, Iterator[_T]]) -> Callable[_P, UncompiledContext[_T]]:
    """`contextlib.contextmanager`, for a context that is entered and left eagerly. Its body may be compiled."""
    make = contextlib.contextmanager(generator)

    @functools.wraps(generator)
    def context(*args: _P.args, **kwargs: _P.kwargs) -> UncompiledContext[_T]:
        return UncompiledContext(functools.partial(make, *args, **kwargs))

    return uncompiled(context)
