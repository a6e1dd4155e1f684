"""One GAN, and its training in plain torch, for the scripts that use accelerate or Fabric."""

import contextlib
import gc

import torch
import torch.distributed as dist
import torch.nn.functional as F
from parity import assert_same, assert_same_optimizer, assert_same_weights
from plain_torch import LATENT, WIDTH, adam, average_gradients, batches, mlp, sgd
from torch import nn

MICRO_BATCHES, MAX_NORM, MAX_VALUE = 2, 0.05, 0.02


class GAN:
    """A generator, a discriminator and a frozen teacher. The ranks draw different weights, as unseeded ones would."""

    def __init__(self, seed=None, building=contextlib.nullcontext):
        gc.freeze()  # DeepSpeed collects garbage when it starts, which is slow over all that has been imported.
        torch.manual_seed(dist.get_rank() if seed is None else seed)
        with building():
            self.g = mlp(LATENT, 13, 11, WIDTH)
        self.d = mlp(WIDTH, 17, 7, 1)
        with building():
            self.teacher = mlp(WIDTH, 6, 3).requires_grad_(False)
        self.opt_g, self.opt_d = adam(self.g.parameters()), sgd(self.d.parameters())

    def d_loss(self, real, z, penalty=True):
        real = real.detach().requires_grad_()
        score = self.d(real)
        loss = F.softplus(self.d(self.g(z).detach())).mean() + F.softplus(-score).mean()
        return loss + torch.autograd.grad(score.sum(), real, create_graph=True)[0].square().mean() if penalty else loss

    def g_loss(self, z):
        fake = self.g(z)
        return F.softplus(-self.d(fake)).mean() + self.teacher(fake).square().mean()


class Codebook(nn.Linear):
    """Its buffer follows each rank's own data, and decides the loss."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(LATENT, 4)
        self.register_buffer("codes", torch.zeros(4))

    def forward(self, z):
        features = super().forward(z)
        self.codes.lerp_(features.detach().mean(0), 0.5)
        return (features - self.codes).square().mean()


def windows(first=0, last=3, device="cpu"):
    """For each update, its micro-batches."""
    data = batches(last * MICRO_BATCHES, device=device)
    return [data[index * MICRO_BATCHES : (index + 1) * MICRO_BATCHES] for index in range(first, last)]


def trained_in_plain_torch(device="cpu"):
    """Returns the GAN, and the generator's gradient norms. Its stray gradients reach the discriminator's next step."""
    gan, norms = GAN(seed=0), []
    for network in (gan.g, gan.d, gan.teacher):
        network.to(device)
    for window in windows(device=device):
        for index, (real, z) in enumerate(window, 1):
            (gan.d_loss(real, z) / MICRO_BATCHES).backward()
            if index == MICRO_BATCHES:
                average_gradients(gan.d)
                nn.utils.clip_grad_value_(gan.d.parameters(), MAX_VALUE)
                gan.opt_d.step()
                gan.opt_d.zero_grad()
            (gan.g_loss(z) / MICRO_BATCHES).backward()
        average_gradients(gan.g)
        norms.append(nn.utils.clip_grad_norm_(gan.g.parameters(), MAX_NORM))
        gan.opt_g.step()
        gan.opt_g.zero_grad()
        gan.opt_d.zero_grad()
    assert min(norms) > MAX_NORM
    return gan, norms


def assert_same_gan(gan, other, unwrap=lambda module: module, **tolerance):
    for name in ("g", "d", "teacher"):
        assert_same_weights(unwrap(getattr(gan, name)), unwrap(getattr(other, name)), **tolerance)
    assert_same_optimizer(gan.opt_g, other.opt_g, **tolerance)
    assert_same_optimizer(gan.opt_d, other.opt_d, **tolerance)


def values_of(gan):
    """Collective: copies of all that training changes."""
    weights = [[p.detach().clone() for p in network.parameters()] for network in (gan.g, gan.d, gan.teacher)]
    states = [optimizer.state_dict()["state"] for optimizer in (gan.opt_g, gan.opt_d)]
    return weights, torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, states)


def assert_identical(found, expected):
    assert_same(found, expected, rtol=0, atol=0)
