"""Every release must open and resume `format-1-run`. Never write it again: add a checkpoint for each new format.

`Game` was trained on two ranks at stage 2, with `EMA("generator", decay=0.5)`, and saved after 4 of its 9 iterations:
in the middle of the second epoch, and between two lazy phases.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from resume_kit import trainer
from torch import nn
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from gan_zero import EMA, GANZeroModule, full_state_dict, load_weights
from gan_zero.checkpoint import Reader

SAVED = Path(__file__).with_name("format-1-run")
DATA = torch.arange(36.0).view(12, 3).sin()


def networks():
    """With weights that depend on no random generator."""
    pair = nn.ModuleDict({"generator": nn.Linear(3, 3), "discriminator": nn.Sequential(nn.Linear(3, 3), nn.Tanh())})
    for index, param in enumerate(pair.parameters()):
        param.data = (torch.arange(param.numel()) + 10.0 * index).cos().view(param.shape) / 2
    return pair


def optimizers(pair):
    generator = torch.optim.Adam(pair.generator.parameters(), 0.05, amsgrad=True)
    discriminator = torch.optim.SGD(pair.discriminator.parameters(), 0.1, momentum=0.9)
    return generator, discriminator, torch.optim.lr_scheduler.ExponentialLR(generator, 0.8)


def discriminator_loss(pair, real):
    return (F.softplus(pair.discriminator(pair.generator(real.flip(1)))) + F.softplus(-pair.discriminator(real))).mean()


def penalty_loss(pair, real):
    return pair.discriminator(real).square().mean()


def generator_loss(pair, real):
    return F.softplus(-pair.discriminator(pair.generator(real.flip(1)))).mean()


def loader(rank=None):
    sampler = DistributedSampler(DATA, 2, rank, shuffle=False)
    return StatefulDataLoader(DATA, 2, sampler=sampler)


class Game(GANZeroModule):
    discriminator_loss, penalty_loss, generator_loss = discriminator_loss, penalty_loss, generator_loss

    def __init__(self):
        penalty = {"name": "penalty", "player": "discriminator", "every": 3, "lazy": True}
        super().__init__({"phases": [{"name": "discriminator"}, penalty, {"name": "generator"}]})
        self.generator, self.discriminator = networks().values()

    def configure_optimizers(self):
        *both, scheduler = optimizers(self)
        return both, [{"scheduler": scheduler, "interval": "step"}]


def plain_torch(iterations):
    """The weights and the average, from one process that sees both ranks' batches."""
    pair = networks()
    generator, discriminator, scheduler = optimizers(pair)
    discriminator.param_groups[0]["lr"] *= 3 / 4
    average = {name: value.clone() for name, value in pair.generator.state_dict().items()}

    def update(optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    for iteration in range(iterations):
        real = DATA.split(4)[iteration % 3]
        update(discriminator, discriminator_loss(pair, real))
        if iteration % 3 == 0:
            update(discriminator, 3 * penalty_loss(pair, real))
        update(generator, generator_loss(pair, real))
        scheduler.step()
        average = {name: (average[name] + value) / 2 for name, value in pair.generator.state_dict().items()}
    return pair.state_dict(), average


def test_it_opens():
    Reader(SAVED).verify()
    weights, average = plain_torch(4)
    torch.testing.assert_close(load_weights(SAVED), weights)
    torch.testing.assert_close(load_weights(SAVED, submodule="generator", ema=True), average)
    torch.testing.assert_close(Game.load_from_checkpoint(SAVED).state_dict(), weights)


def test_it_resumes(ranks, tmp_path):
    def resume(stage):
        game, ema = Game(), EMA("generator", decay=0.5)
        trainer(tmp_path, stage=stage, callbacks=[ema], max_epochs=3).fit(game, loader(), ckpt_path=SAVED)
        with ema.applied():
            average = {name: value.clone() for name, value in game.generator.state_dict().items()}
        return full_state_dict(game), average

    for stage in (2, 3):
        torch.testing.assert_close(ranks(2).run(resume, stage)[0], plain_torch(9))
