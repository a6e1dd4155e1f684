"""DDP's `no_sync`: which gradients must read as this rank's own, because DDP would not have averaged them yet."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from gan_zero import torch_private
from gan_zero.patching import patched_items
from gan_zero.zero.layout import Slot, mask_of


@dataclasses.dataclass(eq=False)
class _Block:
    """One network's open `no_sync` block. It is also the forward hook that notices the network running in it."""

    mask: int
    skips_averaging: bool
    is_suspended: bool = False

    def __call__(self, network: nn.Module, args: Any) -> None:
        if torch.is_grad_enabled():
            self.skips_averaging = True


class NoSync:
    """The open `no_sync` blocks, and the gradients that they have left unsynced.

    A network's gradients are unsynced from a backward in its block until one outside reaches it, or until its step.
    """

    def __init__(self) -> None:
        self.unsynced = 0  # The mask of those gradients.
        self._blocks: dict[nn.Module, _Block] = {}
        self._networks: set[int] = set()  # The mask of each network that has had a block.

    @contextlib.contextmanager
    def block(self, network: nn.Module, mask: int, *, needs_forward: bool) -> Iterator[None]:
        """A block for the network of this mask. With `needs_forward`, as in DDP, it counts only if that runs in it."""
        if network in self._blocks:
            yield
            return
        self._networks.add(mask)
        self._blocks[network] = block = _Block(mask, skips_averaging=not needs_forward)
        hook = block if needs_forward else None
        try:
            # A hook with a new handle in every block would make a compiled caller compile again each time.
            with patched_items(torch_private.forward_pre_hooks(network), gan_zero_no_sync=hook):
                yield
        finally:
            del self._blocks[network]

    @contextlib.contextmanager
    def suspended(self, mask: int) -> Iterator[None]:
        """A context in which the blocks of the networks in this mask don't count."""
        blocks = [block for block in self._open_blocks() if block.mask & mask]
        for block in blocks:
            block.is_suspended = True
        try:
            yield
        finally:
            for block in blocks:
                block.is_suspended = False

    def covers(self, slots: Iterable[Slot], reached: int) -> bool:
        """Return whether a backward that has reached this mask has nothing to average, whatever other ranks reach."""
        if not (blocks := self._open_blocks()):
            return False
        if any(block.mask & reached and not block.skips_averaging for block in blocks):
            return False
        return not any(slot.param.requires_grad and not any(slot.bit & b.mask for b in blocks) for slot in slots)

    @property
    def blocked(self) -> int:
        """The mask of the networks that have an open block."""
        return functools.reduce(operator.or_, (block.mask for block in self._open_blocks()), 0)

    def still_unsynced(self, reached: int) -> int:
        """Return the mask of the unsynced gradients in whose networks a backward has reached nothing."""
        return self.unsynced & ~functools.reduce(operator.or_, (mask for mask in self._networks if mask & reached), 0)

    def note_backward(self, reached: int) -> None:
        """Bring `unsynced` up to date after a backward that has reached this mask."""
        self.unsynced = self.still_unsynced(reached)
        for block in self._open_blocks():
            if block.mask & reached and block.skips_averaging:
                self.unsynced |= block.mask

    def note_step(self, slots: Iterable[Slot]) -> None:
        if self.unsynced:
            self.unsynced &= ~mask_of(slots)

    def _open_blocks(self) -> list[_Block]:
        return [block for block in self._blocks.values() if not block.is_suspended]
