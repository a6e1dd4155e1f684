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

from gan_zero import activity, torch_private
from gan_zero.uncompiled import uncompiled
from gan_zero.zero.optim.on_sharded import OnShardedTensors
from gan_zero.zero.optim.runner import OptimizerRunner
from gan_zero.zero.optim.traits import own_methods
from gan_zero.zero.player import Player
from gan_zero.zero.state_dict import optimizer_state
from gan_zero.zero.tensor import ShardedTensor, gather_all

_ATTRIBUTES = ("defaults", "param_groups", "state")  # We use these ourselves, even if a class makes them properties.


class PlayerOptimizer(Optimizer):
    """What each of the user's optimizers becomes, beside its own class.

    Its groups hold the model's real parameters, so schedulers, toggling and monitors need no change. Above stage 0, the
    moments in `state[parameter]` are `ShardedTensor`s.
    """

    # Methods work on `_player.optimizer`, since `self` may be Lightning's wrapper, which has a subclass of this class.
    _player: Player

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Update this player alone, and consume its gradients. Collective."""
        return _step(self, self._player, self._player.step, args, kwargs)

    @uncompiled
    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, *, parameters: Iterable[Tensor] | Tensor | None = None
    ) -> Tensor:
        """Clip the player's gradients, or those of `parameters`, and return their norm before that. Collective."""
        with activity.Span("clip", activity.STEP):
            return self._player.clip_norm(float(max_norm), float(norm_type), parameters)

    @uncompiled
    def clip_grad_value_(self, clip_value: float, *, parameters: Iterable[Tensor] | Tensor | None = None) -> None:
        """Clamp the player's gradients, or those of `parameters`. Collective."""
        with activity.Span("clip", activity.STEP):
            self._player.clip_value(float(clip_value), parameters)

    @property
    @uncompiled
    def skipped_steps(self) -> int:
        """How many updates were skipped because the gradients were not finite."""
        return self._player.skips.total

    @uncompiled
    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Return the plain optimizer's state dict. Above stage 0 it is collective, and gathers to every rank's CPU."""
        player, runner = self._player, self._player.runner
        state_dict = optimizer_state.plain_state_dict(player, *args, **kwargs)
        is_users_copy = runner.shards_state and not (runner.is_running or runner.is_closed)
        if is_users_copy and not optimizer_state.has_own_code(player, "state_dict"):
            player.state_dict_copy.watch(state_dict)
        return state_dict

    @uncompiled
    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """Take the plain optimizer's state dict, and keep this rank's part of it."""
        return optimizer_state.load_plain(self._player, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle or copy as a plain optimizer with whole state. Collective, as `state_dict` is."""
        player = self._player
        with optimizer_state.reading(player):
            attributes = gather_all(player.optimizer.__getstate__(), "cpu")
        kept = {name: value for name, value in attributes.items() if name != "_player"}
        return object.__new__, (player.optimizer_class,), kept


# Torch's own wrapper runs the step hooks, and schedulers look for these marks before adding theirs.
PlayerOptimizer.step = uncompiled(Optimizer.profile_hook_step(PlayerOptimizer.step))  # type: ignore[method-assign]
vars(PlayerOptimizer.step).update({"hooked": True, torch_private.WRAPPED_BY_SCHEDULER: True})


class _BaseOverrides(Optimizer):
    """Replaces methods of torch's. It comes after the user's class, so that an override there runs and calls this."""

    @uncompiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        if (player := getattr(self, "_player", None)) is not None:
            player.gradient_norm.forget_unclipped()
        for group in self.param_groups:
            for param in group["params"]:
                if set_to_none:
                    param.grad = None
                elif param.grad is not None:
                    param.grad.detach().zero_()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if (player := player_of(self)) is not None:
            player.watch_added(self.param_groups[-1]["params"])


@functools.cache
def _subclass_of(cls: type[Optimizer]) -> type[PlayerOptimizer]:
    """Make the class that an optimizer of this class is given."""
    members: dict[str, Any] = {name: _wrapped(getattr(cls, name)) for name in own_methods(cls)}
    for name, member in inspect.getmembers_static(cls, lambda member: isinstance(member, property)):
        if name not in _ATTRIBUTES:
            members[name] = member.getter(_wrapped_getter(member.fget))
    members = {name: member for name, member in members.items() if name not in vars(PlayerOptimizer)}
    # Python takes the memory layout from the first base, and lets an object change its class only if that stays.
    layout = type(cls.__name__, (cls,), {})
    stepping = [base for base in cls.__mro__[1:] if "step" in vars(base) and base is not Optimizer]
    overrides = [_overriding_step(base) for base in stepping] if own_methods(cls) - {"step"} else []
    return type(cls.__name__, (layout, PlayerOptimizer, cls, *overrides, _BaseOverrides), members)


