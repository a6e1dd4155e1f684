"""The user's precision plugin keeps its meaning under both strategies, and is not changed."""

import pickle

import lightning_fabric
import pytorch_lightning as pl
import torch
from lightning_support import PLAIN, Manual, loader, trainer
from parity import assert_same_weights
from plain_torch import batches

import gan_zero


class Doubling(pl.plugins.Precision):
    backwards = 0

    def backward(self, tensor, *args, **kwargs):
        self.backwards += 1
        super().backward(2 * tensor, *args, **kwargs)


def test_a_plugin_of_the_users_own_runs_as_under_ddp(ranks):
    def job():
        trainer(PLAIN, plugins=[Doubling()]).fit(expected := Manual(), loader(batches(2)))
        (run := trainer(2, plugins=[plugin := Doubling()])).fit(module := Manual(), loader(batches(2)))
        assert_same_weights(module, expected)
        assert isinstance(run.precision_plugin, Doubling) and type(plugin) is Doubling
        assert vars(plugin) == {"backwards": 4}

    ranks(2).run(job)


def test_fabrics_plugin_survives_the_pickling_that_starts_a_rank():
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    plugin = lightning_fabric.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    strategy = gan_zero.FabricStrategy(precision=plugin)
    copy = pickle.loads(pickle.dumps(strategy)).precision
    assert type(copy).__bases__ == type(strategy.precision).__bases__ and isinstance(copy, type(plugin))
    assert copy.scaler.get_scale() == 8 and plugin.scaler is scaler
