"""A parameter that is listed twice: torch steps it twice, and clipping counts and scales it twice."""

import pytest
import torch
from lightning_support import Manual, against_ddp
from parity import STAGES, assert_same, assert_same_optimizer, assert_same_weights, check, shard, train
from plain_torch import adam, d_loss, g_loss, sgd

pytestmark = pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")


class SignSGD(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            param.sub_(self.state[param].setdefault("sum", torch.zeros_like(param)).add_(param.grad).tanh(), alpha=0.01)


def listed(network):
    """The last bias is so small that one rank owns none of it."""
    return [network[0].weight, *network.parameters(), network[-1].bias, network[-1].bias]


def optimizers_of(generator=adam, discriminator=sgd):
    return lambda model: {
        "generator": generator(listed(model.generator)),
        "discriminator": discriminator(listed(model.discriminator)),
    }


def clipping(run, model, index, real, z):
    norms = []
    for player in ("discriminator", "generator"):
        with run.phase(player) as optimizer:
            fake = model.generator(z)
            run.backward(g_loss(model, fake) if player == "generator" else d_loss(model, real, fake))
            if index % 2 and hasattr(optimizer, "clip_grad_norm_"):
                norms.append(optimizer.clip_grad_norm_(0.1))
            else:
                norms.append(torch.nn.utils.clip_grad_norm_(listed(getattr(model, player)), 0.1))
            optimizer.step()
    return norms


def test_it_is_stepped_and_clipped_as_in_torch(ranks):
    def job():
        for stage in STAGES:
            check(stage, clipping, optimizers=optimizers_of(sgd, adam), count=3)
        check(2, clipping, optimizers=optimizers_of(SignSGD, torch.optim.Adafactor), count=2)

    ranks(2).run(job)


def test_a_checkpoint_resumes(ranks, tmp_path):
    def job():
        zero, model = shard(2, optimizers=optimizers_of())
        train(zero, model, count=2)
        zero.save(tmp_path)
        resumed, resumed_model = shard(3, optimizers=optimizers_of())
        resumed.load(tmp_path)
        assert_same(train(resumed, resumed_model, clipping, 2), train(zero, model, clipping, 2))
        assert_same_weights(resumed_model, model)
        for name, optimizer in zero.optimizers.items():
            assert_same_optimizer(resumed.optimizers[name], optimizer)

    ranks(2).run(job)


class ListingTwice(Manual):
    def configure_optimizers(self):
        optimizers = list(optimizers_of()(self).values())
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8) for optimizer in optimizers]


def test_under_lightning(ranks):
    ranks(2).run(against_ddp, 2, ListingTwice)
