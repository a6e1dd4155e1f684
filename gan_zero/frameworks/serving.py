"""Serving the ranks that read alone, before a framework's own collective, from which no rank could serve them."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from gan_zero.comm.group import Group
from gan_zero.uncompiled import uncompiled

_P = ParamSpec("_P")
_T = TypeVar("_T")


@uncompiled
def serve_readers(group: object = None) -> None:
    """Wait until no rank reads alone, before a collective on this process group. It is free while nothing is sharded.

    A collective of only some ranks waits for nobody.
    """
    ranks = Group()
    if ranks.size > 1 and (group is None or group is ranks.process_group):
        ranks.serve_readers("a barrier or another collective of the framework")


def serving_first(collective: Callable[_P, _T]) -> Callable[_P, _T]:
    """Return a function that calls `serve_readers` and then this one."""

    @functools.wraps(collective)
    def function(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        serve_readers()
        return collective(*args, **kwargs)

    return function
