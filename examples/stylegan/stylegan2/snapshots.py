"""What a run writes as it goes: sample grids, checkpoints and FID."""

import json
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.loggers import TensorBoardLogger
from pytorch_lightning.strategies import ParallelStrategy
from torch import Tensor

from gan_zero import EMA

from .data import ImageDataset
from .fid import FID
from .module import StyleGAN
from .pictures import grid, save_png, to_bytes
from .runs import link_last

TICK = 4000  # images


def grid_indices(dataset: ImageDataset, rows: int, columns: int) -> np.ndarray:
    """The images to show. If there are classes, each row holds one."""
    order = np.random.default_rng(0).permutation(len(dataset))
    if dataset.classes is None:
        return np.resize(order, rows * columns)
    classes = np.unique(dataset.classes)
    return np.concatenate(
        [np.resize(order[dataset.classes[order] == each], columns) for each in np.resize(classes, rows)]
    )


class Snapshots(Callback):
    """Writes the sample grids, checkpoints and FID.

    List it after the EMA, which must be updated before it is sampled.
    """

    def __init__(self, directory: Path, dataset: ImageDataset, ema: EMA, fid: FID | None = None) -> None:
        self.directory, self.dataset, self.ema, self.fid = directory, dataset, ema, fid
        self.columns = min(max(4096 // dataset.resolution, 4), 16)
        self.indices = grid_indices(dataset, self.columns * 5 // 8, self.columns)
        self.last_grid: Path | None = None
        self.zoom = max(64 // dataset.resolution, 1)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.directory, continued = trainer.strategy.broadcast(
            (self.directory, (self.directory / "fakes_init.png").exists())
        )
        if continued:
            return
        if trainer.is_global_zero:
            self._show(trainer, torch.stack([self.dataset[index] for index in self.indices]), "reals", "reals.png")
        with self.ema.applied():
            self._show_fakes(trainer, module, "fakes_init.png")

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        seen, interval = module.images_seen, module.config.snap * TICK
        if seen // interval == (seen - module.config.batch) // interval and trainer.global_step < trainer.max_steps:
            return
        # Snapshots less than a thousand images apart are told apart by the decimals.
        kimg = (
            f"{seen // 1000:06d}" if interval % 1000 == 0 and module.config.kimg % 1 == 0 else f"{seen / 1000:010.3f}"
        )
        trainer.save_checkpoint(snapshot := self.directory / f"network-snapshot-{kimg}.ckpt")
        if not trainer.strategy.broadcast(trainer.is_global_zero and link_last(snapshot)):
            trainer.save_checkpoint(self.directory / "last.ckpt")
        with self.ema.applied():
            self._show_fakes(trainer, module, f"fakes{kimg}.png")
            if self.fid is not None:
                self._report(
                    trainer,
                    module,
                    self.fid,
                    self.fid.measure(module.generator, cast(ParallelStrategy, trainer.strategy)),
                )

    @torch.no_grad()
    def _show_fakes(self, trainer: Trainer, module: StyleGAN, name: str) -> None:
        if not trainer.is_global_zero:
            return
        z = torch.randn(len(self.indices), module.config.latent_dim, generator=torch.Generator().manual_seed(0))
        inputs = (each.to(module.device).split(module.micro_batch) for each in (z, self.dataset.labels(self.indices)))
        images = [to_bytes(module.generator(*part, noise="const")).cpu() for part in zip(*inputs, strict=True)]
        self._show(trainer, torch.cat(images), "fakes", name)

    def _show(self, trainer: Trainer, images: Tensor, tag: str, name: str) -> None:
        picture = grid(images, self.columns)
        save_png(picture, self.directory / name, self.zoom)
        self.last_grid = self.directory / name
        if isinstance(trainer.logger, TensorBoardLogger):
            trainer.logger.experiment.add_image(tag, picture, trainer.global_step)

    def _report(self, trainer: Trainer, module: StyleGAN, fid: FID, value: float) -> None:
        if not trainer.is_global_zero:
            return
        record = {"kimg": module.images_seen / 1000, "fid": value, **fid.method}
        with (self.directory / "metric-fid.jsonl").open("a") as file:
            print(json.dumps(record), file=file)
        for logger in trainer.loggers:
            logger.log_metrics({fid.tag: value}, trainer.global_step)
        module.print(f"{record['kimg']:g} kimg: FID {value:.2f} ({fid.method['note']})")
