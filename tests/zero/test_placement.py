"""Stage 3: what stays whole, what lies in host memory, and how partitions are cut."""

import pytest
import torch
import torch.distributed as dist
from live_memory import live_bytes
from parity import assert_same_weights, build, check, every_device, shard, train
from plain_torch import LATENT, WIDTH, Pair, Plain, alternate, d_loss, g_loss, mlp, sgd, two_optimizers, update
from stage3_meters import sizes, watching_gathers, whole_names
from torch import nn

import gan_zero


def with_teacher(width=WIDTH):
    generator = mlp(LATENT, *[40] * 3, WIDTH)
    return Pair(generator, mlp(WIDTH, 40, 40, 1), teacher=mlp(WIDTH, width, WIDTH).requires_grad_(False))


def distil(run, model, index, real, z):
    update(run, "discriminator", lambda: d_loss(model, model.teacher(real), model.teacher(model.generator(z))))
    update(run, "generator", lambda: g_loss(model, model.teacher(model.generator(z))))


def names_in(model, network):
    return {name for name, _ in model.get_submodule(network).named_parameters(network)}


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_every_partition_begins_and_ends_on_16_bytes(ranks, precision):
    def job():
        _zero, model = shard(3, precision=precision)
        for param in model.parameters():
            assert param.ds_tensor.data_ptr() % 16 == param.ds_tensor.nbytes % 16 == 0
            assert len(param.ds_tensor) < param.numel() / 3 + 8

    ranks(3).run(job)


def test_tiny_tensors_stay_whole_unless_told_otherwise(ranks):
    def job(config):
        _zero, model = shard(3, lambda: Pair(mlp(LATENT, 200, 300, WIDTH), mlp(WIDTH, 7, 1)), deepspeed_config=config)
        return sorted(model.get_parameter(name).numel() for name in whole_names(model))

    def whole(**keys):
        return ranks(2).run(job, sizes(**keys))[0]

    assert whole() == [1, 7, 7, 9, 63, 200, 300]  # The next, of 1,000, would take them over a hundredth of the model.
    assert whole(param_persistence_threshold=0) == []
    assert whole(param_persistence_threshold=1000) == [1, 7, 7, 9, 63, 200, 300, 1000]
    assert sum(whole(model_persistence_threshold=100)) <= 100


@every_device
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    ("keep_whole", "offload", "offload_optimizer"),
    [
        (["discriminator"], ["teacher"], False),
        (["generator.2"], ["generator", "teacher"], True),
        (["discriminator"], True, False),
    ],
)
def test_each_network_is_placed_by_itself(ranks, device, size, keep_whole, offload, offload_optimizer):
    options = {"keep_whole": keep_whole, "offload_parameters": offload, "offload_optimizer": offload_optimizer}

    def loop(run, model, index, real, z):
        distil(run, model, index, real, z)
        model.discriminator[0].weight.data.clamp_(-0.2, 0.2)

    def job():
        check(3, loop, with_teacher, count=3, device=device, **options)
        zero, model = shard(3, with_teacher, device=device, deepspeed_config=sizes(0), **options)
        with watching_gathers() as gathers:
            train(zero, model, distil, count=2, device=device)
        kept, everything = names_in(model, keep_whole[0]), names_in(model, "")
        on_host = (everything if offload is True else set().union(*(names_in(model, each) for each in offload))) - kept
        assert whole_names(model) == (kept if size > 1 else everything - on_host)
        assert kept.isdisjoint(gathers)
        for name, param in model.named_parameters():
            assert device == "cpu" or param.ds_tensor.is_pinned() == (name in on_host) != param.ds_tensor.is_cuda
        weight = model.discriminator[0].weight
        momentum = zero.optimizers["discriminator"].state[weight]["momentum_buffer"]
        assert momentum.to_local().numel() <= weight.numel() / size + 8

    ranks.on(device, size).run(job)


def test_names_hold_for_a_model_built_into_shards_and_for_what_joins_later(ranks):
    def model():
        return Pair(heads=nn.ModuleList(), teacher=mlp(WIDTH, WIDTH).requires_grad_(False))

    def loop(run, model, index, real, z):
        if index == 1:
            torch.manual_seed(1)
            model.heads.append(nn.Linear(WIDTH, 30))
            run.optimizers["head"] = sgd(model.heads.parameters())
        distil(run, model, index, real, z)
        if index:
            update(run, "head", lambda: model.heads[0](real).square().mean())

    def job():
        plain_model, optimizers = build(model)
        train(Plain(plain_model, optimizers), plain_model, loop, count=3)
        torch.manual_seed(0)
        with gan_zero.GANZero.init_sharded(
            "cpu", keep_whole=["heads", "discriminator"], offload_parameters=["teacher"]
        ):
            built = model()
        options = {"offload_parameters": ["teacher"], "deepspeed_config": sizes(0)}
        train(gan_zero.GANZero(built, two_optimizers(built), stage=3, **options), built, loop, count=3)
        assert whole_names(built) == names_in(built, "heads") | names_in(built, "discriminator")
        assert_same_weights(built, plain_model)

    ranks(2).run(job)


