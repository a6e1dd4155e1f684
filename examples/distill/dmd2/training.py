"""What surrounds the module in a run: its batches, its progress bar and its sample grids."""

import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningDataModule, Trainer
from pytorch_lightning.callbacks import ProgressBar
from torch.utils.data import DataLoader
from tqdm import tqdm

from gan_zero import EMA

from .images import Images, save_grid


class Batches(LightningDataModule):
    """The run's batches. Each follows from the seed, the step and the rank, so there is no position to save."""

    def __init__(self, images: Images | None, batch: int, teacher_samples: int, workers: int, seed: int) -> None:
        super().__init__()
        self.images, self.batch, self.workers, self.seed = images, batch, workers, seed
        self.teacher_batches = -(-teacher_samples // batch)

    def train_dataloader(self) -> Iterable[Any]:
        steps, count = itertools.count(self.trainer.global_step), self.batch // self.trainer.world_size
        if self.images is None:
            return ((int(self.random(step % self.teacher_batches).integers(2**32)), count) for step in steps)
        indices = (self.random(step).integers(len(self.images), size=count) for step in steps)
        # Without a generator of its own, the loader would draw from the one that training uses.
        return DataLoader(self.images, batch_sampler=indices, num_workers=self.workers, generator=torch.Generator())

    def random(self, step: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, step, self.trainer.global_rank])


class Progress(ProgressBar):
    """One bar for the whole run, and every so often a grid of the averaged student's samples. List it after the EMA."""

    is_enabled = True

    def __init__(self, ema: EMA, folder: Path, every: int) -> None:
        super().__init__()
        self.ema, self.folder, self.every, self.bar = ema, folder, every, tqdm(disable=True)

    def disable(self) -> None:
        self.is_enabled = False  # On every rank but the first.

    def print(self, *args: Any, **_: Any) -> None:
        tqdm.write(" ".join(map(str, args)))

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if self.is_enabled:
            self.bar = tqdm(desc="Distilling", total=trainer.max_steps, initial=trainer.global_step, mininterval=1)
        self.save_samples(trainer, module)

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if self.bar.update():  # Reading a loss waits for the GPU, so it is done only when the bar is redrawn.
            logged = trainer.callback_metrics.items()
            self.bar.set_postfix({name: float(loss) for name, loss in logged if name.startswith("loss/")})
        if trainer.global_step % self.every == 0 or trainer.global_step == trainer.max_steps:
            self.save_samples(trainer, module)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self.bar.close()

    def save_samples(self, trainer: Trainer, module: Any) -> None:
        with self.ema.applied(), torch.no_grad():  # Every rank enters, and then any one may run the student.
            if trainer.is_global_zero:
                noise = torch.randn(32, *module.diffusion.shape, generator=torch.Generator().manual_seed(0))
                images = torch.cat([module(part.to(module.device)) for part in noise.split(8)])
                self.folder.mkdir(parents=True, exist_ok=True)
                save_grid(images, self.folder / f"{trainer.global_step:06d}.png")
