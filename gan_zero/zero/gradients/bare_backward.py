"""A plain `loss.backward()`, which ends as `zero.backward` does: with gradients that are the mean over the ranks."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from gan_zero import torch_private
from gan_zero.comm.group import Group
from gan_zero.uncompiled import uncompiled
from gan_zero.zero.layout import Slot


class BareBackwards:
    """Notices such backwards, and at the end of each calls `finish` with the mask of the parameters that it reached."""

    _unwatched = 0

    def __init__(self, finish: "weakref.WeakMethod[Callable[[int], None]]", group: Group) -> None:
        self._finish, self._group = finish, group
        self._reached: dict[int, int] = {}  # For each running backward. Checkpointing may nest them.
        self._hooks: list[RemovableHandle] = []

    @classmethod
    @contextlib.contextmanager
    def unwatched(cls) -> Iterator[None]:
        """Ignore the backwards in a block: our own, and those of code that one rank may run alone."""
        cls._unwatched += 1
        try:
            yield
        finally:
            cls._unwatched -= 1

    @classmethod
    def refuse_reading(cls, slot: Slot) -> None:
        """Raise if a hook reads a sharded gradient in a bare backward. Only ours can set this rank's part aside."""
        if not cls._unwatched and torch_private.in_backward() and has_users_hook(slot):
            raise RuntimeError(
                f"A hook reads the gradient of {slot.name} while a bare `loss.backward()` adds to it, and would not "
                "find this rank's own. Call `zero.backward(loss)`, or under Lightning `self.manual_backward(loss)`."
            )

    def watch(self, slots: Iterable[Slot]) -> None:
        self._hooks += hook_gradients(slots, self._arrive)

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _arrive(self, bit: int) -> None:
        if self._unwatched or (finish := self._finish()) is None:
            return
        if (backward := torch_private.current_backward()) not in self._reached:
            self._reached[backward] = 0
            torch_private.at_end_of_backward(callback := lambda: finish(self._reached.pop(backward)))
            weakref.finalize(callback, self._count_if_failed, backward)
        self._reached[backward] |= bit

    def _count_if_failed(self, backward: int) -> None:
        """Count a backward whose callback autograd has dropped without calling it, which it does after an error."""
        if self._reached.pop(backward, None) is not None:
            self._group.count_failed_backward()


def hook_gradients(slots: Iterable[Slot], arrive: Callable[[int], None]) -> list[RemovableHandle]:
    """Have a method called with a slot's bit whenever autograd has filled its `p.grad`. Its object is held weakly."""
    hooks, method = [], weakref.WeakMethod(arrive)
    for slot in slots:
        trainable = slot.param.requires_grad
        slot.param.requires_grad_(True)  # Hooks stay when it is frozen, but can't be added then.
        hooks.append(slot.param.register_post_accumulate_grad_hook(functools.partial(_call, method, slot.bit)))
        slot.param.requires_grad_(trainable)
    return hooks


def has_users_hook(slot: Slot) -> bool:
    """Return whether a hook of the user's looks at `p.grad` during backward."""
    hooks = torch_private.accumulation_hooks(slot.param)
    return bool(hooks) and any(getattr(hook, "func", None) is not _call for hook in hooks.values())


@uncompiled
def _call(method: "weakref.WeakMethod[Callable[[int], None]]", bit: int, param: Tensor) -> None:
    if (arrive := method()) is not None and param.grad is not None:
        arrive(bit)
