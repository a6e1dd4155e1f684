"""Stage 3: the weights that a backward need not gather, because their forward saves nothing of them.

A bias is one, and so is an embedding's table, or a weight that is scaled before it is used. What a forward saves can
depend on a rank's shapes, so the ranks compare it once, after the first backward through that forward.
"""

import zlib
from collections.abc import Callable
from typing import NamedTuple

from gan_zero.comm.calls import Priority
from gan_zero.comm.group import Group


class Usage(NamedTuple):
    """One way in which a weight is used. All ranks describe it alike."""

    shard: int
    user: str  # The name of a module's class, or of an operation.
    requires_grad: bool
    is_autocast: bool


class UnsavedWeights:
    """The usages in which no rank has saved the weight. All ranks hold the same."""

    def __init__(self, group: Group, note_change: Callable[[int], None]) -> None:
        """`note_change` is `Reads.note`."""
        self._group, self._note_change = group, note_change
        self.agreed: dict[Usage, bool] = {}  # Whether any rank has saved the weight.
        self._new: dict[Usage, bool] = {}  # Whether this rank has.

    def note(self, usage: Usage, *, is_saved: bool) -> None:
        """Record whether this rank's forward saved the weight, now that a backward has reached it."""
        if usage not in self.agreed:
            self._note_change(zlib.crc32(repr(usage).encode()))
            self._new[usage] = is_saved or self._new.get(usage, False)

    def forget_new(self) -> None:
        """Drop the usages that the ranks have yet to compare, as they have run different modules."""
        self._new = {}

    def compare(self) -> None:
        """Agree on the usages that are new. If the ranks have not run the same ones, a later backward tries again."""
        if new := sorted(self._new.items()):
            self._new = {}
            digest = zlib.crc32(repr([usage for usage, _ in new]).encode())
            mask = sum(is_saved << bit for bit, (_, is_saved) in enumerate(new))
            union = self._group.try_agree(
                "comparing which weights were saved", mask, key=digest, priority=Priority.READING
            )
            if union is not None:
                self.agreed.update((usage, bool(union >> bit & 1)) for bit, (usage, _) in enumerate(new))
