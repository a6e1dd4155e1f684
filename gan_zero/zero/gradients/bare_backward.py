"""A plain `loss.backward()`, which ends as `zero.backward` does: with gradients that are the mean over the ranks."""

import contextlib
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import ClassVar

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from gan_zero import torch_private
from gan_zero.comm.group import Group
from gan_zero.uncompiled import uncompiled
from gan_zero.zero.layout import Slot

_numbers = itertools.count()


@dataclasses.dataclass(eq=False)
class Backward:
    """One backward, as one `ShardedState` sees it."""

    scale: float = 1.0  # What the loss was multiplied by.
    average_now: bool = True  # If not, `p.grad` may hold only this rank's gradient until the step.
    is_last: bool | None = None  # Whether its players' updates come before their next backward, if that is known.
    loss: Tensor | None = None  # Unless it is bare.
    is_bare: bool = False  # Whether autograd has already ended, in a call that was not this state's.
    is_foreign: bool = False  # Whether that call was another state's.
    key: int = 0  # Tells the states apart in an agreement.
    players: tuple[str, ...] = ()  # Those whose phase is open.
    reached: int = 0  # The mask of the parameters to which it has given a gradient so far.
    is_lone: bool | None = None  # Whether any other rank has left it out. `None` until its first agreement.
    on_arrival: Callable[[int], None] | None = None  # Gets a slot's bit whenever autograd has filled its `p.grad`.


class BareBackwards:
    """Notices the backwards that reach one state's parameters, and finishes those that the state did not run.

    To a state, the backward of another state is a bare one too. If a backward reaches several, they finish in the
    order in which they were made, which is the same on every rank.
    """

    _unwatched = 0
    _own: ClassVar[list[tuple["BareBackwards", Backward]]] = []  # The backwards that states are running.
    _bare: ClassVar[dict[int | Backward, dict["BareBackwards", Backward]]] = {}  # By autograd's id, or by one of those.

    def __init__(self, finish: "weakref.WeakMethod[Callable[[Backward], None]]", group: Group) -> None:
        """Start with no parameters. Collective."""
        self._finish, self._group = finish, group
        self._number = group.from_rank_0("the start of training", next(_numbers))
        self._hooks: dict[Slot, RemovableHandle] = {}
        self._early_hooks: list[RemovableHandle] = []

    @classmethod
    @contextlib.contextmanager
    def unwatched(cls) -> Iterator[None]:
        """Ignore the bare backwards in a block, such as those of code that one rank may run alone."""
        cls._unwatched += 1
        try:
            yield
        finally:
            cls._unwatched -= 1

    @classmethod
    def refuse_reading(cls, slot: Slot) -> None:
        """Raise if a hook reads a sharded gradient in a bare backward. Only ours can set this rank's part aside."""
        is_ours = any(slot in each._hooks for each, _ in cls._own)  # noqa: SLF001
        if not is_ours and not cls._unwatched and torch_private.in_backward() and has_users_hook(slot):
            raise RuntimeError(
                f"A hook reads the gradient of {slot.name} while a bare `loss.backward()` adds to it, and would not "
                "find this rank's own. Call `zero.backward(loss)`, or under Lightning `self.manual_backward(loss)`."
            )

    @contextlib.contextmanager
    def running(self, backward: Backward) -> Iterator[None]:
        """A context around one of the state's own backwards. At its end, any other states that it reached finish."""
        backward.key = self._number
        self._own.append((self, backward))
        try:
            yield
        finally:
            self._own.pop()
            others = self._bare.pop(backward, {})
        self._finish_all(others)

    def watch(self, slots: Iterable[Slot]) -> None:
        """Hook those of these parameters that are not watched yet."""
        self._hooks.update({slot: self._hook(slot) for slot in slots if slot not in self._hooks})
        while self._early_hooks:
            self._early_hooks.pop().remove()

    def watch_early(self, params: Iterable[Tensor]) -> None:
        """Watch parameters that have no slots yet, until the next call of `watch`."""
        arrive = functools.partial(_call, weakref.WeakMethod(self._arrive), 0)
        self._early_hooks += (p.register_post_accumulate_grad_hook(arrive) for p in params if p.requires_grad)

    def keep_hooks_last(self) -> None:
        """Move our hooks behind any that the user has added since, which must see the gradient before it leaves."""
        for slot, hook in self._hooks.items():
            if next(reversed(torch_private.accumulation_hooks(slot.param))) > hook.id:
                hook.remove()
                self._hooks[slot] = self._hook(slot)

    def close(self) -> None:
        self.watch(())
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def _hook(self, slot: Slot) -> RemovableHandle:
        """Have `_arrive` called whenever autograd has filled this `p.grad`."""
        arrive: weakref.WeakMethod[Callable[[int], None]] = weakref.WeakMethod(self._arrive)
        trainable = slot.param.requires_grad
        slot.param.requires_grad_(True)  # Hooks stay when it is frozen, but can't be added then.
        hook = slot.param.register_post_accumulate_grad_hook(functools.partial(_call, arrive, slot.bit))
        slot.param.requires_grad_(trainable)
        return hook

    def _arrive(self, bit: int) -> None:
        if own := next((backward for each, backward in self._own if each is self), None):
            own.reached |= bit
            if own.on_arrival is not None:
                own.on_arrival(bit)
        elif not self._unwatched:
            outer = self._own[-1][1] if self._own else None
            reached = self._bare.setdefault(outer, {}) if outer else self._reached_by_autograd()
            if self not in reached:
                scale = outer.scale if outer else 1.0
                reached[self] = Backward(scale, is_bare=True, is_foreign=outer is not None, key=self._number)
            reached[self].reached |= bit

    def _reached_by_autograd(self) -> dict["BareBackwards", Backward]:
        """Return the states that the running backward has reached. Checkpointing may nest several backwards."""
        if (running := torch_private.current_backward()) not in self._bare:
            self._bare[running] = {}
            torch_private.at_end_of_backward(callback := lambda: self._finish_all(self._bare.pop(running)))
            weakref.finalize(callback, self._count_if_failed, running)
        return self._bare[running]

    @staticmethod
    def _finish_all(reached: dict["BareBackwards", Backward]) -> None:
        for each, backward in sorted(reached.items(), key=lambda item: item[1].key):
            if (finish := each._finish()) is not None:  # noqa: SLF001
                finish(backward)

    @classmethod
    def _count_if_failed(cls, running: int) -> None:
        """Count a backward whose callback autograd has dropped without calling it, which it does after an error."""
        for each in cls._bare.pop(running, ()):
            each._group.count_failed_backward()  # noqa: SLF001


def has_users_hook(slot: Slot) -> bool:
    """Return whether a hook of the user's looks at `p.grad` during backward."""
    hooks = torch_private.accumulation_hooks(slot.param)
    return bool(hooks) and any(getattr(hook, "func", None) is not _call for hook in hooks.values())


@uncompiled
def _call(method: "weakref.WeakMethod[Callable[[int], None]]", bit: int, param: Tensor) -> None:
    if (arrive := method()) is not None and param.grad is not None:
        arrive(bit)
