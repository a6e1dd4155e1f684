"""The optimizers that users get back: their own objects, of a subclass of their own class."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gan_zero import torch_private
from gan_zero.uncompiled import uncompiled
from gan_zero.zero.optim.on_slices import OnSlices, SlicedParameter
from gan_zero.zero.optim.presenter import Presenter
from gan_zero.zero.optim.trial import own_methods
from gan_zero.zero.player import Player
from gan_zero.zero.state_dict import optimizer_state

_ATTRIBUTES = ("defaults", "param_groups", "state")  # We use these ourselves, even if a class makes them properties.


class PlayerOptimizer(Optimizer):
    """Its groups hold the model's real parameters, so schedulers, toggling and monitors need no change.

    Above stage 0, `state[parameter]` holds this rank's flat slice of each moment, or the whole ones on their owner.
    """

    # Methods work on `_player.optimizer`, since `self` may be Lightning's wrapper, which has a subclass of this class.
    _player: Player

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Collective. Updates this player alone, and consumes its gradients."""
        torch_private.note_step(self)
        if args and (args[0] is None or callable(args[0])):
            kwargs["closure"], args = args[0], args[1:]
        optimizer_state.slice_assigned(self._player)
        self._player.presenter.has_arguments = bool(args or kwargs.keys() - {"closure"})
        with self._player.observer.watching_step(self._player.name):
            return self._player.step(*args, **kwargs)

    @uncompiled
    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, *, parameters: Iterable[Tensor] | Tensor | None = None
    ) -> Tensor:
        """Collective. Clips the player's gradients, or those of `parameters`, and returns their norm before that."""
        return self._player.clip_norm(float(max_norm), float(norm_type), parameters)

    @uncompiled
    def clip_grad_value_(self, clip_value: float, *, parameters: Iterable[Tensor] | Tensor | None = None) -> None:
        """Collective. Clamps the player's gradients, or those of `parameters`."""
        self._player.clip_value(float(clip_value), parameters)

    @property
    @uncompiled
    def skipped_steps(self) -> int:
        """How many updates were skipped because the gradients were not finite."""
        return self._player.skips.total

    @uncompiled
    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The plain optimizer's state dict. Above stage 0 it is collective, and gathered to every rank's CPU."""
        return optimizer_state.plain_state_dict(self._player, *args, **kwargs)

    @uncompiled
    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """Takes the plain optimizer's state dict, and keeps this rank's slices."""
        return optimizer_state.load_plain(self._player, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Collective, as `state_dict` is. A pickle or a copy is a plain optimizer."""
        player = self._player
        with optimizer_state.as_in_plain_torch(player):
            attributes = optimizer_state.gather_slices_in(player.optimizer.__getstate__())
        kept = {name: value for name, value in attributes.items() if name != "_player"}
        return object.__new__, (player.optimizer_class,), kept


# Torch's own wrapper runs the step hooks, and schedulers look for these marks before adding theirs.
PlayerOptimizer.step = uncompiled(Optimizer.profile_hook_step(PlayerOptimizer.step))  # type: ignore[method-assign]
vars(PlayerOptimizer.step).update({"hooked": True, torch_private.WRAPPED_BY_SCHEDULER: True})


class _Underneath(Optimizer):
    """Comes after the user's class, so that an override there runs, and its `super()` ends up here."""

    @uncompiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for param in group["params"]:
                if set_to_none:
                    param.grad = None
                elif param.grad is not None:
                    param.grad.detach().zero_()


@functools.cache
def _subclass_of(cls: type[Optimizer]) -> type[PlayerOptimizer]:
    members: dict[str, Any] = {name: _presented(getattr(cls, name)) for name in own_methods(cls)}
    for name, member in inspect.getmembers_static(cls, lambda member: isinstance(member, property)):
        if name not in _ATTRIBUTES:
            members[name] = member.getter(_presented_getter(member.fget))
    members = {name: member for name, member in members.items() if name not in vars(PlayerOptimizer)}
    # Python takes the memory layout from the first base, and lets an object change its class only if that stays.
    layout = type(cls.__name__, (cls,), {})
    return type(cls.__name__, (layout, PlayerOptimizer, cls, _Underneath), members)