def test_bad_names_are_refused_with_the_fix(ranks):
    def tied():
        pair = Pair(mlp(LATENT, WIDTH, WIDTH), mlp(WIDTH, WIDTH, 1))
        pair.discriminator[0].weight = pair.generator[2].weight
        return pair

    def job():
        for stage in (2, 3):
            with pytest.raises(ValueError, match=r'`keep_whole` names "discriminater".*Did you mean "discriminator"'):
                shard(stage, keep_whole=["discriminater"])
        with pytest.raises(ValueError, match=r'`offload_parameters` names "vae".*"generator", "discriminator"'):
            shard(3, offload_parameters=["vae"])
        with pytest.raises(ValueError, match=r"generator\.0\.weight would be both kept whole.*and offloaded"):
            shard(3, keep_whole=["generator"], offload_parameters=["generator"])
        with pytest.raises(ValueError, match=r"generator\.2\.weight would be both.*Remove one"):
            shard(3, tied, lambda model: {}, keep_whole=["discriminator"], offload_parameters=["generator"])
        check(2, count=1, keep_whole=["discriminator"])

    ranks(1).run(job)


@pytest.mark.parametrize(
    ("keys", "stays"),
    [
        ({"prefetch_bucket_size": 500}, False),
        ({"max_live_parameters": 10**6}, True),
        ({"max_reuse_distance": 10**6}, True),
        ({"max_live_parameters": 3000, "max_reuse_distance": 10**6}, False),
        ({"max_live_parameters": 10**6, "max_reuse_distance": 0}, False),
    ],
)
def test_a_frozen_network_stays_whole_if_the_budget_has_room(ranks, keys, stays):
    def job():
        plain_model, optimizers = build(lambda: with_teacher(200))
        train(Plain(plain_model, optimizers), plain_model, distil, count=3)
        zero, sharded = shard(3, lambda: with_teacher(200), deepspeed_config=sizes(0, **keys))
        for count in (1, 2):
            with watching_gathers() as gathers:
                train(zero, sharded, lambda *args, count=count: (args[2] > 0) == (count > 1) and distil(*args), count=3)
        assert names_in(sharded, "teacher").isdisjoint(gathers) == stays
        assert_same_weights(sharded, plain_model)

    ranks(2).run(job)


def test_a_frozen_network_that_was_kept_may_join_an_optimizer(ranks):
    def loop(run, model, index, real, z):
        distil(run, model, index, real, z)
        if index == 1:
            run.optimizers["teacher"] = sgd(model.teacher.requires_grad_().parameters())
        if index:
            update(run, "teacher", lambda: model.teacher(real).square().mean())

    ranks(2).run(check, 3, loop, with_teacher, count=3, deepspeed_config=sizes(0, max_live_parameters=10**6))


@pytest.mark.parametrize("shard_size", [1, 2])
def test_replicas_built_into_shards_start_from_rank_0(ranks, shard_size):
    def wide():
        return Pair(mlp(LATENT, 200, 200, WIDTH))

    def job():
        plain_model, optimizers = build(wide)
        weights = sum(param.nbytes for param in plain_model.parameters())
        before = live_bytes()
        torch.manual_seed(dist.get_rank())
        with gan_zero.GANZero.init_sharded("cpu", shard_size=shard_size):
            model = wide()
        zero = gan_zero.GANZero(model, two_optimizers(model), stage=3, shard_size=shard_size)
        assert (live_bytes() - before) / weights == pytest.approx(1 / shard_size, abs=0.03)
        train(zero, model, alternate, count=2)
        train(Plain(plain_model, optimizers), plain_model, count=2)
        zero.close()
        assert_same_weights(model, plain_model)

    ranks(4).run(job, timeout=120)


@pytest.mark.parametrize("through", ["data", "in place"])
def test_a_late_edit_that_differs_by_rank_is_refused_in_a_weight_that_stays_whole(ranks, through):
    def loop(run, model, index, real, z):
        bias = model.generator[-1].bias
        if index == 4:
            (bias.data if through == "data" else bias.detach()).copy_(real.mean(0))
        alternate(run, model, index, real, z)

    def job():
        zero, model = shard(3, deepspeed_config=sizes(WIDTH))
        with pytest.raises(RuntimeError, match=r"edited generator\.4\.bias differently"):
            train(zero, model, loop)

    ranks(2).run(job)


class Codebook(nn.Module):
    def __init__(self, is_shared):
        super().__init__()
        self.codes, self.is_shared = nn.Embedding(4, WIDTH).requires_grad_(False), is_shared

    def forward(self, x):
        if self.is_shared:
            dist.all_reduce(self.codes.weight)  # It leaves no trace in the version counter.
        else:
            self.codes.weight.data.lerp_(x.detach().mean(0), 0.1)
        return x + 0.01 * self.codes.weight.mean(0)


@pytest.mark.parametrize(("is_shared", "tiny"), [(False, 4 * WIDTH), (True, 0)])
def test_a_codebook_keeps_its_edits_in_a_second_engine(ranks, is_shared, tiny):
    def loop(run, model, index, real, z):
        alternate(run, model, index, model.book(real), z)

    def job():
        def make():
            return Pair(book=Codebook(is_shared))

        config = sizes(tiny, max_reuse_distance=0)
        (plain_model, optimizers), (zero, model) = build(make), shard(3, make, deepspeed_config=config)
        train(Plain(plain_model, optimizers), plain_model, loop), train(zero, model, loop)
        zero.close()
        zero = gan_zero.GANZero(model, two_optimizers(model), stage=3, deepspeed_config=config)
        assert_same_weights(model.book, plain_model.book)
        zero.close()

    ranks(2).run(job)
