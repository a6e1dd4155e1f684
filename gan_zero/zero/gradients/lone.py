"""Gradients that must be cleared and never used, such as those of a backward that one rank has made alone."""

import weakref
from collections.abc import Iterable

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from gan_zero.comm.errors import CollectiveError, by_text
from gan_zero.comm.group import Group
from gan_zero.uncompiled import uncompiled
from gan_zero.zero.gradients.storage import Parts, is_consumed, pending_storage
from gan_zero.zero.layout import Slot

ALONE = (
    "made a backward that other ranks did not, and did not clear the gradient of {} after it. Every rank must make the "
    "same calls to backward, step and clipping. If that backward was not for training, call `zero_grad()` right after "
    "it, or use `torch.autograd.grad`. If all ranks made it, they reached different parameters around a collective of "
    "your own, such as `SyncBatchNorm`'s: use stage 1."
)
SCALED = (
    "has a gradient of {} from the backward of another `GANZero`, `Accelerator` or `Fabric`, which carries that one's "
    "fp16 loss scale. Give all the networks to one of them, or call `zero_grad()` after that backward."
)


class LoneGradients:
    """Follows such gradients until they are cleared. If one is used first, the next step raises on all ranks."""

    def __init__(self) -> None:
        self._held: dict[Slot, weakref.ref[Tensor | Parts]] = {}
        self._hooks: dict[Slot, RemovableHandle] = {}
        self._cause = ALONE
        self._problem: str | None = None

    def add(self, slots: Iterable[Slot], cause: str) -> None:
        """Follow these gradients too. `cause` is the error, with a place for a parameter's name."""
        self._cause = cause
        for slot in [*self._held, *slots]:
            if (holder := _holder_of(slot)) is not None:
                self._held[slot] = weakref.ref(holder)
                if slot not in self._hooks and slot.param.requires_grad:
                    self._hooks[slot] = self._hook(slot)

    def forget_cleared(self, *, except_for: int = 0) -> None:
        """Stop following the gradients that have been cleared, except for those in a mask."""
        for slot in [slot for slot in self._held if not slot.bit & except_for]:
            self._forget_if_cleared(slot)

    def note_use(self) -> bool:
        """Note that gradients are being averaged. Returns whether `raise_on_all_ranks` is now due."""
        if self._held and self._problem is None:
            self._problem = self._cause.format(next(iter(self._held)).name)
        return self._problem is not None

    def raise_on_all_ranks(self, group: Group) -> None:
        """Raise the error of the ranks on which it is due. Collective."""
        problem, self._problem = self._problem, None
        ranks, problem = by_text(group.collect("reporting gradients that were not cleared", problem))[0]
        raise CollectiveError(f"{'The ranks are out of step: ' * (group.size > 1)}{ranks} {problem}")

    def forget_all(self) -> None:
        self._problem = None
        self._held.clear()
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def _hook(self, slot: Slot) -> RemovableHandle:
        """Look before a bare backward adds to the gradient. Afterwards nothing would show that it had been zeroed."""
        method, reference = weakref.WeakMethod(self._forget_if_cleared), weakref.ref(slot)
        return slot.param.register_hook(
            uncompiled(lambda _: None if (found := method()) is None else found(reference()))
        )

    def _forget_if_cleared(self, slot: Slot | None) -> None:
        if slot is None or slot not in self._held:
            return
        holder = _holder_of(slot)
        if holder is None or holder is not self._held[slot]() or (isinstance(holder, Tensor) and not holder.any()):
            del self._held[slot]
            if (hook := self._hooks.pop(slot, None)) is not None:
                hook.remove()


def _holder_of(slot: Slot) -> Tensor | Parts | None:
    """Return the object that holds a gradient's values. Clearing the gradient replaces it, or fills it with zeros."""
    if (storage := pending_storage(slot)) is not None:
        return storage.parts
    return None if is_consumed(slot.param.grad) else slot.param.grad
