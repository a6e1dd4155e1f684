"""Converting between a framework's `GradScaler` and the loss scale that the players keep."""

from typing import Any

from torch import Tensor

from gan_zero.zero.loss_scale import LossScale
from gan_zero.zero.settings import Settings


class Scaler:
    """The interface of a `GradScaler` over the players' loss scale, for loops that use the framework's scaler."""

    def __init__(self, loss_scale: LossScale) -> None:
        self.loss_scale = loss_scale

    def get_scale(self) -> float:
        return self.loss_scale.scale

    def scale(self, output: Tensor) -> Tensor:
        return output * self.loss_scale.scale

    def is_enabled(self) -> bool:
        return True

    def unscale_(self, optimizer: Any) -> None:
        """Do nothing: gradients are unscaled as soon as their backward ends."""

    def state_dict(self) -> dict[str, Any]:
        state = dict(vars(self.loss_scale))
        state["_growth_tracker"] = state.pop("good_steps")
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loss_scale.restore({"scale": state["scale"], "good_steps": state["_growth_tracker"]})


def read_loss_scale(owner: Any) -> LossScale | None:
    """Return a `LossScale` with the state and the rule of `owner.scaler`, or `None` if it has no enabled one."""
    if (scaler := getattr(owner, "scaler", None)) is None or not scaler.is_enabled():
        return None
    rule = scaler.get_growth_factor(), scaler.get_backoff_factor(), scaler.get_growth_interval()
    return LossScale(scaler.get_scale(), *rule, good_steps=scaler.state_dict()["_growth_tracker"])


def refuse_two_loss_scales(settings: Settings, scale: LossScale | None) -> None:
    """Raise if the DeepSpeed config gives a loss scale, and the framework's scaler has been given options too."""
    if settings.loss_scale is not None and scale not in (None, LossScale()):
        raise ValueError(
            "The `fp16` section of the DeepSpeed config sets the loss scale, but the `GradScaler` has options of its "
            "own. Remove one of them."
        )
