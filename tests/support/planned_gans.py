"""Modules for `gan-zero plan` to run on fake tensors."""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gan_zero import GANZeroModule

R1 = {"name": "r1", "player": "discriminator", "every": 16, "lazy": True}


class Block(nn.Sequential):
    def __init__(self, width):
        super().__init__(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        return x + super().forward(x)


class Stddev(nn.Module):
    def forward(self, x):
        spread = x.unflatten(0, (2, -1)).std(0)  # minibatch-stddev
        return x + spread.repeat(2, 1, 1)


class Flat(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.flatten(1)).view_as(x)


class Attention(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(*[x[:, None]] * 3)[:, 0]


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


class Centred(nn.Module):
    def forward(self, x):
        x = x.transpose(0, 1)
        return (x - x.mean(0)).transpose(0, 1)


LAYERS = {
    "none": nn.Identity,
    "batch": lambda: nn.BatchNorm1d(12),
    "instance": lambda: nn.InstanceNorm1d(12),
    "frozen": lambda: nn.BatchNorm1d(12).eval(),
    "stddev": Stddev,
    "centred": Centred,
    "flat": lambda: Flat(12 * 32),
    "attention": Attention,
    "recurrent": lambda: Recurrent(32, 32, batch_first=True),
    "weight_norm": lambda: nn.utils.weight_norm(nn.Linear(32, 32)),
}

# Of the features [N, 32] of the samples, and those of other views of them.
LOSSES = {
    "mean": lambda x, y: x.tanh().mean() - 0.5 * y.mean(),
    "stock": lambda x, y: F.mse_loss(x, y) + F.cross_entropy(x, y.argmax(1)) + F.l1_loss(x, y.detach()),
    "sum by size": lambda x, y: x.square().sum() / len(x) + F.kl_div(x, y.softmax(1), reduction="batchmean"),
    "own label": lambda x, y: x[torch.arange(len(x)), y.argmax(1)].mean(),
    "only logged": lambda x, y: ((x - x.mean(0)).std(), x.mean())[1],
    "whole groups": lambda x, y: x.unflatten(0, (-1, 2)).std(1).mean(),
    "penalty": lambda x, y: torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0].square().mean(),
    "contrastive": lambda x, y: F.cross_entropy(x @ y.T, torch.arange(len(x))),
    "distances": lambda x, y: (x[:, None] - y).abs().mean(),
    "covariance": lambda x, y: (x.T @ x / len(x)).square().mean(),
    "feature matching": lambda x, y: F.mse_loss(x.mean(0), y.mean(0)),
    "relativistic": lambda x, y: F.softplus(x - y.mean()).mean(),
    "spectral convergence": lambda x, y: (x - y).norm() / y.norm(),
    "masked": lambda x, y: (x * (y > 0)).sum() / (y > 0).sum(),
    "sum": lambda x, y: F.mse_loss(x, y, reduction="sum"),
    "rolled": lambda x, y: (x * y.roll(1, 0)).mean(),
    "shifted": lambda x, y: (x * torch.cat([y[1:], y[:1]])).mean(),
    "shuffled": lambda x, y: (x * y[torch.randperm(len(y))]).mean(),
    "softmax": lambda x, y: (x * y.softmax(0)).mean(),
    "hardest": lambda x, y: x.mean(1).topk(len(x) // 2).values.mean(),
    "penalty of a mean": lambda x, y: torch.autograd.grad(x.sin().mean(), x, create_graph=True)[0].square().mean(),
}


def network(width, depth, layer="none"):
    return nn.Sequential(nn.Linear(width, width), LAYERS[layer](), *(Block(width) for _ in range(depth)))


class Blocks(GANZeroModule):
    """Its batches are [N, 12, width]. The discriminator has one of the `LAYERS`."""

    def __init__(self, width=32, depth=4, layer="none", teacher=0):
        super().__init__({"phases": [{"name": "discriminator"}, R1, {"name": "generator"}]})
        self.generator, self.discriminator = network(width, 1), network(width, depth, layer)
        self.teacher = network(width, teacher).requires_grad_(False) if teacher else nn.Identity()

    def configure_optimizers(self):
        return [torch.optim.Adam(getattr(self, name).parameters()) for name in self.players]

    def generator_loss(self, real):
        return self.generator(self.teacher(torch.randn_like(real))).square().mean()

    def discriminator_loss(self, real):
        return self.discriminator(real).square().mean()

    def r1_loss(self, real):
        scores = self.discriminator(real := real.detach().requires_grad_())
        return self.grad(scores, real)[0].square().mean()


class Compares(Blocks):
    """The discriminator has one of the `LOSSES`."""

    def __init__(self, loss):
        super().__init__(depth=0)
        self.schedule, self.loss = {"phases": [{"name": "discriminator"}, {"name": "generator"}]}, LOSSES[loss]

    def discriminator_loss(self, real):
        return self.loss(self.discriminator(real[:, 0]), self.discriminator(real[:, 1]))


class Graphed(Blocks):
    def __init__(self, **sizes):
        super().__init__(**sizes)
        self.schedule = {"phases": [{"name": "discriminator", "cuda_graph": True}, {"name": "generator"}]}


class Gathers(Blocks):
    def generator_loss(self, real):
        return super().generator_loss(self.all_gather(real))


class Shares(Blocks):
    def __init__(self):
        super().__init__()
        self.generator = network(32, 6)
        late = {"name": "discriminator", "start": 1000, "accumulate": 2}
        self.schedule = {"phases": [{"name": "generator", "terms": {"late": {10: 0, 20: 1, 30: 0}}}, late]}

    def shared_forward(self, real):
        return self.generator(real)

    def generator_loss(self, copies):
        is_due = self.schedule.phases[0].term_weights(self.global_step)["late"]
        return {"pixel": copies.mean(), "late": self.discriminator(copies).mean() if is_due else None}


class Loads(Blocks):
    def setup(self, stage):
        self.data = TensorDataset(torch.zeros(20, 12, 32), torch.zeros(20, dtype=torch.int64))

    def train_dataloader(self):
        return DataLoader(self.data, batch_size=6)

    def shared_forward(self, batch):
        return batch[0]


class LacksData(Blocks):
    def train_dataloader(self):
        raise FileNotFoundError("no such folder")


class Branches(Blocks):
    def generator_loss(self, real):
        if real.sum() > 0:
            return super().generator_loss(real)
        return None


class Logs(Blocks):
    def generator_loss(self, real):
        self.log("mean", real.mean().item())
        return super().generator_loss(real)


class Loops(Blocks):
    def discriminator_loss(self, real):
        return sum(self.discriminator(sample[None]).square().mean() for sample in real)


class FixedSize(Blocks):
    def generator_loss(self, real):
        return super().generator_loss(real + torch.randn(8, 12, 32))


class Ordinary(pl.LightningModule):
    """The discriminator and the generator of `Blocks`, in a `training_step`."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.discriminator = network(32, 1), network(32, 4)

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(each.parameters()) for each in (self.discriminator, self.generator)]
        return optimizers, [torch.optim.lr_scheduler.StepLR(optimizers[0], 10)]

    def training_step(self, real, batch_idx):
        losses = self.discriminator, lambda real: self.generator(torch.randn_like(real))
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(loss(real).square().mean())
            self.clip_gradients(optimizer, 1.0)
            optimizer.step()
            self.untoggle_optimizer(optimizer)
        self.lr_schedulers().step()
        self.log_dict({"rate": 1.0})


def examples():
    return DataLoader(torch.zeros(20, 12, 32), batch_size=5)
