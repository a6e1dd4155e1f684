"""An average that is made after a load has the saved values, whatever has become of the checkpoint since."""

import shutil

import pytest
import pytorch_lightning as pl
import torch
from lightning_fabric import Fabric
from lightning_support import loader, trainer
from parity import assert_same

import gan_zero

DECAY = 0.5
WIDTH = 1201  # Several megabytes of weights, so that a reader has not cached the average with its neighbours.


def build():
    torch.manual_seed(0)
    network = torch.nn.Linear(WIDTH, WIDTH)
    return network, torch.optim.SGD(network.parameters(), 1.0)


def loss_of(network):
    """Every gradient of it is 1."""
    return network(torch.ones(WIDTH)).sum()


def assert_average_of_one_step(ema, network):
    with ema.applied():
        found = [param.detach().clone() for param in network.parameters()]
    assert_same(found, [param.detach() - (1 - DECAY) for param in build()[0].parameters()])


def delete(path):
    torch.distributed.barrier()
    if torch.distributed.get_rank() == 0:
        shutil.rmtree(path)
    torch.distributed.barrier()


@pytest.mark.parametrize(("stage", "fate"), [(2, "replaced"), (3, "deleted")])
def test_in_a_loop_of_ones_own(ranks, tmp_path, stage, fate):
    def start(stage):
        network, optimizer = build()
        return gan_zero.GANZero({"g": network}, {"g": optimizer}, stage=stage), network

    def job():
        zero, network = start(1)
        ema = zero.ema("g", decay=DECAY)
        with zero.phase("g") as optimizer:
            zero.backward(loss_of(network))
            optimizer.step()
        ema.update()
        zero.save(path := tmp_path / "run")
        zero, network = start(stage)
        zero.load(path)
        zero.save(path) if fate == "replaced" else delete(path)
        assert_average_of_one_step(zero.ema("g", decay=DECAY), network)

    ranks(2).run(job)


def test_under_fabric(ranks, tmp_path):
    def start():
        fabric = Fabric(accelerator="cpu", devices=2, strategy=gan_zero.FabricStrategy(stage=3))
        fabric.launch()
        network, optimizer = fabric.setup(*build())
        return fabric, {"network": network, "optimizer": optimizer}

    def job():
        fabric, state = start()
        ema = fabric.strategy.zero.ema("model_0", decay=DECAY)
        fabric.backward(loss_of(state["network"]))
        state["optimizer"].step()
        ema.update()
        fabric.save(path := tmp_path / "run", state)
        fabric, state = start()
        fabric.load(path, state)
        fabric.save(path, state)
        assert_average_of_one_step(fabric.strategy.zero.ema("model_0", decay=DECAY), state["network"])

    ranks(2).run(job)


class Wide(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.optimizer = build()

    def configure_optimizers(self):
        return self.optimizer

    def training_step(self, batch):
        return loss_of(self.network)

    test_step = training_step


def test_when_a_trainer_evaluates(ranks, tmp_path):
    def job():
        (run := trainer(2, callbacks=[gan_zero.EMA("network", decay=DECAY)])).fit(Wide(), loader([0]))
        run.save_checkpoint(path := tmp_path / "run")
        ema, module = gan_zero.EMA("network", decay=DECAY), Wide()
        deleting = pl.callbacks.LambdaCallback(on_test_start=lambda *args: delete(path))
        trainer(2, callbacks=[deleting, ema]).test(module, loader([0]), ckpt_path=path, verbose=False)
        assert_average_of_one_step(ema, module.network)

    ranks(2).run(job)


def test_a_saved_average_of_another_shape_is_refused(ranks, tmp_path):
    def start(width):
        fabric = Fabric(accelerator="cpu", devices=2, strategy=gan_zero.FabricStrategy())
        fabric.launch()
        fabric.setup(torch.nn.Linear(width, 2))
        network = torch.nn.Linear(2, 2)
        _, optimizer = fabric.setup(network, torch.optim.SGD(network.parameters()))
        fabric.strategy.zero.ema("model_0", decay=DECAY)
        return fabric, {"optimizer": optimizer}

    def job():
        fabric, state = start(4)
        fabric.save(tmp_path / "run", state)
        fabric, state = start(3)
        with pytest.raises(gan_zero.CheckpointError, match=r"model_0.weight has the shape \(2, 4\), not \(2, 3\)"):
            fabric.load(tmp_path / "run", state)

    ranks(2).run(job)
