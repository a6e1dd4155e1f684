"""Weights that are not in row-major order."""

import pytest
import torch
from parity import assert_same_weights, build, check, every_stage, train
from plain_torch import LATENT, WIDTH, Pair, Plain, adam, alternate, mlp
from torch import nn

import gan_zero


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
