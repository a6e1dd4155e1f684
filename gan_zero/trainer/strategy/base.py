"""What the strategy's mixins share."""

from typing import TYPE_CHECKING, Any

from gan_zero.ranks import Ranks
from gan_zero.zero.core import GANZero
from gan_zero.zero.settings import Settings

if TYPE_CHECKING:
    from pytorch_lightning.strategies import DDPStrategy
else:
    DDPStrategy = object


class StrategyBase(DDPStrategy):
    _settings: Settings
    _zero: GANZero | None = None

    @property
    def zero(self) -> GANZero:
        """The `GANZero` that trains the module, from the start of `fit`."""
        if self._zero is None:
            raise RuntimeError("Nothing is sharded yet. Call `fit`, `validate`, `test` or `predict` first.")
        return self._zero

    @property
    def _module(self) -> Any:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _ranks(self) -> Ranks:
        return Ranks(self._settings.collective_timeout)
