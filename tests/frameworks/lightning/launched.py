"""A script for the launchers' tests: trains through `LightningCLI`, and writes the weights that it ends with."""

import torch
from lightning_support import Scheduled, loader
from plain_torch import batches
from pytorch_lightning.cli import LightningCLI

import gan_zero


class Model(Scheduled):
    def __init__(self, schedule: dict):
        super().__init__(schedule)

    def train_dataloader(self):
        return loader(batches())


if __name__ == "__main__":
    cli = LightningCLI(Model, seed_everything_default=False)
    state = gan_zero.full_state_dict(cli.model)  # After a spawned fit, this is the main process's plain model.
    if cli.trainer.is_global_zero:
        torch.save(state, "weights.pt")
