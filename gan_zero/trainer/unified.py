"""The public classes, on `lightning.pytorch`."""

# The mixins are typed against the other namespace.
# mypy: disable-error-code="misc"

import lightning.pytorch as pl
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry

from gan_zero.trainer.ema import MovingAverage
from gan_zero.trainer.module.driver import Driver
from gan_zero.trainer.module.module import Module
from gan_zero.trainer.strategy.adapter import Strategy
from gan_zero.trainer.strategy.opening import open_directories


class GANZeroStrategy(Strategy, DDPStrategy):
    __doc__ = Strategy.__doc__


class EMA(MovingAverage, pl.Callback):
    __doc__ = MovingAverage.__doc__


class ScheduleDriver(Driver, pl.Callback):
    pass


class GANZeroModule(Module, pl.LightningModule):
    __doc__ = Module.__doc__
    _driver_class = ScheduleDriver


GANZeroStrategy.register_strategies(StrategyRegistry)
open_directories("lightning.pytorch", "lightning.fabric")
