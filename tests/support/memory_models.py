"""Small GANs with every kind of state, for the memory tests."""

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from lightning_fabric.plugins.environments import TorchElasticEnvironment
from torch import nn
from torch.utils.data import DataLoader

from gan_zero import GANZeroModule, GANZeroStrategy

FEATURES = 24


def networks(width=96):
    generator = nn.Sequential(
        nn.Linear(FEATURES, width), nn.BatchNorm1d(width), nn.Linear(width, width + 1), nn.Linear(width + 1, FEATURES)
    )
    discriminator = nn.Sequential(nn.Linear(FEATURES, 2 * width), nn.Tanh(), nn.Linear(2 * width, 1))
    return generator, discriminator


class Scheduled(GANZeroModule):
    """Adam beside SGD with momentum, a frozen layer inside a player, and a frozen network outside both."""

    def __init__(self, width=96, schedule=None):
        super().__init__(schedule)
        self.width = width

    def configure_model(self):
        self.generator, self.discriminator = networks(self.width)
        self.generator[0].requires_grad_(False)
        self.critic = nn.Linear(FEATURES, 3 * self.width).requires_grad_(False)

    def configure_optimizers(self):
        generator = torch.optim.Adam(self.generator.parameters(), amsgrad=True)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(generator, self.trainer.max_steps)
        discriminator = torch.optim.SGD(self.discriminator.parameters(), lr=0.01, momentum=0.9)
        return {"optimizer": generator, "lr_scheduler": scheduler}, {"optimizer": discriminator}

    def generator_loss(self, batch):
        return self.discriminator(self.generator(batch)).float().mean() / 100

    def discriminator_loss(self, batch):
        return self.discriminator(batch).float().mean() / 100


class Taught(Scheduled):
    """With a small frozen network that runs in every phase."""

    def configure_model(self):
        super().configure_model()
        self.teacher = nn.Sequential(*(nn.Linear(FEATURES, FEATURES) for _ in range(5))).requires_grad_(False)

    def generator_loss(self, batch):
        return super().generator_loss(self.teacher(batch))

    def discriminator_loss(self, batch):
        return super().discriminator_loss(self.teacher(batch))


class Manual(pl.LightningModule):
    players = ("generator", "discriminator")

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.discriminator = networks()

    def configure_optimizers(self):
        return [torch.optim.Adam(getattr(self, name).parameters()) for name in self.players]

    def loss(self, player, batch):
        return self.discriminator(self.generator(batch) if player == "generator" else batch).mean()

    def training_step(self, batch):
        for player, optimizer in zip(self.players, self.optimizers(), strict=True):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(self.loss(player, batch))
            optimizer.step()
            self.untoggle_optimizer(optimizer)


def fit(module, *, steps=2, precision="32-true", callbacks=(), summary=False, **strategy):
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=GANZeroStrategy(cluster_environment=TorchElasticEnvironment(), **strategy),
        precision=precision,
        max_steps=steps,
        callbacks=list(callbacks),
        enable_model_summary=summary,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, DataLoader(torch.randn(256, FEATURES), batch_size=4))
    return trainer
