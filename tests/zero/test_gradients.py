"""What users do with `p.grad` between backward and step."""

import math

import pytest
import torch
import torch.distributed as dist
from parity import check, every_device, every_stage, shard
from plain_torch import Plain, alternate, batches, d_loss, g_loss
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import gan_zero


def touching(action):
    """A loop that hands each player's gradients to `action`, and returns what that does."""

    def loop(run, model, index, real, z):
        results = []
        for name in ("discriminator", "generator"):
            with run.phase(name) as optimizer:
                fake = model.generator(z)
                run.backward(d_loss(model, real, fake) if name == "discriminator" else g_loss(model, fake))
                results.append(action(run, optimizer, list(getattr(model, name).parameters())))
                optimizer.step()
        return results

    return loop


@every_stage
@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("norm_type", [1, 2, math.inf])
def test_clipping_a_player_and_a_subset(ranks, size, stage, norm_type):
    def action(run, optimizer, params):
        if isinstance(run, Plain):
            return clip_grad_norm_(params[1:4], 0.02, norm_type), clip_grad_norm_(params, 0.05, norm_type)
        subset = optimizer.clip_grad_norm_(0.02, norm_type, parameters=params[1:4])
        return subset, optimizer.clip_grad_norm_(0.05, norm_type)

    ranks(size).run(check, stage, touching(action))


@every_stage
def test_clipping_by_value(ranks, stage):
    def action(run, optimizer, params):
        clip_grad_value_(params, 0.01) if isinstance(run, Plain) else optimizer.clip_grad_value_(0.01)

    ranks(2).run(check, stage, touching(action))


@every_stage
@pytest.mark.parametrize("foreach", [None, True])
def test_stock_clipping(ranks, stage, foreach):
    def action(run, optimizer, params):
        norms = [
            clip_grad_norm_(params, limit, order, foreach=foreach) for limit, order in ((0.2, 2), (0.03, math.inf))
        ]
        clip_grad_value_(params[:2], 0.01)
        return norms, clip_grad_norm_(params, 0.05)

    ranks(3).run(check, stage, touching(action))


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_stock_clipping_by_norm_gathers_nothing(ranks, stage):
    def job():
        zero, model = shard(stage)
        real, z = batches()[0]
        zero.backward(d_loss(model, real, model.generator(z)))
        assert clip_grad_norm_(model.discriminator.parameters(), 0.01) > 0.01
        assert all(type(p.grad) is gan_zero.ShardedTensor for p in model.discriminator.parameters())

    ranks(2).run(job)


@every_stage
def test_reading_gradients(ranks, stage):
    def action(run, optimizer, params):
        first, second, third, fourth = (p.grad for p in params[:4])
        sizes = [p.grad.data.norm(2).item() for p in params]
        return sizes, first.clone(), second.tolist(), torch.tensor(third.numpy()), torch.cat([fourth.view(-1), second])

    ranks(2).run(check, stage, touching(action))


@every_stage
def test_writing_gradients(ranks, stage):
    def action(run, optimizer, params):
        params[0].grad.mul_(3).add_(0.01)
        params[0].grad[0] = 0.5
        params[1].grad = torch.full_like(params[1], 0.02)
        params[2].grad.data = params[2].grad.data.sign() / 100
        params[3].grad = None
        params[4].grad /= 4
        params[5].grad.zero_()
        torch.nan_to_num(params[4].grad, out=params[4].grad)

    ranks(2).run(check, stage, touching(action))


@every_stage
def test_gradients_read_between_backwards_go_on_accumulating(ranks, stage):
    def loop(run, model, index, real, z):
        with run.phase("discriminator") as optimizer:
            run.backward(model.discriminator(real).mean())
            early = model.discriminator[0].weight.grad.clone()
            clip_grad_norm_(model.discriminator.parameters(), 0.5)
            run.backward(g_loss(model, model.generator(z)))
            optimizer.step()
        return early

    ranks(2).run(check, stage, loop)


@every_stage
def test_a_bare_backward_is_averaged_by_the_step(ranks, stage):
    def loop(run, model, index, real, z):
        backward = run.backward if isinstance(run, Plain) else torch.Tensor.backward
        with run.phase("discriminator") as optimizer:
            if index % 2:
                run.backward(model.discriminator(real).mean())
            backward(d_loss(model, real, model.generator(z)))
            optimizer.step()

    ranks(2).run(check, stage, loop)


@every_stage
@pytest.mark.parametrize("size", [1, 2])
def test_a_step_consumes_its_gradients(ranks, size, stage):
    def job():
        zero, model = shard(stage)
        real, z = batches()[0]
        alternate(zero, model, 0, real, z)
        with pytest.raises(RuntimeError, match="between backward and step"):
            model.generator[0].weight.grad.sum()
        with pytest.raises(RuntimeError, match=r"optimizer\.zero_grad\(\)"):
            zero.optimizers["generator"].step()
        zero.backward(g_loss(model, model.generator(z)))
        with pytest.raises(RuntimeError, match=r"optimizer\.zero_grad\(\)"):
            zero.optimizers["generator"].step()

    ranks(size).run(job)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_gradient_kept_past_zero_grad_is_not_mistaken_for_the_next(ranks, stage):
    def job():
        zero, model = shard(stage)
        real, _ = batches()[0]
        zero.backward(model.discriminator(real).mean())
        kept = model.discriminator[0].weight.grad
        model.zero_grad()
        zero.backward(model.discriminator(real).sum())
        with pytest.raises(RuntimeError, match=r"p\.grad\.clone\(\)"):
            kept.sum()

    ranks(2).run(job)


@every_stage
def test_reading_a_gradient_on_one_rank(ranks, stage):
    def action(run, optimizer, params):
        return params[0].grad.sum() if dist.get_rank() == 0 else None

    ranks(2).run(check, stage, touching(action))


@every_device
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_sparse_gradients_are_checked_and_clipped_like_dense_ones(ranks, device, precision):
    def job():
        ends = []
        for sparse in (False, True):
            torch.manual_seed(0)
            table = torch.nn.Embedding(6, 3, sparse=sparse).to(device)
            optimizer = torch.optim.SGD(table.parameters(), 0.5)
            if sparse:
                zero = gan_zero.GANZero(table, {"table": optimizer}, stage=0, precision=precision)
            loss = table(torch.tensor([1, 4, 1, 1], device=device)).square().sum()
            if sparse:
                zero.backward(loss)
                norm = optimizer.clip_grad_norm_(2.0)
                optimizer.clip_grad_value_(0.5)
            else:
                loss.backward()
                norm = torch.nn.utils.clip_grad_norm_(table.parameters(), 2.0)
                torch.nn.utils.clip_grad_value_(table.parameters(), 0.5)
            optimizer.step()
            ends.append((norm, table.weight.detach()))
        torch.testing.assert_close(*ends)

    ranks.on(device, 1).run(job)
