"""Networks whose buffers follow each rank's data and decide the loss, and loops that show when they are broadcast."""

import contextlib

import torch
import torch.distributed as dist
from plain_torch import LATENT, WIDTH, batches, mlp
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Quantiser(nn.Module):
    """It writes one buffer through `.data`, replaces another, and has a constant one that is not saved."""

    def __init__(self, inputs=LATENT, outputs=WIDTH):
        super().__init__()
        self.layers = mlp(inputs, 7, outputs)
        self.register_buffer("codes", torch.randn(outputs))
        self.register_buffer("positives", torch.zeros((), dtype=torch.int64))
        self.register_buffer("scale", torch.full((outputs,), 0.5, dtype=torch.float64), persistent=False)

    def forward(self, x):
        return self.encode(x)

    def encode(self, x):
        features = self.layers(x)
        if self.training:
            self.codes.data.lerp_(features.detach().mean(0), 0.5)
            self.positives = self.positives + (x > 0).sum()
        return ((features - self.codes + 0.01 * (self.positives % 7)) * self.scale.clone()).float()


def networks(device="cpu", make=Quantiser):
    """A generator and a discriminator, which each rank draws differently, and their optimizers."""
    torch.manual_seed(dist.get_rank())
    pair = make().to(device), Quantiser(WIDTH, 1).to(device)
    return *pair, *(torch.optim.SGD(each.parameters(), 0.1, momentum=0.5) for each in pair)


def under_ddp(device="cpu", make=Quantiser, **options):
    g, d, opt_g, opt_d = networks(device, make)
    return DistributedDataParallel(g, **options), DistributedDataParallel(d, **options), opt_g, opt_d


def inner(network):
    return getattr(network, "module", network)


def train(g, d, opt_g, opt_d, backward=torch.Tensor.backward, *, fakes=torch.no_grad, between=None, steps=range(3)):
    """Train in turns. `between` runs after each iteration, and the discriminator's fakes are made in `fakes()`."""
    data = batches(steps.stop, device=next(iter(opt_g.param_groups[0]["params"])).device)
    for real, z in data[steps.start :]:
        with fakes():
            fake = g(z).detach()
        opt_d.zero_grad()
        backward(d(fake).square().mean() + (d(real) - 1).square().mean())
        opt_d.step()
        opt_g.zero_grad()
        backward((d(g(z)) - 1).square().mean())
        opt_g.step()
        if between is not None:
            between(g, z)
    return values(g, d)


def accumulate(g, optimizer, backward, no_sync):
    """Make two updates, of three forwards each."""
    optimizer.zero_grad()
    for index, (real, z) in enumerate(batches(6), 1):
        with no_sync() if index % 3 else contextlib.nullcontext():
            backward((g(z) - real).square().mean())
        if not index % 3:
            optimizer.step()
            optimizer.zero_grad()
    return values(g)


def values(*modules):
    """Return this rank's weights and buffers. Collective."""
    return [each.detach().clone() for module in modules for each in (*module.parameters(), *module.buffers())]
