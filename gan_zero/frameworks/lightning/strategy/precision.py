"""Lightning's precision plugin keeps autocast and the hooks, and hands loss scaling and clipping to the players."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from gan_zero.frameworks.lightning.extending import extend
from gan_zero.frameworks.lightning.namespace import lightning
from gan_zero.zero.loss_scale import LossScale
from gan_zero.zero.optimizer import PlayerOptimizer

if TYPE_CHECKING:
    from pytorch_lightning.plugins import Precision as Base
else:
    Base = object


class Scaler:
    """Stands where the `GradScaler` was, for loops that reach for it."""

    def __init__(self, scaler: Any) -> None:
        self.loss_scale = LossScale(
            scaler.get_scale(), scaler.get_growth_factor(), scaler.get_backoff_factor(), scaler.get_growth_interval()
        )

    def get_scale(self) -> float:
        return self.loss_scale.scale

    def scale(self, output: Tensor) -> Tensor:
        return output * self.loss_scale.scale

    def is_enabled(self) -> bool:
        return True

    def unscale_(self, optimizer: Any) -> None:
        """Gradients are unscaled as soon as their backward ends."""

    def state_dict(self) -> dict[str, Any]:
        state = dict(vars(self.loss_scale))
        state["_growth_tracker"] = state.pop("good_steps")
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loss_scale.restore({"scale": state["scale"], "good_steps": state["_growth_tracker"]})


class PlayerPrecision(Base):
    def pre_backward(self, tensor: Tensor, module: Any) -> Tensor:
        return lightning(self, "plugins").Precision.pre_backward(self, tensor, module)

    def optimizer_step(self, optimizer: Any, model: Any, closure: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        return lightning(self, "plugins").Precision.optimizer_step(self, optimizer, model, closure, **kwargs)

    def clip_gradients(self, optimizer: Any, clip_val: float = 0.0, gradient_clip_algorithm: Any = "norm") -> None:
        if not isinstance(optimizer, PlayerOptimizer):
            super().clip_gradients(optimizer, clip_val, gradient_clip_algorithm)
        elif clip_val > 0 and gradient_clip_algorithm == "value":
            optimizer.clip_grad_value_(clip_val)
        elif clip_val > 0:
            optimizer.clip_grad_norm_(clip_val)


def take_over(plugin: Any) -> LossScale | None:
    """Convert the plugin in place, and return its loss scale if it has one."""
    if not isinstance(plugin, PlayerPrecision):
        extend(plugin, PlayerPrecision)
        if (scaler := getattr(plugin, "scaler", None)) is not None and scaler.is_enabled():
            plugin.scaler = Scaler(scaler)
    scaler = getattr(plugin, "scaler", None)
    return scaler.loss_scale if isinstance(scaler, Scaler) else None
