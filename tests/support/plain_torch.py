"""The reference that gan_zero must equal: data parallelism in plain torch. Nothing here imports gan_zero."""

import collections
import contextlib
import itertools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

LATENT, WIDTH = 5, 9  # Odd sizes, so that partitions cut through tensors.


def mlp(*sizes, wrap=lambda layer: layer):
    layers = [module for pair in itertools.pairwise(sizes) for module in (wrap(nn.Linear(*pair)), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


class Pair(nn.Module):
    def __init__(self, generator=None, discriminator=None, **others):
        super().__init__()
        self.generator = mlp(LATENT, 13, 11, WIDTH) if generator is None else generator
        self.discriminator = mlp(WIDTH, 17, 7, 1) if discriminator is None else discriminator
        for name, other in others.items():
            setattr(self, name, other)


def adam(parameters, **options):
    """A large eps keeps Adam from magnifying the rounding of gradients near zero."""
    return torch.optim.Adam(parameters, **{"lr": 1e-2, "betas": (0.5, 0.99), "eps": 1e-3, **options})


def sgd(parameters, **options):
    return torch.optim.SGD(parameters, **{"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01, **options})


def two_optimizers(model):
    """Adam would hide a wrong scale of the gradients, and SGD has no step counts."""
    return {"generator": adam(model.generator.parameters()), "discriminator": sgd(model.discriminator.parameters())}


def batches(count=5, size=6, device="cpu"):
    random = torch.Generator().manual_seed(100 + (dist.get_rank() if dist.is_initialized() else 0))
    draws = [
        (torch.randn(size, WIDTH, generator=random), torch.randn(size, LATENT, generator=random)) for _ in range(count)
    ]
    return [((real + 1).to(device), z.to(device)) for real, z in draws]


def d_loss(model, real, fake):
    return F.softplus(model.discriminator(fake.detach())).mean() + F.softplus(-model.discriminator(real)).mean()


def g_loss(model, fake):
    return F.softplus(-model.discriminator(fake)).mean()


def average_gradients(model):
    parameters = list(model.parameters())
    reached = torch.tensor([p.grad is not None for p in parameters], dtype=torch.int32, device=parameters[0].device)
    dist.all_reduce(reached)
    by_dtype = collections.defaultdict(list)  # One all-reduce for each, as a collective is most of a test's time.
    for parameter, count in zip(parameters, reached.tolist(), strict=True):
        if count:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            by_dtype[parameter.grad.dtype].append(parameter.grad.detach())
    for gradients in by_dtype.values():
        dist.all_reduce(total := torch.cat([gradient.flatten() for gradient in gradients]))
        for gradient, part in zip(gradients, total.split([each.numel() for each in gradients]), strict=True):
            gradient.copy_(part.view(gradient.shape) / dist.get_world_size())


class Plain:
    """Whole optimizers on every rank, behind the calls that a loop makes on `GANZero`."""

    def __init__(self, model, optimizers, autocast=None):
        self.model, self.optimizers, self.autocast = model, optimizers, autocast

    def backward(self, loss, **options):
        with torch.autocast(loss.device.type, enabled=False):
            loss.backward(**options)
        average_gradients(self.model)

    @contextlib.contextmanager
    def phase(self, player):
        optimizer = self.optimizers[player]
        optimizer.zero_grad()
        own = {id(p) for group in optimizer.param_groups for p in group["params"]}
        idle = [p for p in self.model.parameters() if p.requires_grad and id(p) not in own]
        for p in idle:
            p.requires_grad_(False)
        device = next(self.model.parameters()).device
        with torch.autocast(device.type, self.autocast, enabled=bool(self.autocast), cache_enabled=False):
            yield optimizer
        for p in idle:
            p.requires_grad_(True)


def update(run, player, loss):
    with run.phase(player) as optimizer:
        run.backward(loss())
        optimizer.step()


def alternate(run, model, index, real, z):
    update(run, "discriminator", lambda: d_loss(model, real, model.generator(z)))
    update(run, "generator", lambda: g_loss(model, model.generator(z)))
