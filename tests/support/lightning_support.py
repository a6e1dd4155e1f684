"""Trainers for tests that run on the pooled ranks, and a scheduled GAN with its plain-torch twin."""

import gc
import logging

import pytorch_lightning as pl
import torch
from parity import SMALL
from plain_torch import Pair, d_loss, g_loss, two_optimizers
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
