"""Loops that still do some things as they did under DDP."""

import pytest
import torch
from parity import build, check, every_device, every_stage, shard
from plain_torch import Plain, average_gradients, batches, d_loss
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import gan_zero


def bare(run, model, loss, **options):
    loss.backward(**options)
    if isinstance(run, Plain):
        average_gradients(model)


def clipped(run, model, real, fake):
    bare(run, model, d_loss(model, real, fake))
    return nn.utils.clip_grad_norm_(model.discriminator.parameters(), 0.1)


def edited(run, model, real, fake):
    bare(run, model, d_loss(model, real, fake))
    for p in model.discriminator.parameters():
        p.grad = p.grad.sign() * p.grad.abs().sqrt().clamp(min=0.05) * p.grad.abs().tanh()
    return p.grad.clone()


def mixed(run, model, real, fake):
    bare(run, model, model.discriminator(real).square().mean())
    run.backward(d_loss(model, real, fake))
    bare(run, model, model.discriminator[0](fake).square().mean())
    return nn.utils.clip_grad_norm_(model.discriminator.parameters(), 0.1)


def nested(run, model, real, fake):
    hidden = checkpoint(model.discriminator[2:4], model.discriminator[:2](real), use_reentrant=True)
    bare(run, model, model.discriminator[4](hidden).square().mean())
    return nn.utils.clip_grad_norm_(model.discriminator.parameters(), 0.1)


def loop_of(gradients):
    def loop(run, model, index, real, z):
        with run.phase("discriminator") as optimizer:
            seen = gradients(run, model, real, model.generator(z))
            optimizer.step()
        return seen

    return loop


@every_device
@every_stage
@pytest.mark.parametrize("gradients", [clipped, edited, mixed, nested])
def test_a_bare_backward_equals_ours(ranks, stage, gradients, device):
    ranks.on(device, 2).run(check, stage, loop_of(gradients), device=device, count=3)


def test_a_bare_backward_cannot_scale_the_loss(ranks):
    def job():
        zero, model = shard(2, precision="16-mixed")
        real, z = batches(1)[0]
        with pytest.raises(RuntimeError, match=r"Call `zero\.backward\(loss\)`"), zero.phase("discriminator"):
            d_loss(model, real, model.generator(z)).backward()

    ranks(1).run(job)


@pytest.mark.parametrize("stage", [1, 2])
def test_a_hook_cannot_read_what_a_bare_backward_accumulates(ranks, stage):
    def job():
        _zero, model = shard(stage)
        real, seen = batches(1)[0][0], []
        model.discriminator[0].bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
        model.discriminator(real).sum().backward()
        with pytest.raises(RuntimeError, match=r"A hook reads.*Call `zero\.backward\(loss\)`"):
            model.discriminator(real).sum().backward()
        assert len(seen) == 1

    ranks(2).run(job)


@pytest.mark.parametrize("place", ["inside", "around", "beside"])
def test_ddp_is_refused_by_name(ranks, place):
    def job():
        model, optimizers = build()
        wrapper = DistributedDataParallel(model if place == "around" else model.generator)
        if place == "inside":
            model.generator = wrapper
        with pytest.raises(TypeError, match=r"is wrapped in `DistributedDataParallel`\. Remove the wrapper"):
            gan_zero.GANZero(wrapper if place == "around" else model, optimizers)
        assert type(optimizers["generator"]) is torch.optim.Adam

    ranks(2).run(job)
