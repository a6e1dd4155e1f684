"""Weights that are not in row-major order."""

import pytest
import torch
from parity import assert_same, assert_same_weights, both, build, check, every_stage, shard, train
from plain_torch import LATENT, WIDTH, Pair, Plain, adam, alternate, d_loss, mlp, update
from torch import nn

import gan_zero
from gan_zero.zero.layout import Slot
from gan_zero.zero.weights import checksum


def convolutions():
    """A 1 x 1 kernel and a single input channel count as contiguous, whatever their strides."""
    layers = nn.Conv2d(1, 5, 2), nn.Tanh(), nn.Conv2d(5, 4, 1), nn.Tanh(), nn.Conv2d(4, 3, 2)
    return Pair(discriminator=nn.Sequential(nn.Unflatten(1, (1, 3, 3)), *layers, nn.Flatten()))


def channels_last():
    return convolutions().to(memory_format=torch.channels_last)


def strided():
    generator = mlp(LATENT, 13, 1, 11, WIDTH)
    for layer in generator[::2]:
        layer.weight = nn.Parameter(layer.weight.detach().T.contiguous().T)
        layer.bias = nn.Parameter(layer.bias.detach().repeat_interleave(3)[::3])
    generator[0].requires_grad_(False)
    return Pair(generator)


def fused(model):
    """It reads raw memory, so it would mix up the elements of tensors that are laid out differently."""
    return {name: adam(network.parameters(), fused=True) for name, network in model.named_children()}


@every_stage
@pytest.mark.parametrize("size", [1, 2])
def test_channels_last(ranks, size, stage):
    ranks(size).run(check, stage, model=channels_last, optimizers=fused)


@every_stage
@pytest.mark.parametrize("size", [1, 2])
def test_transposed_weights_and_biases_with_gaps(ranks, size, stage):
    ranks(size).run(check, stage, model=strided)


@every_stage
@pytest.mark.parametrize("size", [1, 2])
def test_an_optimizer_that_has_stepped_in_channels_last(ranks, size, stage):
    def job():
        (plain_model, plain_optimizers), (model, optimizers) = build(channels_last, fused), build(channels_last, fused)
        train(Plain(model, optimizers), model, count=2)
        train(gan_zero.GANZero(model, optimizers, stage=stage), model, count=2)
        for _ in range(2):
            train(Plain(plain_model, plain_optimizers), plain_model, count=2)
        assert_same_weights(model, plain_model)

    ranks(size).run(job)


@every_stage
@pytest.mark.parametrize("size", [1, 2])
def test_converting_during_training(ranks, size, stage):
    def loop(run, model, index, real, z):
        if index in (1, 3):
            model.to(memory_format=torch.channels_last if index == 1 else torch.contiguous_format)
        alternate(run, model, index, real, z)

    ranks(size).run(check, stage, loop, convolutions)


def test_building_into_shards(ranks):
    def job():
        plain_model, optimizers = build(channels_last, fused)
        torch.manual_seed(0)
        with gan_zero.GANZero.init_sharded("cpu"):
            model = channels_last()
        train(Plain(plain_model, optimizers), plain_model, count=2)
        train(gan_zero.GANZero(model, fused(model), stage=3), model, count=2)
        assert_same_weights(model, plain_model)

    ranks(2).run(job)


def strides(model):
    return [p.stride() for p in model.parameters()]


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize(("size", "overlap"), [(1, False), (2, False), (2, True)])
def test_weights_keep_their_memory_format(ranks, size, overlap, stage):
    def loop(run, model, index, real, z):
        before = strides(model)
        alternate(run, model, index, real, z)
        return before, strides(model)

    config = {"zero_optimization": {"overlap_comm": overlap, "reduce_bucket_size": 50}}
    ranks(size).run(check, stage, loop, channels_last, fused, deepspeed_config=config)


def test_a_format_that_is_chosen_during_training_is_kept(ranks):
    def loop(run, model, index, real, z):
        if index in (1, 3):
            model.to(memory_format=torch.channels_last if index == 1 else torch.contiguous_format)
        alternate(run, model, index, real, z)
        return strides(model)

    ranks(2).run(check, 2, loop, convolutions)


