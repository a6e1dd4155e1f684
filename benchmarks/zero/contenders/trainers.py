"""Under Lightning's `Trainer`. DDP and our strategy get the very same module."""

import functools
import itertools
import logging
from typing import Any

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.strategies import DDPStrategy
from torch import Tensor

import gan_zero
from zero.contenders.loop import Run, Weights
from zero.workloads import PLAYERS


class _Hosted(pl.LightningModule):
    """Lets `run.iterations` decide when training ends."""

    def host(self, run: Run) -> None:
        self.run, self.workload = run, run.workload

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return [self.workload.optimizer(player) for player in PLAYERS]

    def on_train_start(self) -> None:
        self.real = self.run.real()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> int | None:
        self.iteration = next(self.run.iterations, -1)
        return -1 if self.iteration < 0 else None


class _Manual(_Hosted):
    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch: Any) -> None:
        optimizers: Any = self.optimizers()
        for step in self.workload.due(self.iteration):
            optimizer = optimizers[PLAYERS.index(step.player)]
            self.toggle_optimizer(optimizer)
            self.manual_backward(self.workload.loss(step, self.real))
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)


def lightning_ddp(run: Run) -> Weights:
    strategy = DDPStrategy(find_unused_parameters=True, broadcast_buffers=False, gradient_as_bucket_view=True)
    _fit(run, _Manual(), strategy)
    return run.workload.state_dict


def strategy(run: Run, stage: int) -> Weights:
    return _fit_sharded(run, _Manual(), stage)


def scheduled(run: Run, stage: int) -> Weights:
    """`GANZeroModule` does more than the others: it logs each loss, and looks for gradients that are not finite."""

    class Scheduled(_Hosted, gan_zero.GANZeroModule):
        def loss(self, step: Any, batch: Any) -> Tensor:
            return self.workload.loss(step, self.real)

    module = Scheduled(schedule={"phases": [step._asdict() for step in run.workload.steps]})
    for step in run.workload.steps:
        setattr(module, f"{step.name}_loss", functools.partial(module.loss, step))
    return _fit_sharded(run, module, stage)


def _fit_sharded(run: Run, module: _Hosted, stage: int) -> Weights:
    _fit(run, module, gan_zero.GANZeroStrategy(stage=stage))
    return lambda: {name.removeprefix("workload."): value for name, value in gan_zero.full_state_dict(module).items()}


def _fit(run: Run, module: _Hosted, strategy: Any) -> None:
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    module.host(run)
    trainer = pl.Trainer(
        accelerator=run.device.type,
        devices=dist.get_world_size(),
        strategy=strategy,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, itertools.repeat(0))
