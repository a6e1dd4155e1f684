"""Gradients are averaged whoever holds the `GANZero`, and whichever `GANZero` runs the backward."""

import copy
import gc
import io
import weakref

import pytest
import torch
from parity import SMALL, assert_same, assert_same_weights, build, every_device, every_stage, shard
from plain_torch import Pair, alternate, average_gradients, batches, g_loss, mlp, sgd
from torch.nn.utils import clip_grad_norm_

import gan_zero


def clipped_updates(model, optimizers, backward, device="cpu"):
    norms = []
    for _, z in batches(3, device=device):
        backward(g_loss(model, model.generator(z)))
        for name, optimizer in optimizers.items():
            norms.append(clip_grad_norm_(getattr(model, name).parameters(), 0.05))
            optimizer.step()
            optimizer.zero_grad()
    return norms


def in_plain_torch(device="cpu"):
    model, optimizers = build(device=device)
    return model, clipped_updates(model, optimizers, lambda loss: (loss.backward(), average_gradients(model)), device)


@every_stage
def test_a_ganzero_that_is_not_kept_goes_on_working(ranks, stage):
    def job():
        plain_model, expected = in_plain_torch()
        model, optimizers = build()
        gan_zero.GANZero(dict(model.named_children()), optimizers, stage=stage)
        gc.collect()
        assert_same(clipped_updates(model, optimizers, torch.Tensor.backward), expected)
        assert_same_weights(model, plain_model)

        del optimizers
        gc.collect()
        for each in (model, plain_model):
            g_loss(each, each.generator(batches(1)[0][1])).backward()
        average_gradients(plain_model)
        assert_same(*(clip_grad_norm_(each.parameters(), 0.05) for each in (model, plain_model)))

    ranks(2).run(job)


@every_stage
def test_dropping_the_model_and_the_optimizers_frees_the_engine_though_a_teacher_lives_on(ranks, stage):
    def job():
        zero, model = shard(stage, lambda: Pair(teacher=mlp(9, 9).requires_grad_(False)))
        teacher = model.teacher
        for real, z in batches(2):
            alternate(zero, model, 0, real, teacher(real)[:, :5] + z)
        zero.backward(g_loss(model, model.generator(z)))
        references = [
            weakref.ref(each) for each in (zero.engine, zero.optimizers["generator"], model.generator[0].bias)
        ]
        del zero, model
        gc.collect()
        assert references[0]() is None and references[1]() is None
        assert stage == 3 or references[2]() is None  # Stage 3's networks share the record of their shards.
        teacher = None
        gc.collect()
        assert references[2]() is None

    ranks(2).run(job)


def test_copies_and_pickles_of_a_network_hold_nothing_of_the_engine(ranks):
    def job():
        zero, model = shard(2)
        engine, twin = weakref.ref(zero.engine), copy.deepcopy(model)
        torch.save(model.generator, file := io.BytesIO())
        assert b"gan_zero." not in file.getvalue()
        del zero, model
        gc.collect()
        assert engine() is None and twin.generator(torch.ones(1, 5)).shape == (1, 9)

    ranks(2).run(job)


@every_device
@pytest.mark.parametrize("stages", [(0, 1), (2, 2), (3, 2), (1, 3)])
@pytest.mark.parametrize("runner", ["generator", "discriminator", "bare"])
def test_one_backward_reaches_two_engines(ranks, stages, runner, device):
    def job():
        plain_model, expected = in_plain_torch(device)
        model, optimizers = build(device=device)
        engines = {
            name: gan_zero.GANZero(getattr(model, name), {name: optimizer}, stage=stage, deepspeed_config=SMALL)
            for (name, optimizer), stage in zip(optimizers.items(), stages, strict=True)
        }
        backward = torch.Tensor.backward if runner == "bare" else engines[runner].backward
        assert_same(clipped_updates(model, optimizers, backward, device), expected)
        for name, zero in engines.items():
            assert_same_weights(getattr(model, name), getattr(plain_model, name))
            zero.close()

    ranks.on(device, 2).run(job)


@pytest.mark.parametrize("size", [1, 2])
def test_a_gradient_with_another_engines_loss_scale_must_be_cleared(ranks, size):
    def job():
        model, _ = build()
        optimizers = [sgd(network.parameters()) for network in model.children()]
        first, second = (
            gan_zero.GANZero(network, {"only": optimizer}, precision="16-mixed")
            for network, optimizer in zip(model.children(), optimizers, strict=True)
        )
        real, z = batches(1)[0]
        first.backward(g_loss(model, model.generator(z)))
        optimizers[0].step()
        with second.phase("only") as optimizer:
            second.backward(model.discriminator(real).float().mean() / 1000)
            optimizer.step()
        model.zero_grad()
        first.backward(g_loss(model, model.generator(z)))
        with pytest.raises(RuntimeError, match=r"fp16 loss scale\. Give all the networks to one"):
            optimizers[1].step()

    ranks(size).run(job)