def test_a_state_dict_in_channels_last_follows_the_steps(ranks):
    def loop(run, model, index, real, z):
        state = model.state_dict() if index % 2 else {}
        alternate(run, model, index, real, z)
        return {key: value.clone() for key, value in state.items()}, strides(model)

    ranks(2).run(check, 2, loop, channels_last)


def test_weights_in_channels_last_take_no_memory_beside_their_buffers(ranks):
    def job():
        found = []
        for make in (convolutions, channels_last):
            model, optimizers = build(make)
            train(zero := gan_zero.GANZero(model, optimizers), model, count=2)
            found.append(gan_zero.memory_report(model).bytes(kind="weights"))
            zero.close()
        assert found[0] == found[1]

    ranks(2).run(job)


def step_critic(run, model, real, z):
    update(run, "discriminator", lambda: d_loss(model, real, model.generator(z)))


def test_noise_for_a_weight_that_is_still_gathered_is_drawn_in_its_format(ranks):
    def loop(run, model, index, real, z):
        step_critic(run, model, real, z)
        torch.manual_seed(index)
        noise = [torch.randn_like(p) for p in model.discriminator.parameters()]
        return noise, [each.stride() for each in noise]

    ranks(2).run(check, 2, loop, channels_last, count=2)


class Measuring(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.sub_(p.grad, alpha=0.1)

    def size(self):
        return sum(p.detach().norm() for p in self.param_groups[0]["params"])


def test_a_method_of_the_optimizer_that_only_reads_leaves_the_formats(ranks):
    def loop(run, model, index, real, z):
        step_critic(run, model, real, z)
        return run.optimizers["discriminator"].size(), strides(model)

    ranks(2).run(check, 2, loop, channels_last, both(Measuring), count=2)


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_an_average_and_a_checkpoint_are_as_at_stage_0(ranks, tmp_path, precision):
    def run(stage):
        zero, model = shard(stage, channels_last, precision=precision)
        average, dtype = zero.ema("discriminator", decay=0.5), next(model.parameters()).dtype

        def loop(run, model, index, real, z):
            step_critic(run, model, real.to(dtype), z.to(dtype))
            average.update()
            if index in (1, 2):
                (zero.save if index == 1 else zero.load)(tmp_path / str(stage))

        train(zero, model, loop, 4)
        live = [p.detach().clone() for p in model.parameters()], strides(model)
        with average.applied():
            averaged = [p.detach().clone() for p in model.parameters()], strides(model)
        zero.close()
        return live, averaged

    ranks(2).run(lambda: assert_same(run(2), run(0)))


def test_a_slice_or_a_checksum_keeps_no_copy_of_the_whole_weight():
    weight = torch.randn(64, 64, 3, 3).to(memory_format=torch.channels_last)
    slot = Slot("weight", weight, 1, weight.shape, weight)
    for rank in range(7):
        slot.share_evenly(rank, 7)
        assert torch.equal(own := slot.own(weight), weight.flatten()[slot.start : slot.start + slot.size])
        assert own.untyped_storage().nbytes() < weight.nbytes / 5
    summary = checksum._summary(weight)  # What a GPU holds for each weight until it has gone through all.
    assert_same(summary, checksum._summary(weight.contiguous()))
    assert sum(each.untyped_storage().nbytes() for each in summary) < weight.nbytes / 5


@pytest.mark.gpu
def test_weights_stay_where_a_graph_of_the_users_reads_them(ranks):
    def loop(run, model, index, real, z):
        before = [p.data_ptr() for p in model.parameters()]
        if not index:
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                z + 1
        state = model.state_dict() if index == 1 else {}
        step_critic(run, model, real, z)
        del state
        assert [p.data_ptr() for p in model.parameters()] == before

    ranks.on("cuda", 2).run(check, 2, loop, channels_last, count=3, device="cuda")
