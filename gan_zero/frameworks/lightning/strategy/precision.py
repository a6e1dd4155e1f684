"""Lightning's precision plugin keeps autocast and the hooks, and hands loss scaling and clipping to the players."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from gan_zero.frameworks.lightning.namespace import lightning
from gan_zero.frameworks.scaler import Scaler, read_loss_scale
from gan_zero.patching import patched
from gan_zero.zero.loss_scale import LossScale
from gan_zero.zero.optimizer import PlayerOptimizer
from gan_zero.zero.settings import Settings

_SCALING_STEPS = ("pre_backward", "optimizer_step")


def is_left_out(strategy: Any) -> bool:
    """Whether a `Trainer` is being built without `precision`. It keeps nothing that tells this from "32-true"."""
    constructor, frame = inspect.unwrap(lightning(strategy).Trainer.__init__).__code__, inspect.currentframe()
    while frame is not None and frame.f_code is not constructor:
        frame = frame.f_back
    return frame is not None and frame.f_locals["precision"] is None


def plugin_for(strategy: Any, precision: str) -> Any:
    """For the precisions that a DeepSpeed config can ask for."""
    plugins = lightning(strategy, "plugins")
    if precision.endswith("-true"):
        return plugins.HalfPrecision(precision)
    on_cpu = isinstance(strategy.accelerator, lightning(strategy, "accelerators").CPUAccelerator)
    return plugins.MixedPrecision(precision, "cpu" if on_cpu else "cuda")


def choose_loss_scale(plugin: Any, settings: Settings) -> LossScale | None:
    """The config's, or else that of the plugin's scaler. Lightning's "16-true" has no scaler."""
    own = read_loss_scale(plugin)
    return settings.new_loss_scale() if settings.precision == "16-true" or (own and settings.loss_scale) else own


@contextlib.contextmanager
def taken_over(plugin: Any, loss_scale: LossScale | None) -> Iterator[None]:
    """For one run. The plugin's own scaler then goes on from where `loss_scale` has got to."""
    with contextlib.ExitStack() as stack:
        # The module calls the plugin to clip, and no hook of the strategy comes between.
        stack.enter_context(patched(plugin, clip_gradients=functools.partial(_clip, plugin.clip_gradients)))
        if loss_scale is not None and getattr(plugin, "scaler", None) is not None:
            own, stand_in = plugin.scaler, Scaler(loss_scale)
            plain = lightning(plugin, "plugins").Precision  # It runs the hooks, and leaves scaling to the players.
            steps = {name: functools.partial(getattr(plain, name), plugin) for name in _SCALING_STEPS}
            stack.enter_context(patched(plugin, scaler=stand_in, **steps))
            stack.callback(lambda: own.load_state_dict(stand_in.state_dict()))
        yield


def _clip(
    clip_others: Callable[..., None], optimizer: Any, clip_val: float = 0.0, gradient_clip_algorithm: Any = "norm"
) -> None:
    if not isinstance(optimizer, PlayerOptimizer):
        clip_others(optimizer, clip_val, gradient_clip_algorithm)
    elif clip_val > 0 and gradient_clip_algorithm == "value":
        optimizer.clip_grad_value_(clip_val)
    elif clip_val > 0:
        optimizer.clip_grad_norm_(clip_val)
