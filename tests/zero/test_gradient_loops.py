"""Loops and `foreach` operators over a player's sharded gradients: their results, and what they send."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from parity import assert_same_weights, build, check, every_device, shard
from plain_torch import LATENT, WIDTH, Pair, Plain, batches, g_loss, mlp
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import gan_zero
from gan_zero.comm.agreement import Agreement

sharded_stages = pytest.mark.parametrize("stage", [1, 2, 3])


def unscale(params, device="cpu"):
    """What `GradScaler.unscale_` does. Returns its flag."""
    found = torch.zeros((), device=device)
    grads = [p.grad for p in params]
    torch._amp_foreach_non_finite_check_and_unscale_(grads, found, torch.full((), 0.25, device=device))
    return found


def clip_each(params):
    for p in params:
        p.grad.mul_((0.01 / (p.grad.norm() + 1e-6)).clamp(max=1))


EDITS = {
    "unscale": unscale,
    "clip by norm": lambda params: clip_grad_norm_(params, 0.01),
    "clip by value": lambda params: clip_grad_value_(params, 0.01),
    "clip each": clip_each,
    "clamp": lambda params: [p.grad.data.clamp_(-0.01, 0.02).add_(0.001) is None for p in params],
    "clean": lambda params: [torch.nan_to_num(p.grad, 0, 1e5, -1e5, out=p.grad) is p.grad for p in params],
    "divide": lambda params: torch._foreach_div_([p.grad for p in params], 3) is None,
    "two norms": lambda params: [p.grad.norm(1) + p.grad.norm(2) for p in params],
}


def stepping(action):
    def loop(run, model, index, real, z):
        with run.phase("generator") as optimizer:
            run.backward(g_loss(model, model.generator(z)))
            result = action(run, list(model.generator.parameters()))
            optimizer.step()
        return result if result is not None else 0

    return loop


@sharded_stages
def test_edits_gather_nothing_and_send_no_more_for_more_tensors(ranks, stage):
    def count_messages(edit, depth):
        counts = []

        def action(run, params):
            with mock.patch.object(Agreement, "reach", autospec=True, side_effect=Agreement.reach) as reach:
                result = edit(params)
            counts.append(reach.call_count)
            assert isinstance(run, Plain) or all(type(p.grad) is gan_zero.ShardedTensor for p in params)
            return result

        check(stage, stepping(action), lambda: Pair(mlp(LATENT, *[5] * depth, WIDTH)), count=2)
        return counts[-1]

    def job():
        for name, edit in EDITS.items():
            assert count_messages(edit, 4) <= count_messages(edit, 1) <= 2, name

    ranks(2).run(job, timeout=120)


@every_device
@pytest.mark.parametrize("options", [{}, {"offload_optimizer": True}, {"shard_size": 1}], ids=str)
def test_all_ranks_learn_of_an_overflow_in_one_ranks_slice(ranks, device, options):
    def job():
        zero, model = shard(2, device=device, **options)
        params, flags = list(model.generator.parameters()), []
        for place in (None, 0, -1):
            zero.optimizers["generator"].zero_grad()
            loss = g_loss(model, model.generator(batches(device=device)[0][1]))
            zero.backward(loss if place is None else loss + params[0].view(-1)[place] * math.inf)
            flags.append(unscale(params, device).item())
        zero.close()
        return flags

    assert ranks.on(device, 2).run(job) == [[0, 1, 1]] * 2


@sharded_stages
def test_a_list_may_mix_players_and_whole_gradients(ranks, stage):
    def loop(run, model, index, real, z):
        model.zero_grad()
        run.backward(g_loss(model, model.generator(z)))
        params = list(model.parameters())
        grads = [p.grad for p in params]
        seen = params[index].grad.clone()
        torch._foreach_clamp_min_(grads, -0.01)
        torch._foreach_mul_(grads, torch.tensor(3.0))
        results = seen, unscale(params), clip_grad_norm_(params, 0.05)
        for optimizer in run.optimizers.values():
            optimizer.step()
        return results

    ranks(2).run(check, stage, loop)


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("read", [slice(1), slice(1, 2), slice(None)], ids=["first", "second", "all"])
def test_one_rank_may_read_values_just_before_all_edit(ranks, stage, read):
    def job(edit):
        def action(run, params):
            for p in params[read] if dist.get_rank() == 0 else ():
                p.grad.abs().max()
            return edit(params)

        check(stage, stepping(action), count=2)

    for name in ("unscale", "clip by value", "clamp"):
        ranks(2).run(job, EDITS[name])


@pytest.mark.parametrize(("place", "error"), [(0, "out of step .*clamp_"), (1, "edits of `p.grad`")])
def test_ranks_that_edit_by_different_numbers_are_refused(ranks, place, error):
    def job():
        def action(run, params):
            for index, p in enumerate(params):
                p.grad.clamp_(max=0.01 + dist.get_rank() * (index == place))

        zero, model = shard(2)
        with pytest.raises(gan_zero.CollectiveError, match=error):
            stepping(action)(zero, model, 0, *batches()[0])

    ranks(2).run(job)


def test_the_edits_of_a_skipped_batch_are_forgotten(ranks):
    def job():
        def fail(run, params):
            for index, p in enumerate(params):
                p.grad.clamp_(max=0.01)
                if index and dist.get_rank():
                    raise ZeroDivisionError

        (zero, model), (plain_model, optimizers) = shard(2), build()
        with gan_zero.skip_on_error(model, ZeroDivisionError) as attempt:
            stepping(fail)(zero, model, 0, *batches()[0])
        assert attempt.skipped
        for run, each in ((zero, model), (Plain(plain_model, optimizers), plain_model)):
            stepping(lambda _, params: clip_grad_value_(params, 0.01))(run, each, 1, *batches()[1])
        assert_same_weights(model, plain_model)

    ranks(2).run(job)
