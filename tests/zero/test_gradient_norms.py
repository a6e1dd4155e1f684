"""Logging the gradients' norms, before or after the step, on all ranks or on one."""

import pytest
import torch
import torch.distributed as dist
from gradient_norms import every_norm
from parity import check, every_device, every_stage, shard
from plain_torch import Plain, batches, d_loss
from pytorch_lightning.utilities import grad_norm
from torch.nn.utils import clip_grad_norm_

import gan_zero


@every_device
@every_stage
@pytest.mark.parametrize("when", ["before clipping", "before the step", "after the step"])
def test_every_spelling_of_a_norm(ranks, stage, when, device):
    def loop(run, model, index, real, z):
        seen = []

        def log(now):
            if now == when and (index == 2 or dist.get_rank() == 0):
                # Torch's clipping lets the other ranks scale their parts as soon as rank 0 has asked for one norm.
                is_behind = (now, index) == ("before clipping", 0)
                seen.append(grad_norm(model.discriminator, 2) if is_behind else every_norm(model.discriminator))

        with run.phase("discriminator") as optimizer:
            run.backward(d_loss(model, real, model.generator(z)))
            log("before clipping")
            if index == 1 and not isinstance(run, Plain):
                seen.append(optimizer.clip_grad_norm_(0.05))
            else:
                seen.append(clip_grad_norm_(model.discriminator.parameters(), 0.05))
            log("before the step")
            optimizer.step()
            log("after the step")
        return seen

    ranks.on(device, 2).run(check, stage, loop, count=3, device=device)


def test_what_the_norm_does_not_tell_is_refused_after_the_step(ranks):
    def job():
        zero, model = shard(2)
        zero.backward(model.discriminator(batches(1)[0][0]).mean())
        zero.optimizers["discriminator"].step()
        g = model.discriminator[0].weight.grad
        with torch.inference_mode():
            assert g.reshape(-1).norm() == g.norm() > 0
        for read in (g.abs().sum, g.square().norm, g.clone().tolist, lambda: g.norm(1), lambda: g.norm(dim=0), g.long):
            with pytest.raises(RuntimeError, match="at most its Euclidean norm"):
                read()

    ranks(1).run(job)


def test_one_rank_cannot_read_what_the_others_have_already_changed(ranks):
    def job():
        zero, model = shard(2)
        zero.backward(model.discriminator(batches(1)[0][0]).mean())
        gradient = model.discriminator[0].weight.grad
        with pytest.raises(gan_zero.CollectiveError, match=r"gradient of discriminator\.0\.weight"):
            if dist.get_rank() == 0:
                gradient.norm()
            gradient.div_(2)
            clip_grad_norm_(model.discriminator.parameters(), 0.05)

    ranks(2).run(job, disposable=True)
