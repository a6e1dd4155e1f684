"""A backward on one rank alone does no harm if its gradients are cleared, and is an error if they are not."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from parity import assert_same_weights, build, check, every_device, shard
from plain_torch import Plain, alternate, batches, d_loss, g_loss

import gan_zero
from gan_zero.comm import watcher

below_stage_3 = pytest.mark.parametrize("stage", [0, 1, 2])


def demo(model, backward=torch.Tensor.backward, device="cpu"):
    """Rank 0 looks at the gradient of a picture."""
    if dist.get_rank() == 0:
        z = batches(1, device=device)[0][1].requires_grad_()
        backward(g_loss(model, model.generator(z)))
        assert z.grad.any()


@every_device
@below_stage_3
@pytest.mark.parametrize("set_to_none", [True, False])
def test_the_others_go_on_to_their_next_batch(ranks, stage, set_to_none, device):
    def loop(run, model, index, real, z):
        model.zero_grad(set_to_none)
        if index % 2 and not isinstance(run, Plain):
            demo(model, device=device)
            demo(model, device=device)
            model.zero_grad(set_to_none)
        run.backward(d_loss(model, real, model.generator(z)) + g_loss(model, model.generator(z)))
        for optimizer in run.optimizers.values():
            optimizer.step()

    ranks.on(device, 2).run(check, stage, loop, device=device)


@below_stage_3
@pytest.mark.parametrize("barrier", ["ours", "torch's"])
def test_the_others_wait_in_a_barrier(ranks, stage, barrier):
    def loop(run, model, index, real, z):
        alternate(run, model, index, real, z)
        if index < 2 and not isinstance(run, Plain):
            model.zero_grad()
            with mock.patch.object(watcher, "_STALL_SECONDS", 0.2):
                demo(model, run.backward if index else torch.Tensor.backward)
                model.zero_grad()
                gan_zero.barrier(model) if barrier == "ours" else dist.barrier()

    ranks(2).run(check, stage, loop, count=3)


@below_stage_3
def test_our_backward_outside_a_phase_is_not_taken_for_the_next_batch(ranks, stage):
    def loop(run, model, index, real, z):
        if not isinstance(run, Plain):
            demo(model, run.backward)
            model.zero_grad()
        alternate(run, model, index, real, z)

    ranks(2).run(check, stage, loop, count=3)


@below_stage_3
def test_a_loop_of_bare_backwards_notices_zeroed_gradients(ranks, stage):
    def loop(run, model, index, real, z):
        if not isinstance(run, Plain):
            demo(model)
            gan_zero.barrier(model)
        model.zero_grad(set_to_none=False)
        loss = g_loss(model, model.generator(z))
        run.backward(loss) if isinstance(run, Plain) else loss.backward()
        run.optimizers["generator"].step()

    ranks(2).run(check, stage, loop, count=3)


def test_a_bare_backward_on_one_rank_needs_no_loss_scale(ranks):
    def job():
        ends = []
        for has_demo in (False, True):
            zero, model = shard(2, precision="16-mixed")
            for batch in batches(4):
                if has_demo:
                    demo(model)
                model.zero_grad()
                alternate(zero, model, 0, *batch)
            ends.append([p.detach().clone() for p in model.parameters()])
            zero.close()
        torch.testing.assert_close(*ends, rtol=0, atol=0)

    ranks(2).run(job)


@below_stage_3
@pytest.mark.parametrize("mistake", ["not cleared", "cleared too late", "taken for a batch", "rank 1 skips"])
def test_a_lone_gradient_that_is_used_is_refused_before_any_update(ranks, stage, mistake):
    def job():
        zero, model = shard(stage)
        demo(model, zero.backward if mistake in ("taken for a batch", "rank 1 skips") else torch.Tensor.backward)
        if mistake == "taken for a batch" and dist.get_rank() == 0:
            model.zero_grad()
        if mistake != "rank 1 skips":
            zero.backward(g_loss(model, model.generator(batches(1)[0][1])))
        if mistake == "cleared too late" and dist.get_rank() == 0:
            model.zero_grad()
        with pytest.raises(gan_zero.CollectiveError, match=r"rank 0 made a backward.*same calls.*`zero_grad\(\)`"):
            zero.optimizers["generator"].step()
        assert_same_weights(model, build()[0])

    ranks(2).run(job)


@pytest.mark.parametrize("stage", [1, 2])
def test_one_rank_may_not_clear_its_part_of_what_all_have_accumulated(ranks, stage):
    def job():
        zero, model = shard(stage)
        z = batches(1)[0][1]
        zero.backward(g_loss(model, model.generator(z)))
        demo(model)
        if dist.get_rank() == 0:
            model.zero_grad()
        zero.backward(g_loss(model, model.generator(z)))
        with pytest.raises(gan_zero.CollectiveError, match="Make that backward right after a step"):
            zero.optimizers["generator"].step()

    ranks(2).run(job)
