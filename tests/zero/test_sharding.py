"""That state is really sharded, and that an idle player is really left alone."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
from live_memory import live_bytes
from parity import assert_same, assert_same_weights, build, check, every_stage, held, shard, train
from plain_torch import (
    LATENT,
    WIDTH,
    Pair,
    Plain,
    adam,
    alternate,
    batches,
    d_loss,
    g_loss,
    mlp,
    sgd,
    two_optimizers,
    update,
)
from stage3_meters import sizes
from torch import nn

import gan_zero

WIDE = 201
LAYER_BYTES = 4 * WIDE * WIDE


def deep(**others):
    return Pair(mlp(LATENT, *[WIDE] * 13, WIDTH), mlp(WIDTH, *[WIDE] * 13, 1), **others)


def both_adam(model):
    return {name: adam(getattr(model, name).parameters()) for name in ("generator", "discriminator")}


@every_stage
@pytest.mark.parametrize("size", [1, 2, 3])
def test_each_rank_holds_its_share(ranks, size, stage):
    def job():
        zero, model = shard(stage, deep, both_adam, deepspeed_config=sizes(tiny=0))
        whole = 4 * sum(p.numel() for p in model.parameters())
        weights = live_bytes()
        train(zero, model, count=2)
        with gan_zero.gathered(model):  # It releases what stage 3 has gathered for the next pass.
            pass
        states = [state for optimizer in zero.optimizers.values() for state in optimizer.state.values()]
        moments = sum(held(entry).nbytes for state in states for entry in state.values())
        return weights / whole, (live_bytes() - weights) / (2 * whole), moments / (2 * whole)

    for weights, added, moments in ranks(size).run(job):
        assert weights == pytest.approx(1 / size if stage == 3 else 1, rel=0.02)
        assert added == pytest.approx(1 / size if stage else 1, rel=0.02)
        assert moments == pytest.approx(1 / size if stage else 1, rel=0.02)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_backward_leaves_a_share_of_the_active_players_gradients(ranks, stage):
    def job():
        zero, model = shard(stage, deep, both_adam)
        before = live_bytes()
        with zero.phase("generator"):
            zero.backward(g_loss(model, model.generator(batches()[0][1])))
            return (live_bytes() - before) / sum(p.nbytes for p in model.generator.parameters())

    assert ranks(2).run(job) == pytest.approx([0.5, 0.5], rel=0.02)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize(("window", "most"), [(2.25 * WIDE * WIDE, 7), ("auto", 16)])  # Three windows.
def test_stage_3_holds_few_layers_at_a_time_also_of_a_frozen_network(ranks, precision, window, most):
    def job():
        zero, model = shard(
            3,
            lambda: deep(teacher=mlp(WIDTH, *[WIDE] * 13, WIDTH).requires_grad_(False)),
            both_adam,
            deepspeed_config={"zero_optimization": {"stage3_prefetch_bucket_size": window}},
            precision=precision,
        )
        sharded, seen = live_bytes(), []
        whole = sum(p.nbytes for p in model.parameters())

        def measure(*_):
            seen.append(live_bytes() - sharded)

        model.discriminator[-1].register_forward_pre_hook(measure)
        for _, z in batches(3):  # The later passes prefetch.
            fake = model.generator(z).detach().requires_grad_()
            fake.register_hook(measure)
            with zero.phase("generator"):
                zero.backward(g_loss(model, model.teacher(fake)))
        return sharded / whole, max(seen) / LAYER_BYTES

    for share, layers in ranks(2).run(job):
        assert share == pytest.approx(0.5, rel=0.02)
        assert layers < most  # Of 36.


@every_stage
@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("idle", ["generator", "discriminator"])
def test_idle_player_is_untouched_bit_for_bit(ranks, size, stage, idle):
    def optimizers(model):
        return {
            "generator": adam(model.generator.parameters(), weight_decay=0.1),
            "discriminator": sgd(model.discriminator.parameters()),
        }

    def job():
        zero, model = shard(stage, optimizers=optimizers)
        train(zero, model, count=2)

        def state():
            return copy.deepcopy(
                {
                    name: (dict(getattr(model, name).state_dict()), o.state_dict()["state"])
                    for name, o in zero.optimizers.items()
                }
            )

        before = state()
        active = "generator" if idle == "discriminator" else "discriminator"
        for real, z in batches(3):
            update(
                zero,
                active,
                lambda real=real, z=z: d_loss(model, real, model.generator(z)) + g_loss(model, model.generator(z)),
            )
        after = state()
        assert_same(after[idle], before[idle], rtol=0, atol=0)
        assert not torch.equal(after[active][0]["0.weight"], before[active][0]["0.weight"])

    ranks(size).run(job)


def test_stage_1_only_watches_for_a_bare_backward_and_stage_3_hooks_no_empty_module(ranks):
    def job():
        _zero, model = shard(1)
        assert all(len(p._post_accumulate_grad_hooks) == 1 and not p._backward_hooks for p in model.parameters())
        assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
        _zero, model = shard(3)
        assert all(bool(module._forward_pre_hooks) == isinstance(module, nn.Linear) for module in model.modules())

    ranks(2).run(job)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    ("stage", "optimizer", "parameters"),
    [(1, True, False), (2, True, False), (3, True, False), (3, False, True), (3, True, True)],
)
def test_offload_is_exact(ranks, size, stage, optimizer, parameters):
    def loop(run, model, index, real, z):
        with run.phase("discriminator") as optimizer:
            run.backward(d_loss(model, real, model.generator(z)))
            run.backward(model.discriminator(real).square().mean())
            torch.nn.utils.clip_grad_norm_(model.discriminator.parameters(), 0.5)
            optimizer.step()
        alternate(run, model, index, real, z)

    ranks(size).run(check, stage, loop, offload_optimizer=optimizer, offload_parameters=parameters)


def elaborate():
    """Built the way real models are: initialised from outside, wrapped, copied and loaded."""
    pair = deep(teacher=mlp(WIDTH, WIDE, 4, wrap=nn.utils.parametrizations.weight_norm))
    pair.discriminator.apply(lambda m: nn.init.orthogonal_(m.weight) if isinstance(m, nn.Linear) else None)
    for layer in pair.generator[::2]:
        layer.weight.data.normal_(0, 0.1)
    nn.utils.parametrizations.weight_norm(pair.generator[2])
    nn.utils.parametrizations.orthogonal(pair.discriminator[0])
    pair.teacher.load_state_dict({key: torch.rand(value.shape) for key, value in pair.teacher.state_dict().items()})
    pair.teacher.requires_grad_(False).to(torch.bfloat16)
    pair.average = copy.deepcopy(pair.generator)
    return pair


@pytest.mark.parametrize("size", [1, 2, 3])
def test_building_into_shards_gives_rank_0s_model(ranks, size):
    def job():
        plain_model, plain_optimizers = build(elaborate)
        torch.manual_seed(dist.get_rank())
        with gan_zero.GANZero.init_sharded("cpu"):
            model = elaborate()
        assert_same_weights(model, plain_model, rtol=0, atol=0)
        train(Plain(plain_model, plain_optimizers), plain_model, count=2)
        train(gan_zero.GANZero(model, two_optimizers(model), stage=3), model, count=2)
        assert_same_weights(model, plain_model)

    ranks(size).run(job, timeout=120)


def test_building_into_shards_never_holds_the_model(ranks):
    def job():
        gc.freeze()
        seen = []

        class Measured(nn.Linear):
            def reset_parameters(self):
                super().reset_parameters()
                seen.append(live_bytes())

        with gan_zero.GANZero.init_sharded("cpu"):
            model = nn.Sequential(*(Measured(WIDE, WIDE) for _ in range(12)))
            for layer in model:
                nn.init.xavier_uniform_(layer.weight)
                if layer is model[0]:
                    nn.utils.parametrizations.weight_norm(layer)
                seen.append(live_bytes())
        return max(seen) / LAYER_BYTES, live_bytes() / LAYER_BYTES

    for peak, left in ranks(3).run(job):
        assert peak < 12 / 3 + 3
        assert left == pytest.approx(12 / 3, rel=0.03)
