"""Under Lightning, accelerate and Fabric, stages 0 and 1 send an update's gradients once, during its last backward."""

import contextlib

import pytest
import pytorch_lightning as pl
import torch
from accelerate_scripts import forget_accelerate, make  # noqa: F401
from lightning_fabric import Fabric
from lightning_support import loader, trainer
from parity import SMALL, assert_same
from plain_torch import WIDTH, average_gradients, batches, mlp, sgd
from reductions import assert_overlapped, elements, recording

import gan_zero

PARTS, UPDATES = 2, 3


def network():
    torch.manual_seed(0)
    return mlp(WIDTH, 12, 12, 12, 12, 1)


def data():
    return [real for real, _ in batches(PARTS * UPDATES)]


class Automatic(pl.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def configure_optimizers(self):
        return sgd(self.parameters())

    def training_step(self, batch):
        return self.net(batch).square().mean()


class Manual(Automatic):
    def __init__(self, net):
        super().__init__(net)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer, is_last = self.optimizers(), batch_idx % PARTS == PARTS - 1
        with optimizer.toggle_model(sync_grad=is_last):
            self.manual_backward(super().training_step(batch) / PARTS)
        if is_last:
            optimizer.step()
            optimizer.zero_grad()


def automatic(net, stage):
    trainer(stage, accumulate_grad_batches=PARTS).fit(Automatic(net), loader(data()))


def manual(net, stage):
    trainer(stage).fit(Manual(net), loader(data()))


def accelerate(net, stage):
    accelerator = make(stage, gradient_accumulation_steps=PARTS)
    net, optimizer = accelerator.prepare(net, sgd(net.parameters()))
    for real in data():
        with accelerator.accumulate(net):
            accelerator.backward(net(real).square().mean())
            optimizer.step()
            optimizer.zero_grad()


def fabric(net, stage):
    owner = Fabric(accelerator="cpu", devices=2, strategy=gan_zero.FabricStrategy(stage=stage, deepspeed_config=SMALL))
    owner.launch()
    net, optimizer = owner.setup(net, sgd(net.parameters()))
    for count, real in enumerate(data(), 1):
        with owner.no_backward_sync(net) if count % PARTS else contextlib.nullcontext():
            owner.backward(net(real).square().mean() / PARTS)
        if count % PARTS == 0:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("stage", [0, 1])
@pytest.mark.parametrize("train", [automatic, manual, accelerate, fabric])
def test_accumulation_sends_once_and_during_the_last_backward(ranks, train, stage):
    def job():
        optimizer = sgd((plain := network()).parameters())
        for count, real in enumerate(data(), 1):
            (plain(real).square().mean() / PARTS).backward()
            if count % PARTS == 0:
                average_gradients(plain)
                optimizer.step()
                optimizer.zero_grad()
        with recording() as sent:
            train(net := network(), stage)
        assert_same(list(net.parameters()), list(plain.parameters()))
        assert_overlapped(sent, UPDATES * elements(net), len(sent) // UPDATES + UPDATES - 1)
        assert_overlapped(sent[-len(sent) // UPDATES :], elements(net))

    ranks(2).run(job)
