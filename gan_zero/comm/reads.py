"""Reads of sharded values that one rank may make alone.

Nothing that is sharded changes until all ranks join the next step. So a rank that needs the others' parts asks for them
in an agreement, and the others serve it from whichever agreement they are waiting in. Then they wait on.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

from gan_zero.comm.calls import Call, Request
from gan_zero.comm.group import Group


class Reads:
    """One owner's reads of one kind. All ranks make theirs between the same two agreements, and in the same order."""

    def __init__(
        self,
        group: Group,
        prepare: Callable[[Any], Callable[[], object] | None],
        reconcile: Callable[[], None] | None = None,
    ) -> None:
        """Both functions are methods, whose object is held weakly.

        Args:
            prepare: Given the key of another rank's read, it returns a function that runs the same collectives and
                discards their results. It returns `None` if this rank no longer has the values that are asked for.
            reconcile: Makes the owner's state alike on all ranks again. All call it, at the first other agreement
                after their `note`s have differed.
        """
        self._group = group
        if group.size > 1:
            self._agreement = group.connect().main
            methods = weakref.WeakMethod(prepare), reconcile and weakref.WeakMethod(reconcile)
            self._server = self._agreement.servers.add(*methods)

    def ask(self, what: str, key: Hashable, *, is_training: bool = False) -> bool:
        """Wait until the others are about to run the collectives of this read. Returns whether all ranks have asked.

        `key` is made of numbers and strings. Reads that are not part of training are served first.
        """
        if self._group.size == 1:
            return True
        agreement = self._agreement
        request, others = Request(self._server, key, is_training), agreement.trace.count_others()
        call = Call(what, 2 * agreement.open_blocks, request.digest(), others, request=request)
        return agreement.reach(call, in_pass=True) is not None

    def note(self, change: int | tuple[int, ...]) -> None:
        """Record a change of the owner's state that all ranks normally make. If they don't, they will `reconcile`."""
        if self._group.size > 1:
            self._agreement.trace.note(change)