def _presented(function: Callable[..., Any]) -> Callable[..., Any]:
    """A method of the user's class, which finds its parameters and its state alike, as it does in a step."""

    @functools.wraps(function)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        player = self._player
        if player.presenter.is_running:
            return function(player.optimizer, *args, **kwargs)
        player.follow()
        with _running(presenter := player.presenter):
            args, kwargs = torch_private.tree_map(functools.partial(_as_argument, presenter), (args, kwargs))
            result = function(player.optimizer, *args, **kwargs)
        return _as_result(presenter, result)

    return uncompiled(method)


def _presented_getter(getter: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """One rank must be able to read a property alone, so whole weights are not gathered for it."""
    presented = _presented(getter)

    def get(self: Any) -> Any:
        if isinstance(presenter := self._player.presenter, OnSlices):
            return presented(self)
        with presenter.for_property():
            return getter(self._player.optimizer)

    return get


@contextlib.contextmanager
def _running(presenter: Presenter) -> Iterator[None]:
    """Lightning validates in inference mode, whose tensors could not be trained afterwards."""
    differentiates = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(differentiates), presenter.for_method():
        yield


def _as_argument(presenter: Presenter, value: Any) -> Any:
    """A closure runs the model, so it must find the weights as the optimizer has left them."""
    if callable(value) and not isinstance(value, type | nn.Module | Optimizer):
        return lambda *args, **kwargs: presenter.suspended()(value)(*args, **kwargs)
    return presenter.stand_in_for(value)


def _as_result(presenter: Presenter, result: Any) -> Any:
    if isinstance(result, contextlib.AbstractContextManager):
        return _Context(presenter, result)
    if inspect.isgenerator(result):
        return _items(presenter, result)
    if any(isinstance(leaf, SlicedParameter) for leaf in torch_private.tree_leaves(result)):
        return torch_private.tree_map_only(SlicedParameter, lambda shown: shown.elements.slot.param, result)
    return result


def _items(presenter: Presenter, generator: Iterator[Any]) -> Iterator[Any]:
    """What a method that yields returns. Its code runs for each item."""
    while True:
        with _running(presenter):
            found = list(itertools.islice(generator, 1))
        if not found:
            return
        yield _as_result(presenter, found[0])


class _Context(contextlib.ContextDecorator):
    """What a method such as `with optimizer.averaged():` returns. Its code runs on entering and on leaving."""

    def __init__(self, presenter: Presenter, inner: contextlib.AbstractContextManager[Any]) -> None:
        self._presenter, self._inner = presenter, inner

    @uncompiled
    def __enter__(self) -> Any:
        with _running(self._presenter):
            return self._inner.__enter__()

    @uncompiled
    def __exit__(self, *error: Any) -> Any:
        with _running(self._presenter):
            return self._inner.__exit__(*error)


def player_of(optimizer: Optimizer) -> Player | None:
    return vars(optimizer).get("_player")


def adopt(player: Player) -> None:
    """Convert the optimizer in place, so that every reference to it, a scheduler's too, stays good."""
    optimizer: Any = player.optimizer
    vars(optimizer).pop("step", None)  # A scheduler's wrapper, which calls the plain class's step.
    optimizer.__class__ = _subclass_of(optimizer.__class__)
    vars(optimizer)["_player"] = player
    optimizer_state.slice_existing(player)


def make_plain(optimizer: Optimizer) -> None:
    """Collective: undo `adopt`, for an optimizer that goes on to another engine."""
    if (player := player_of(optimizer)) is not None:
        optimizer.state = optimizer_state.gather(player)
        optimizer.__class__ = vars(optimizer).pop("_player").optimizer_class
        vars(optimizer).update(optimizer_state.gather_slices_in(vars(optimizer)))
