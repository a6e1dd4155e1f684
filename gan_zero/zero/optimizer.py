"""The optimizers that users get back: their own objects, of a subclass of their own class."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gan_zero import torch_private
from gan_zero.zero.player import Player
from gan_zero.zero.saving import optimizer_state


class PlayerOptimizer(Optimizer):
    """Its groups hold the model's real parameters, so schedulers, toggling and monitors need no change.

    Above stage 0, `state[parameter]` holds this rank's flat slice of each moment.
    """

    _player: Player

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Collective. Updates this player alone, and consumes its gradients."""
        torch_private.note_step(self)
        with self._player.observer.watching_step(self._player.name):
            return self._player.step(closure, **kwargs)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for param in group["params"]:
                if set_to_none:
                    param.grad = None
                elif param.grad is not None:
                    param.grad.detach().zero_()

    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, *, parameters: Iterable[Tensor] | Tensor | None = None
    ) -> Tensor:
        """Collective. Clips the player's gradients, or those of `parameters`, and returns their norm before that."""
        return self._player.clip_norm(float(max_norm), float(norm_type), parameters)

    def clip_grad_value_(self, clip_value: float, *, parameters: Iterable[Tensor] | Tensor | None = None) -> None:
        """Collective. Clamps the player's gradients, or those of `parameters`."""
        self._player.clip_value(float(clip_value), parameters)

    @property
    def skipped_steps(self) -> int:
        """How many updates were skipped because the gradients were not finite."""
        return self._player.skips.total

    def state_dict(self) -> dict[str, Any]:
        """The plain optimizer's state dict. Above stage 0 it is collective, and gathered to every rank's CPU."""
        state = self.state
        self.state = optimizer_state.gather(self._player)
        try:
            return super().state_dict()
        finally:
            self.state = state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the plain optimizer's state dict, and keeps this rank's slices."""
        optimizer_state.load_plain(self._player, state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise RuntimeError(
            "Parameters can't be added to an optimizer once it is sharded. Put them in a group from the start, with "
            "`requires_grad=False` until they should train."
        )


# Torch's own wrapper runs the step hooks, and schedulers look for these marks before adding theirs.
PlayerOptimizer.step = Optimizer.profile_hook_step(PlayerOptimizer.step)  # type: ignore[method-assign]
vars(PlayerOptimizer.step).update({"hooked": True, torch_private.WRAPPED_BY_SCHEDULER: True})


@functools.cache
def _subclass_of(cls: type[Optimizer]) -> type[PlayerOptimizer]:
    return type(cls.__name__, (PlayerOptimizer, cls), {})


def adopt(player: Player) -> PlayerOptimizer:
    """Convert the optimizer in place, so that every reference to it, a scheduler's too, stays good."""
    optimizer: Any = player.optimizer
    vars(optimizer).pop("step", None)  # A scheduler's wrapper, which calls the plain class's step.
    optimizer.__class__ = _subclass_of(optimizer.__class__)
    vars(optimizer)["_player"] = player
    optimizer_state.slice_existing(player)
    return optimizer


def make_plain(optimizer: Optimizer) -> None:
    """Collective: undo `adopt`, for an optimizer that goes on to another engine."""
    if isinstance(optimizer, PlayerOptimizer):
        optimizer.state = optimizer_state.gather(vars(optimizer)["_player"])
        optimizer.__class__ = vars(optimizer).pop("_player").optimizer_class