def _overriding_step(base: Any) -> type:
    """Make a class that comes just before this base, so that `super().step()` in any method is a step of the player."""

    def players_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _step(self, self._player, functools.partial(self._player.step_as, base), args, kwargs)

    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self._player.runner.swap is not None and self._player.runner.is_stepping:
            return base.step(self, *args, **kwargs)
        runs_hooks = getattr(base.step, "hooked", False)  # Torch wraps a `step` once its class has had an instance.
        return (Optimizer.profile_hook_step(players_step) if runs_hooks else players_step)(self, *args, **kwargs)

    return type(base.__name__, (base,), {"step": step})


def _step(
    optimizer: Optimizer, player: Player, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call a `step` of the optimizer's player, which takes any closure by name."""
    torch_private.note_step(optimizer)
    if args and (args[0] is None or callable(args[0])):
        kwargs["closure"], args = args[0], args[1:]
    with player.observer.watching_step(player.name):
        return step(*args, **kwargs)


def _wrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method of the user's class, so that it finds the masters in place of the parameters, as a step does."""

    @functools.wraps(function)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        player = self._player
        if player.runner.is_running:
            return function(player.optimizer, *args, **kwargs)
        player.shard_changes()
        with _running(runner := player.runner):
            args, kwargs = torch_private.tree_map(functools.partial(_as_argument, runner), (args, kwargs))
            result = function(player.optimizer, *args, **kwargs)
        return _as_result(runner, result)

    return uncompiled(method)


def _wrapped_getter(getter: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap a property likewise, unless that would gather whole weights. One rank must be able to read it alone."""
    wrapped = _wrapped(getter)

    def get(self: Any) -> Any:
        is_free = isinstance(self._player.runner.method_swap, OnShardedTensors)
        return wrapped(self) if is_free else getter(self._player.optimizer)

    return get


@contextlib.contextmanager
def _running(runner: OptimizerRunner) -> Iterator[None]:
    """Run a method outside inference mode, in which Lightning validates. Its tensors could not be trained later."""
    differentiates = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(differentiates), runner.running_method():
        yield


def _as_argument(runner: OptimizerRunner, value: Any) -> Any:
    """Return what a method gets for an argument. A closure runs the model, so it must find the real parameters."""
    if callable(value) and not isinstance(value, type | nn.Module | Optimizer):
        return lambda *args, **kwargs: runner.suspended()(value)(*args, **kwargs)
    return runner.swapped_for(value)


def _as_result(runner: OptimizerRunner, result: Any) -> Any:
    """Return what the caller gets for a method's result."""
    if isinstance(result, contextlib.AbstractContextManager):
        return _Context(runner, result)
    if inspect.isgenerator(result):
        return _items(runner, result)
    if any(runner.parameter_for(leaf) is not leaf for leaf in torch_private.tree_leaves(result)):
        return torch_private.tree_map_only(ShardedTensor, runner.parameter_for, result)
    return result


def _items(runner: OptimizerRunner, generator: Iterator[Any]) -> Iterator[Any]:
    """Yield the items of a method that is a generator, whose code runs for each of them."""
    while True:
        with _running(runner):
            found = list(itertools.islice(generator, 1))
        if not found:
            return
        yield _as_result(runner, found[0])


class _Context(contextlib.ContextDecorator):
    """Wraps what a method such as `with optimizer.averaged():` returns, whose code runs on entering and on leaving."""

    def __init__(self, runner: OptimizerRunner, inner: contextlib.AbstractContextManager[Any]) -> None:
        self._runner, self._inner = runner, inner

    @uncompiled
    def __enter__(self) -> Any:
        with _running(self._runner):
            return self._inner.__enter__()

    @uncompiled
    def __exit__(self, *error: Any) -> Any:
        with _running(self._runner):
            return self._inner.__exit__(*error)


def player_of(optimizer: Optimizer) -> Player | None:
    return vars(optimizer).get("_player")


def adopt(player: Player) -> None:
    """Convert the optimizer in place, so that every reference to it, a scheduler's too, stays good."""
    optimizer: Any = player.optimizer
    vars(optimizer).pop("step", None)  # A scheduler's wrapper, which calls the plain class's step.
    optimizer.__class__ = _subclass_of(optimizer.__class__)
    vars(optimizer)["_player"] = player
    optimizer_state.shard_existing(player)


def make_plain(optimizer: Optimizer) -> None:
    """Undo `adopt`, for an optimizer that goes on to another engine. That one reshards its state, entry by entry."""
    if player_of(optimizer) is not None:
        optimizer.__class__ = vars(optimizer).pop("_player").optimizer_class
