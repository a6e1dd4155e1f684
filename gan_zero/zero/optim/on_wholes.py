"""An optimizer that needs all its tensors at once: every rank holds its whole state, and makes the whole update."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from gan_zero.zero.gradients.all_reduce import Pieces
from gan_zero.zero.layout import HALF, Slot, mask_of
from gan_zero.zero.optim.presenter import Presenter
from gan_zero.zero.stage3.parameter import raw_data, set_data, shard_of


class OnWholes(Presenter):
    def slices_state(self, slot: Slot) -> bool:
        return False

    def _helps_methods(self) -> bool:
        """Its state is in the dtype and on the device of the masters. If the parameters are too, they serve."""
        return not self.is_closed and any(map(self._has_other_master, self.slots))

    def _has_other_master(self, slot: Slot) -> bool:
        return slot.param.dtype in HALF or self.settings.offload_optimizer

    def _show(self, pieces: Pieces | None) -> None:
        self._stepped = set(pieces or ())
        self._in_place = {slot for slot in self.slots if self.settings.stage < 3 and not self._has_other_master(slot)}
        self._pieces = self._collect() if pieces is None else pieces
        self.weights.before_update(self.slots)
        with contextlib.ExitStack() as stack:
            for slot in self.slots:
                values = None if slot in self._in_place else self._whole(slot, slot.master)
                gradient = self._whole(slot, self._pieces[slot]) if slot in self._pieces else None
                stack.enter_context(holding(slot.param, values, gradient))
            self._stack = stack.pop_all()

    def _whole(self, slot: Slot, piece: Tensor | None) -> Tensor:
        empty = self.empty_master(slot)
        piece = empty if piece is None else piece.to(empty)
        return self.gather(slot, piece) if slot.sliced else piece

    def _hide(self) -> list[Slot]:
        written = [slot for slot in self.slots if self._take_back(slot) or slot in self._stepped]
        self._stack.close()
        self._pieces = {}
        self.gradients.drop_accumulators()  # Torch makes new ones for a parameter whose dtype has changed.
        return written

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

    def _publish(self, slots: list[Slot]) -> None:
        mask = self.group.agree(f'updating the weights of "{self.player}"', mask_of(slots))
        slots = [slot for slot in self.slots if slot.bit & mask]
        with torch.no_grad():
            self.weights.before_update([slot for slot in slots if slot in self._in_place])
        super()._publish(slots)


@contextlib.contextmanager
def holding(param: Tensor, values: Tensor | None, gradient: Tensor | None) -> Iterator[None]:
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
