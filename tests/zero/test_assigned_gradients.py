"""Torch's clipping sees the mean of gradients that no backward of ours has seen: assigned ones, and new parameters'."""

import pytest
import torch
import torch.distributed as dist
from parity import assert_same, assert_same_weights, build, check, every_device, every_stage, shard
from plain_torch import Plain, average_gradients, batches, d_loss, sgd
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm

import gan_zero


def in_two_calls(params):
    clip_grads_with_norm_(params, 0.05, norm := get_total_norm([p.grad for p in params]))
    return norm


CLIPS = (lambda params: clip_grad_norm_(params, 0.05), lambda params: clip_grad_value_(params, 0.01), in_two_calls)


@every_device
@every_stage
@pytest.mark.parametrize("how", ["assigned", "added", "beside a backward"])
def test_torch_clips_the_mean_of_assigned_gradients(ranks, stage, how, device):
    def loop(run, model, index, real, z):
        with run.phase("discriminator") as optimizer:
            params = list(model.discriminator.parameters())
            if how != "assigned":
                run.backward(model.discriminator(real).square().mean())
            gradients = torch.autograd.grad(d_loss(model, real, model.generator(z)), params)
            for p, gradient in list(zip(params, gradients, strict=True))[:: 2 if how == "beside a backward" else 1]:
                if how == "added":
                    p.grad.add_(gradient)
                else:
                    p.grad = gradient
            if isinstance(run, Plain):
                average_gradients(model)
            norm = CLIPS[index](params)
            optimizer.step()
        return norm

    ranks.on(device, 2).run(check, stage, loop, count=len(CLIPS), device=device)


def test_ranks_must_assign_the_same_gradients_for_torchs_clipping(ranks):
    def job():
        _, model = shard(2)
        for p in list(model.generator.parameters())[: 1 + dist.get_rank()]:
            p.grad = torch.ones_like(p)
        with pytest.raises(gan_zero.CollectiveError, match=r"generator\.0\.bias.*`optimizer\.clip_grad_norm_`"):
            clip_grad_norm_(model.generator.parameters(), 1.0)

    ranks(2).run(job)


def test_one_rank_may_measure_clipped_gradients_at_stage_0(ranks):
    def loop(run, model, index, real, z):
        with run.phase("discriminator") as optimizer:
            run.backward(d_loss(model, real, model.generator(z)))
            clip_grad_norm_(params := list(model.discriminator.parameters()), 0.05)
            norm = get_total_norm([p.grad for p in params]) if dist.get_rank() == 0 else None
            optimizer.step()
        return norm

    ranks(2).run(check, 0, loop, count=2)


@every_stage
@pytest.mark.parametrize("how", ["add_param_group", "append", "new player"])
def test_a_bare_backward_that_reaches_only_new_parameters(ranks, stage, how):
    def train(model, optimizers, after_backward):
        torch.manual_seed(1)
        model.head = nn.Linear(9, 2)
        params, optimizer = list(model.head.parameters()), optimizers["discriminator"]
        if how == "add_param_group":
            optimizer.add_param_group({"params": params})
        elif how == "append":
            optimizer.param_groups[0]["params"] += params
        else:
            optimizer = optimizers["head"] = sgd(params)
        model.head(batches(1)[0][0]).square().mean().backward()
        after_backward(model)
        seen = params[0].grad.clone() if how == "add_param_group" else None
        norm = clip_grad_norm_(params, 0.05)
        optimizer.step()
        return seen, norm

    def job():
        plain_model, optimizers = build()
        zero, model = shard(stage)
        assert_same(train(model, zero.optimizers, lambda _: None), train(plain_model, optimizers, average_gradients))
        assert_same_weights(model, plain_model)

    ranks(2).run(job)
