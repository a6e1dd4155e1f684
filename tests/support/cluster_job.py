"""A GAN whose result does not depend on the number of ranks, its plain twin, and a script that trains it."""

import gc
import json
import os
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import softplus

import gan_zero

ROWS, FEATURES = 8, 8


def networks(width=16):
    torch.manual_seed(0)
    return nn.ModuleDict(
        {
            name: nn.Sequential(
                nn.Linear(FEATURES, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, outputs)
            )
            for name, outputs in [("generator", FEATURES), ("discriminator", 1)]
        }
    )


def optimizers(model):
    return {
        "generator": torch.optim.SGD(model.generator.parameters(), lr=0.02, momentum=0.9),
        "discriminator": torch.optim.Adam(model.discriminator.parameters(), lr=1e-3, eps=1e-4),
    }


def loss(model, player, iteration, rank=0, size=1):
    batch = torch.randn(2, ROWS, FEATURES, generator=torch.Generator().manual_seed(iteration))
    real, latents = batch[:, rank::size].to(model.generator[0].bias.device)
    score = model.discriminator(model.generator(latents))
    return softplus(-score).mean() if player == "generator" else (softplus(score) - model.discriminator(real)).mean()


def plain_weights(iterations, width=16):
    model = networks(width)
    plain = optimizers(model)
    for iteration in range(iterations):
        for player in ("discriminator", "generator"):
            model.zero_grad()
            loss(model, player, iteration).backward()
            plain[player].step()
    return model.state_dict()


def distance_from_plain(weights, iterations, width=16):
    """As a share of the distance that training moved the weights."""
    start, end = networks(width).state_dict(), plain_weights(iterations, width)
    error, moved = (torch.cat([(other[key] - end[key]).flatten() for key in end]).norm() for other in (weights, start))
    return float(error / moved)


def train(model, zero, iterations, before=lambda iteration: None):
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    for iteration in range(iterations):
        before(iteration)
        for player in ("discriminator", "generator"):
            with zero.phase(player) as optimizer:
                zero.backward(loss(model, player, iteration, rank, size))
                optimizer.step()


class GAN(gan_zero.GANZeroModule):
    def __init__(self, width=16, schedule=None):
        super().__init__(schedule)
        self.generator, self.discriminator = networks(width).values()

    def configure_optimizers(self):
        return list(optimizers(self).values())

    def generator_loss(self, batch):
        return loss(self, "generator", self.global_step, self.global_rank, self.trainer.world_size)

    def discriminator_loss(self, batch):
        return loss(self, "discriminator", self.global_step, self.global_rank, self.trainer.world_size)


def fit(module, steps, *, ckpt_path=None, strategy=None, **options):
    from pytorch_lightning import Trainer

    trainer = Trainer(
        **{"accelerator": "cpu", **options},
        strategy=gan_zero.GANZeroStrategy(**strategy or {}),
        max_steps=steps,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, torch.utils.data.DataLoader(range(400)), ckpt_path=ckpt_path)
    return trainer


def main(folder, nodes, width):
    """Two nodes save after 3 iterations, and the second then waits to be killed. One node resumes, and goes on to 6."""

    class Job(GAN):
        def on_train_start(self):
            gc.collect()  # The peaks count the whole heap, and the imports leave more garbage than this model's shard.

        def on_train_batch_start(self, batch, index):
            (folder / f"{nodes}-nodes-started-{self.global_step}").touch()
            if self.global_step == (3 if nodes == 2 else 5):
                report = gan_zero.memory_report(self)
                if self.global_rank == 0:
                    (folder / f"{nodes}-nodes.json").write_text(json.dumps([report.bytes(), report.peaks]))
            if nodes == 2 and self.global_step == 3:
                self.trainer.save_checkpoint(folder / "saved.ckpt")
            if self.global_step == 4 and self.trainer.node_rank == 1:
                (folder / f"{os.getpid()}.waiting").touch()
                time.sleep(120)

    resume = folder / "saved.ckpt" if nodes == 1 else None
    trainer = fit(Job(width), 6, num_nodes=nodes, devices=2, strategy={"stage": 3}, ckpt_path=resume)
    trainer.save_checkpoint(folder / "end.ckpt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
