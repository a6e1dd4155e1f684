"""A small GAN in which every kind of state affects the result, and the means to train it on pooled ranks."""

import logging
import random
import warnings

import numpy as np
import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

from gan_zero import EMA, GANZeroModule, GANZeroStrategy, full_state_dict

SCHEDULE = {
    "phases": [
        {"name": "discriminator"},
        {"name": "r1", "player": "discriminator", "every": 4, "offset": 1, "lazy": True},
        {"name": "generator"},
    ]
}
EXACT = {"rtol": 0, "atol": 0}


class Points(Dataset):
    """With `noisy`, reading a sample draws from the process's generator, as an augmentation does."""

    def __init__(self, count=12, noisy=False):
        self.count, self.noisy = count, noisy

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        point = torch.tensor([index / 10, np.sin(index), np.cos(index)], dtype=torch.float32)
        return point + 0.01 * torch.randn(3) if self.noisy else point


class GAN(GANZeroModule):
    def __init__(self, width=5, noise=True):
        super().__init__(SCHEDULE)
        self.save_hyperparameters()
        self.generator = nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, 3))
        self.discriminator = nn.Sequential(nn.Linear(3, 7), nn.Tanh(), nn.Linear(7, 1))
        self.features = nn.Linear(3, 3).requires_grad_(False)
        self.register_buffer("drift", torch.zeros(()))
        self.events = []

    def configure_optimizers(self):
        generator = torch.optim.Adam(self.generator.parameters(), 0.01, eps=1e-3, amsgrad=True)
        discriminator = torch.optim.SGD(self.discriminator.parameters(), 0.05, momentum=0.9)
        return [generator, discriminator], [
            {"scheduler": torch.optim.lr_scheduler.ExponentialLR(generator, 0.9), "interval": "step"},
            {"scheduler": torch.optim.lr_scheduler.ExponentialLR(discriminator, 0.5), "interval": "epoch"},
        ]

    def fake(self, real):
        if not self.hparams.noise:
            return self.generator(real.flip(1))
        return self.generator(torch.randn_like(real) + random.random() + np.random.rand() + self.drift)

    def score(self, points):
        return self.discriminator(self.features(points))

    def discriminator_loss(self, real):
        return F.softplus(self.score(self.fake(real).detach())).mean() + F.softplus(-self.score(real)).mean()

    def r1_loss(self, real):
        real = real.detach().requires_grad_()
        return self.grad(self.score(real), real)[0].square().mean()

    def generator_loss(self, real):
        self.log("seen", real.mean(), on_step=False, on_epoch=True, sync_dist=True)
        return F.softplus(-self.score(self.fake(real))).mean()

    def on_train_epoch_start(self):
        self.note("epoch start")

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.note("batch", batch_idx, batch.tolist())

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.note("validation")

    def on_train_epoch_end(self):
        self.events.append(
            ("epoch end", self.current_epoch, self.global_step, float(self.trainer.callback_metrics["seen"]))
        )

    def note(self, *event):
        """Hooks change the state too, so one that a resumed run leaves out or repeats changes the result."""
        self.events.append((event[0], self.current_epoch, self.global_step, *event[1:]))
        if self.hparams.noise:
            self.drift += 0.01 * torch.randn(())


class ValidatedGAN(GAN):
    def validation_step(self, real, batch_idx):
        self.log("score", self.score(self.fake(real)).mean())


def seed(number):
    """Ranks are seeded apart, as their noise should be."""
    number = 100 * number + (dist.get_rank() if dist.is_initialized() else 0)
    torch.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


def trainer(root, *, stage=2, callbacks=(), strategy=None, zero=None, **options):
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    for nagging in ("many workers", "not empty", "LeafSpec", "validation_step", "set_vital", "dirpath has changed"):
        warnings.filterwarnings("ignore", f".*{nagging}")
    defaults = {
        "accelerator": "cpu",
        "devices": dist.get_world_size() if dist.is_initialized() else 1,
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": any(isinstance(callback, pl.callbacks.Checkpoint) for callback in callbacks),
    }
    strategy = strategy or GANZeroStrategy(stage=stage, **(zero or {}))
    return pl.Trainer(default_root_dir=root, strategy=strategy, callbacks=list(callbacks), **defaults | options)


def plain_loader():
    return DataLoader(Points(noisy=True), batch_size=2, shuffle=True)


class Run:
    """One `fit`, with an EMA, and all that it ended with."""

    def __init__(self, root, *, module=GAN, loader=plain_loader, resume=None, callbacks=(), seeded=None, **options):
        seed(seeded or (1 if resume is None else 2))
        self.module, self.ema = module(), EMA("generator", decay=0.7, ramp_up=0.5)
        self.trainer = trainer(root, callbacks=[*callbacks, self.ema], **options)
        validation = (
            DataLoader(Points(4), batch_size=2)
            if hasattr(module, "__mro__") and ValidatedGAN in module.__mro__
            else None
        )
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", ".*(resuming|checkpoint)")
            self.trainer.fit(self.module, loader(), validation, ckpt_path=resume)
        self.warnings = "\n".join(str(warning.message) for warning in caught)

    def state(self):
        state = {
            "weights": dict(full_state_dict(self.module)),
            "buffers": {name: buffer.clone() for name, buffer in self.module.named_buffers()},
            "optimizers": [optimizer.state_dict()["state"] for optimizer in self.trainer.optimizers],
            "rates": [optimizer.param_groups[0]["lr"] for optimizer in self.trainer.optimizers],
            "counters": [self.trainer.global_step, self.trainer.current_epoch],
        }
        with self.ema.applied():
            return state | {
                "ema": {name: param.detach().clone() for name, param in self.module.generator.named_parameters()}
            }


def assert_continues(resumed, unbroken, label=""):
    events = resumed.module.events
    for event, expected in zip(
        events, unbroken.module.events[len(unbroken.module.events) - len(events) :], strict=True
    ):
        assert event == expected, f"{label}: {event} in place of {expected}"
    torch.testing.assert_close(resumed.state(), unbroken.state(), **EXACT, msg=lambda text: f"{label}: {text}")
