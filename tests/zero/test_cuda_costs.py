"""What a steady iteration costs a GPU in waits and slow copies. Only the emulator can count them."""

import pytest
import torch
from parity import assert_same, check, shard
from plain_torch import LATENT, WIDTH, Pair, adam, alternate, batches, d_loss, g_loss, mlp
from processes import EMULATED

pytestmark = pytest.mark.gpu
OPTIMIZER, BOTH = {"offload_optimizer": True}, {"offload_optimizer": True, "offload_parameters": True}


def deep():
    return Pair(mlp(LATENT, *[37] * 7, WIDTH), mlp(WIDTH, *[37] * 7, 1))


def fused(model):
    return {name: adam(network.parameters(), fused=True) for name, network in model.named_children()}


@pytest.mark.skipif(not EMULATED, reason="reads the emulator's counters")
@pytest.mark.parametrize(
    ("stage", "options", "syncs"),
    [
        (1, {}, 0),
        (2, {}, 0),
        (3, {}, 0),
        (2, OPTIMIZER, 4),
        (2, OPTIMIZER | {"shard_size": 1, "precision": "bf16-true"}, 5),  # One more is the average's.
        (3, OPTIMIZER, 4),
        (3, {"offload_parameters": True}, 6),
        (3, BOTH, 6),
    ],
    ids=str,
)
def test_waits_pageable_copies_and_misaligned_collectives(ranks, stage, options, syncs):
    def job():
        from cuda_emulator import counters

        config = {"zero_optimization": {"stage3_param_persistence_threshold": 0, "reduce_bucket_size": 3000}}
        zero, model = shard(stage, deep, fused, "cuda", deepspeed_config=config, **options)
        ema, dtype = zero.ema("generator", decay=0.9), next(model.parameters()).dtype
        for real, z in [[each.to(dtype) for each in batch] for batch in batches(3, device="cuda")]:
            before = counters()
            for player, loss in {"discriminator": lambda m, fake: d_loss(m, real, fake), "generator": g_loss}.items():  # noqa: B023
                with zero.phase(player) as optimizer:
                    for part in z.split(3):
                        zero.backward(loss(model, model.generator(part)))
                    optimizer.step()
            ema.update()
        after = counters()
        zero.close()
        names = "host_syncs", "pageable_bytes", "misaligned_collectives"
        return [getattr(after, name) - getattr(before, name) for name in names]

    for waits, pageable, misaligned in ranks.on("cuda", 2).run(job, timeout=120):
        assert (max(waits, syncs), pageable, misaligned) == (syncs, 0, 0)


@pytest.mark.parametrize(
    ("stage", "options"), [(2, OPTIMIZER), (3, OPTIMIZER), (3, {"offload_parameters": True})], ids=str
)
def test_edits_that_keep_every_sum_reach_offloaded_masters(ranks, stage, options):
    def loop(run, model, index, real, z):
        alternate(run, model, index, real, z)
        if index % 2:
            weight = model.generator[2].weight
            weight.data.copy_(weight.data.flip(1))
            model.discriminator[0].weight.data[:2].neg_()

    ranks.on("cuda", 2).run(check, stage, loop, device="cuda", **options)


def test_an_average_of_bf16_weights_follows_offloaded_masters_and_edits(ranks):
    def job():
        found = []
        for options in ({}, OPTIMIZER):
            zero, model = shard(2, device="cuda", precision="bf16-true", **options)
            ema = zero.ema("generator", decay=0.5)
            for index, (real, z) in enumerate(batches(3, device="cuda")):
                alternate(zero, model, index, real.bfloat16(), z.bfloat16())
                model.generator[0].weight.data[index] = 1
                ema.update()
            with ema.applied():
                found.append([param.detach().clone() for param in model.generator.parameters()])
        assert_same(*found, rtol=0, atol=0)
        assert_same(found[1][0][0].float() > 0.8, torch.ones(LATENT, dtype=torch.bool))

    ranks.on("cuda", 2).run(job)
