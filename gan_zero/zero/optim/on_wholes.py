"""An optimizer that can't run on `ShardedTensor`s: every rank holds its whole state, and makes the whole update."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from gan_zero.zero.gradients.all_reduce import Pieces
from gan_zero.zero.layout import HALF, Slot, mask_of
from gan_zero.zero.optim.base import Swap
from gan_zero.zero.stage3.parameter import shard_of
from gan_zero.zero.weights.on_use import raw_data, set_data


class OnWholes(Swap):
    """The parameters stay in their groups, and hold the whole masters and gradients."""

    def layout_of(self, slot: Slot, key: str, value: Tensor) -> Slot | None:
        return None

    @property
    def is_needed_for_methods(self) -> bool:
        """Whether the parameters differ from the state in dtype or device. If not, methods use them as they are."""
        return not self.shards.is_closed and any(map(self._has_other_master, self.shards.slots))

    def swap_in(self, pieces: Pieces | None) -> None:
        shards = self.shards
        self._stepped = set(pieces or ())
        self._in_place = {
            slot for slot in shards.slots if shards.settings.stage < 3 and not self._has_other_master(slot)
        }
        self._pieces = shards.collect_gradients() if pieces is None else pieces
        shards.compare(shards.terms_before_method())
        shards.weights.before_update(shards.slots)
        with contextlib.ExitStack() as stack:
            for slot in shards.slots:
                values = None if slot in self._in_place else self._whole(slot, slot.master)
                gradient = self._whole(slot, self._pieces[slot]) if slot in self._pieces else None
                stack.enter_context(_holding(slot.param, values, gradient))
            self._stack = stack.pop_all()

    def swap_out(self) -> list[Slot]:
        written = [slot for slot in self.shards.slots if self._take_back(slot) or slot in self._stepped]
        self._stack.close()
        self._pieces = {}
        self.shards.gradients.drop_accumulators()  # Torch makes new ones for a parameter whose dtype has changed.
        return written

    def publish(self, written: list[Slot]) -> None:
        shards = self.shards
        mask = shards.group.agree(f'updating the weights of "{shards.player}"', mask_of(written))
        written = [slot for slot in shards.slots if slot.bit & mask]
        shards.weights.before_update([slot for slot in written if slot in self._in_place])  # For `p.data = new`.
        super().publish(written)

    def _has_other_master(self, slot: Slot) -> bool:
        return slot.param.dtype in HALF or self.shards.settings.offload_optimizer

    def _whole(self, slot: Slot, piece: Tensor | None) -> Tensor:
        empty = self.shards.empty_master(slot)
        piece = empty if piece is None else piece.to(empty)
        if slot.sliced and self.shards.group.shards.size == 1:
            piece = piece.clone()  # `_take_back` compares the optimizer's result with the master.
        return self.shards.all_gather(slot, piece) if slot.sliced else piece

    def _take_back(self, slot: Slot) -> bool:
        """Keep this rank's part of what the optimizer made. Returns whether that may differ from before."""
        values, master, gradient = raw_data(slot.param), slot.master, slot.param.grad
        if slot not in self._stepped and gradient is not None and (piece := self._pieces.get(slot)) is not None:
            piece.copy_((slot.own(gradient) if slot.sliced else gradient).view(piece.shape))
        if slot in self._in_place or master is None:
            return False
        if not slot.sliced:
            master.data = values  # The same tensor, unless the optimizer has assigned `p.data`.
            return True
        differs = slot in self._stepped or not torch.equal(master, slot.own(values))
        master.copy_(slot.own(values))
        return differs


@contextlib.contextmanager
def _holding(param: Tensor, values: Tensor | None, gradient: Tensor | None) -> Iterator[None]:
    """Make this a plain parameter with that gradient and, if there are any, those values."""
    cls, data, before = type(param), raw_data(param), param.grad
    param.grad = None
    if values is not None:
        param.__class__ = cls if shard_of(param) is None else nn.Parameter
        set_data(param, values)
    param.grad = gradient
    try:
        yield
    finally:
        is_cleared = gradient is not None and param.grad is None
        param.grad = None
        if values is not None:
            set_data(param, data)
            param.__class__ = cls
        param.grad = None if is_cleared else before
