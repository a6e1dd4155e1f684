"""Bad input is refused before training, with the fix, and the model is left as it was."""

import json
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from parity import build, every_stage, shard
from plain_torch import LATENT, WIDTH, Pair, adam, batches, d_loss, update
from torch import nn

import gan_zero
from gan_zero.zero.settings import Settings


def zero_optimization(**settings):
    return {"deepspeed_config": {"zero_optimization": settings}}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"stage": 4}, "0, 1, 2 or 3"),
        ({"stage": "2"}, "0, 1, 2 or 3"),
        ({"stage": 0, "offload_optimizer": True}, "Use stage 1, 2 or 3"),
        ({"offload_parameters": True}, "Use stage 3"),
        ({"offload_optimizer": "nvme"}, "True or False"),
        ({"collective_timeout": 0}, "above 0"),
        ({"deepspeed_config": {"gradient_clipping": -1.0}}, "`gradient_clipping` must be a norm"),
        ({"deepspeed_config": {"gradient_accumulation_steps": 4}}, "micro_batches"),
        ({"deepspeed_config": {"communication_data_type": "fp16"}}, "break exactness"),
        ({"deepspeed_config": {"pipeline": {}}}, "known to keep training exact. Remove it"),
        ({"deepspeed_config": "missing.json"}, "missing.json"),
        (zero_optimization(zero_quantized_gradients=True), "Quantized"),
        (zero_optimization(stage=3) | {"stage": 2}, "Pass `stage=3`"),
        (zero_optimization(reduce_buckets_size=1), "Did you mean `zero_optimization.reduce_bucket_size`"),
        (zero_optimization(reduce_bucket_size=0), "1 or more"),
        (
            zero_optimization(offload_optimizer={"device": "nvme"}),
            "NVMe offload is not supported.*offload_optimizer=True",
        ),
    ],
)
def test_bad_settings(arguments, message):
    with pytest.raises(ValueError, match=message):
        gan_zero.GANZeroStrategy(**arguments)
    with pytest.raises(ValueError, match=message):
        gan_zero.GANZero(*build(), **arguments)


def test_an_ordinary_deepspeed_file_is_read(tmp_path):
    zero = {"stage": 3, "overlap_comm": True, "reduce_bucket_size": 5e5, "prefetch_bucket_size": "auto"}
    zero |= {"offload_param": {"device": "cpu", "pin_memory": False}, "param_persistence_threshold": 10}
    path = tmp_path / "config.json"
    path.write_text(json.dumps({"gradient_clipping": 0.0, "fp16": {"enabled": False}, "zero_optimization": zero}))
    assert Settings.parse(path, stage=3) == Settings(
        stage=3,
        offload_parameters=True,
        pin_memory=False,
        overlap_comm=True,
        bucket_elements=500_000,
        persistent_elements=10,
    )


def wrapping(model):
    outer = adam(model.parameters())
    outer.base_optimizer = adam(model.parameters())
    return {"g": outer}


def patched(model):
    optimizer = adam(model.parameters())
    optimizer.step = lambda step=optimizer.step: step()
    return {"g": optimizer}


def tied_by_data(model):
    model.generator[2].bias.data = model.generator[0].bias.data[:11]
    return {"g": adam(model.parameters())}


@pytest.mark.parametrize(
    ("optimizers", "error", "message"),
    [
        (
            lambda m: {"g": adam(m.parameters()), "d": adam(m.discriminator.parameters())},
            ValueError,
            'discriminator.0.weight is in two optimizers, "g" and "d"',
        ),
        (lambda m: {"g": adam([nn.Parameter(torch.ones(2))])}, ValueError, "not a parameter of the model"),
        (wrapping, ValueError, "wraps another.*Pass the Adam itself"),
        (patched, ValueError, "register_step_pre_hook"),
        (tied_by_data, ValueError, "share memory"),
        (lambda m: [adam(m.parameters())], TypeError, "must map names"),
        (lambda m: {"g": adam(m.half().parameters())}, ValueError, "16-mixed"),
    ],
)
def test_bad_optimizers(optimizers, error, message):
    model, made = build(optimizers=optimizers)
    with pytest.raises(error, match=message):
        gan_zero.GANZero(model, made, stage=3)
    assert all(type(p) is nn.Parameter for p in model.parameters())


def test_a_lazy_module():
    with pytest.raises(ValueError, match="Run a lazy module once"):
        gan_zero.GANZero(Pair(nn.LazyLinear(WIDTH)), {})


def test_an_untested_deepspeed(ranks):
    def job():
        import deepspeed

        with (
            mock.patch.object(deepspeed, "__version__", "0.99.0"),
            pytest.raises(RuntimeError, match=r'0\.99\.0.*pip install "deepspeed>='),
        ):
            shard(2)

    ranks(1).run(job)


def test_mistakes_with_phases(ranks):
    def job():
        zero, model = shard(2)
        with pytest.raises(ValueError, match=r'no player "critic".*generator, discriminator'), zero.phase("critic"):
            pass
        with pytest.raises(RuntimeError, match="still open"), zero.phase("generator"), zero.phase("discriminator"):
            pass
        assert all(p.requires_grad for p in model.parameters())

    ranks(1).run(job)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_sparse_gradients(ranks, stage):
    def job():
        zero, model = shard(stage, lambda: Pair(nn.Embedding(LATENT, WIDTH, sparse=True)))
        with pytest.raises(RuntimeError, match="sparse=False"):
            update(zero, "generator", lambda: model.generator(torch.tensor([1])).sum())

    ranks(2).run(job, disposable=stage > 1)


@every_stage
def test_ranks_that_step_different_players_stop_with_the_cause(ranks, stage):
    def job():
        zero, model = shard(stage)
        real, z = batches()[0]
        zero.backward(d_loss(model, real, model.generator(z)))
        with pytest.raises(
            gan_zero.CollectiveError, match='rank 0: stepping "generator"; rank 1: stepping "discriminator"'
        ):
            list(zero.optimizers.values())[dist.get_rank()].step()

    ranks(2).run(job)
