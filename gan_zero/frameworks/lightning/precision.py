"""Subclasses of Lightning's precision plugins, which leave loss scaling and clipping to the players.

They derive from the class of the plugin that the user chose, because Lightning tells plugins apart with `isinstance`,
and saves their state under the name of their class.
"""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

from torch import Tensor, nn

from gan_zero.frameworks.lightning.namespace import lightning
from gan_zero.frameworks.scaler import Scaler, read_loss_scale
from gan_zero.zero.loss_scale import LossScale
from gan_zero.zero.optimizer import PlayerOptimizer
from gan_zero.zero.settings import Settings
from gan_zero.zero.stage3.weights import converting

if TYPE_CHECKING:
    from pytorch_lightning.plugins import Precision
else:
    Precision = object


def plugin_for(precision: str, plugins: Any, accelerator: Any) -> Any:
    """Return the plugin for a precision that a DeepSpeed config asks for. `plugins` is the module to take it from."""
    if precision.endswith("-true"):
        return plugins.HalfPrecision(precision)
    on_cpu = accelerator is not None and accelerator.name() == "cpu"
    return plugins.MixedPrecision(precision, "cpu" if on_cpu else "cuda")


class _DerivedPrecision(Precision):
    """A plugin that shares all the attributes of the user's, except for `scaler`. The user's is left as it is."""

    __slots__ = ("_original", "scaler")
    _original: Any
    scaler: Any

    @classmethod
    def of(cls, plugin: Any) -> Self:
        """Return a plugin that derives from both this class and that of `plugin`."""
        if isinstance(plugin, cls):
            return plugin
        base: Any = type(plugin)
        derived: Any = object.__new__(type(base)(base.__name__, (cls, base), {"__qualname__": base.__qualname__}))
        derived.__dict__ = vars(plugin)
        derived._original, derived.scaler = plugin, getattr(plugin, "scaler", None)  # noqa: SLF001
        return derived

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the user's plugin, to be derived from again, since pickle can't import the derived class."""
        mixin: Any = type(self).__bases__[0]
        return mixin.of, (self._original,)


class TrainerPrecision(_DerivedPrecision):
    """The plugin of `GANZeroStrategy`. It keeps the autocast and the hooks of the user's."""

    def first_loss_scale(self, settings: Settings) -> LossScale | None:
        """Return the loss scale to start from: the config's, or else the scaler's. "16-true" has no scaler."""
        own = read_loss_scale(self)
        return settings.new_loss_scale() if settings.precision == "16-true" or (own and settings.loss_scale) else own

    @contextlib.contextmanager
    def scaling_by(self, loss_scale: LossScale | None) -> Iterator[None]:
        """Show `loss_scale` as `scaler` for one run. The user's scaler then goes on from where that has got to."""
        if loss_scale is None or (own := self.scaler) is None:
            yield
            return
        self.scaler = Scaler(loss_scale)
        try:
            yield
        finally:
            own.load_state_dict(self.scaler.state_dict())
            self.scaler = own

    def pre_backward(self, tensor: Tensor, module: Any) -> Tensor:
        if isinstance(self.scaler, Scaler):  # The base class runs the hooks, and scales nothing.
            return lightning(self, "plugins").Precision.pre_backward(self, tensor, module)
        return super().pre_backward(tensor, module)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.scaler, Scaler):
            return lightning(self, "plugins").Precision.optimizer_step(self, *args, **kwargs)
        return super().optimizer_step(*args, **kwargs)

    def clip_gradients(self, optimizer: Any, clip_val: float = 0.0, gradient_clip_algorithm: Any = "norm") -> None:
        if not isinstance(optimizer, PlayerOptimizer):
            super().clip_gradients(optimizer, clip_val, gradient_clip_algorithm)
        elif clip_val > 0 and gradient_clip_algorithm == "value":
            optimizer.clip_grad_value_(clip_val)
        elif clip_val > 0:
            optimizer.clip_grad_norm_(clip_val)


class FabricPrecision(_DerivedPrecision):
    """The plugin of `FabricStrategy`.

    It must not override `backward`, or Fabric would refuse the gradient of a penalty.
    """

    def convert_module(self, module: nn.Module) -> nn.Module:
        """Convert the module, also where `init_module` has sharded it in another dtype."""
        with converting(module):
            return super().convert_module(module)

    @contextlib.contextmanager
    def without_scaler(self) -> Iterator[None]:
        """Have the plugin neither scale the loss nor skip overflows in this block, since the players do both."""
        scaler, self.scaler = self.scaler, None
        try:
            yield
        finally:
            self.scaler = scaler
