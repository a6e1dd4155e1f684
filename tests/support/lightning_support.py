"""Trainers for tests that run on the pooled ranks, and a scheduled GAN with its plain-torch twin."""

import gc
import logging

import pytorch_lightning as pl
import torch
from parity import SMALL, assert_same, assert_same_optimizer, assert_same_weights
from plain_torch import Pair, batches, d_loss, g_loss, two_optimizers
from ranks_harness import layout

import gan_zero

PLAIN = "ddp_find_unused_parameters_true"


def trainer(stage, namespace=pl, strategy_class=gan_zero.GANZeroStrategy, **options):
    """`stage` may be the name of one of Lightning's own strategies."""
    gc.freeze()
    logging.getLogger(namespace.__name__).setLevel(logging.ERROR)
    strategy = stage if isinstance(stage, str) else strategy_class(stage=stage, deepspeed_config=SMALL)
    defaults = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "max_epochs": 1}
    defaults |= {"enable_model_summary": False, "use_distributed_sampler": False, "num_sanity_val_steps": 0}
    return namespace.Trainer(strategy=strategy, **{"accelerator": "cpu"} | layout() | defaults | options)


def loader(batches):
    return torch.utils.data.DataLoader(batches, batch_size=None)


def add_networks(module):
    torch.manual_seed(0)
    pair = Pair()
    module.generator, module.discriminator = pair.generator, pair.discriminator


def r1(model, real):
    real = real.detach().requires_grad_()
    (slope,) = torch.autograd.grad(model.discriminator(real).sum(), real, create_graph=True)
    return slope.square().sum(1).mean()


class Scheduled(gan_zero.GANZeroModule):
    def __init__(self, schedule=None):
        super().__init__(schedule=schedule)
        add_networks(self)

    def configure_optimizers(self):
        return list(two_optimizers(self).values())

    def generator_loss(self, batch):
        return g_loss(self, self.generator(batch[1]))

    def discriminator_loss(self, batch):
        return d_loss(self, batch[0], self.generator(batch[1]))

    def r1_loss(self, batch):
        return r1(self, batch[0])


class ManualLoop:
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        add_networks(self)

    def configure_optimizers(self):
        optimizers = list(two_optimizers(self).values())
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8) for optimizer in optimizers]

    def training_step(self, batch):
        (real, z), (opt_g, opt_d) = batch, self.optimizers()
        for optimizer, algorithm in ((opt_d, "norm"), (opt_g, "value")):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            fake = self.generator(z)
            self.manual_backward(d_loss(self, real, fake) if optimizer is opt_d else g_loss(self, fake))
            self.clip_gradients(optimizer, 0.05, algorithm)
            optimizer.step()
            self.untoggle_optimizer(optimizer)
        for scheduler in self.lr_schedulers():
            scheduler.step()

    def validation_step(self, batch):
        self.log("score", self.discriminator(self.generator(batch[1])).mean(), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return self.generator(batch[1])


class Manual(ManualLoop, pl.LightningModule):
    pass


def against_ddp(stage, make, script=lambda run, module: run.fit(module, loader(batches())), options=dict):
    runs, modules, results = [], [], []
    for strategy in (PLAIN, stage):
        runs.append(trainer(strategy, **options()))
        modules.append(make())
        results.append(script(runs[-1], modules[-1]))
    assert_same(results[1], results[0])
    assert_same_weights(modules[1], modules[0])
    assert runs[1].global_step == runs[0].global_step
    for optimizer, plain_optimizer in zip(runs[1].optimizers, runs[0].optimizers, strict=True):
        assert_same_optimizer(optimizer, plain_optimizer)
