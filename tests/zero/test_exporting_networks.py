"""Tracing, scripting and exporting a network in the middle of its training."""

import contextlib
import copy
import io

import pytest
import torch
import torch.distributed as dist
from parity import assert_same, assert_same_weights, build, every_stage, shard, train
from plain_torch import Plain, batches

import gan_zero

pytestmark = pytest.mark.slow

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


def reloaded(package, exported):
    package.save(exported, file := io.BytesIO())
    file.seek(0)
    return package.load(file)


EXPORTERS = {
    "export": lambda network, z: reloaded(torch.export, torch.export.export(network, (z,), strict=False)).module(),
    "strict": lambda network, z: reloaded(torch.export, torch.export.export(network, (z,), strict=True)).module(),
}
if hasattr(torch.jit, "script"):
    EXPORTERS["trace"] = lambda network, z: reloaded(torch.jit, torch.jit.trace(network, z))
    EXPORTERS["script"] = lambda network, z: reloaded(torch.jit, torch.jit.script(network))
    EXPORTERS["copy"] = lambda network, z: torch.jit.script(copy.deepcopy(network))


def trained_twice(stage):
    (plain_model, optimizers), (zero, model) = build(), shard(stage)
    train(plain := Plain(plain_model, optimizers), plain_model, count=2)
    train(zero, model, count=2)
    return plain, zero, model


@every_stage
def test_one_rank_exports_and_training_goes_on(ranks, stage):
    def job():
        plain, zero, model = trained_twice(stage)
        (_, example), (_, z) = batches(2)
        with gan_zero.gathered(model.generator) if stage == 3 else contextlib.nullcontext():
            if dist.get_rank() == 0:
                for export in EXPORTERS.values():
                    assert_same(export(model.generator, example)(z), plain.model.generator(z))
        assert repr(model.generator[0].weight).startswith("Sharded parameter") == (stage == 3)
        train(plain, plain.model, count=2)
        train(zero, model, count=2)
        assert_same_weights(model, plain.model)

    ranks(2).run(job)


class Reader(torch.nn.Module):
    """It was built after sharding, and does not call its layer."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, z):
        return z @ self.layer.weight.t()


def test_a_sharded_network_names_the_way_to_export_it(ranks):
    def job():
        plain, zero, model = trained_twice(3)
        if dist.get_rank() == 0:
            for name in EXPORTERS.keys() - {"copy"}:
                for network in (model.generator, Reader(model.generator[0])):
                    with pytest.raises(RuntimeError, match=r"^A network .* exported.*gan_zero\.gathered") as caught:
                        EXPORTERS[name](network, batches(1)[0][1])
                    assert caught.type is RuntimeError
        train(plain, plain.model, count=1)
        train(zero, model, count=1)
        assert_same_weights(model, plain.model)

    ranks(2).run(job)


@needs_torchscript
def test_a_trace_that_outlives_gathered_follows_the_weights(ranks):
    def job():
        plain, zero, model = trained_twice(3)
        z, is_first = batches(1)[0][1], dist.get_rank() == 0
        notice = pytest.warns(UserWarning, match="TorchScript module shares") if is_first else contextlib.nullcontext()
        with notice, gan_zero.gathered(model.generator):
            network = torch.jit.trace(model.generator, z) if is_first else model.generator
        train(plain, plain.model, count=2)
        train(zero, model, count=2)
        assert_same(network(z), plain.model.generator(z))

    ranks(2).run(job)
