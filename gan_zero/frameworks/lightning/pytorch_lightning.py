"""The public classes, on `pytorch_lightning`."""

import pytorch_lightning as pl
from lightning_fabric import strategies as fabric_strategies
from pytorch_lightning.strategies import DDPStrategy, StrategyRegistry

from gan_zero.frameworks.lightning import fabric, private
from gan_zero.frameworks.lightning.ema import AveragingCallback
from gan_zero.frameworks.lightning.load_from_checkpoint import open_directories
from gan_zero.frameworks.lightning.module.driver import Driver
from gan_zero.frameworks.lightning.module.module import Module
from gan_zero.frameworks.lightning.resume.checkpoint_choice import check_checkpoint_choice
from gan_zero.frameworks.lightning.strategy.strategy import Strategy
from gan_zero.training.ema import MovingAverage

private.check(pl.__name__)


class GANZeroStrategy(Strategy, DDPStrategy):
    __doc__ = Strategy.__doc__


class FabricStrategy(fabric.Strategy, fabric_strategies.DDPStrategy):
    __doc__ = fabric.Strategy.__doc__

    backward = fabric.backward_disguised_as(fabric_strategies.Strategy)


class EMA(AveragingCallback, pl.Callback):
    __doc__ = MovingAverage.__doc__


class ScheduleDriver(Driver, pl.Callback):
    __doc__ = Driver.__doc__


class GANZeroModule(Module, pl.LightningModule):
    __doc__ = Module.__doc__
    _driver_class = ScheduleDriver


GANZeroStrategy.register_strategies(StrategyRegistry)
open_directories(pl.__name__)
check_checkpoint_choice(pl.__name__)
