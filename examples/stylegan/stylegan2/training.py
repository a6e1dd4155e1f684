"""Puts the module, the strategy and the fast paths together for some hardware."""

import logging
import warnings
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

from gan_zero import GANZeroStrategy

from .config import Config
from .data import ImageDataset, training_loader
from .fast_path import KernelCheck
from .hardware import Hardware, eager_draws, tf32
from .module import StyleGAN
from .ops import use_backend

# Biases and other small tensors stay whole: gathering one would cost a collective and save a few kilobytes.
STAGE_3 = {"zero_optimization": {"stage3_param_persistence_threshold": 4096}}


def build_module(config: Config, hardware: Hardware) -> StyleGAN:
    torch.manual_seed(config.seed)
    return StyleGAN(
        asdict(config),
        ranks=hardware.ranks,
        compiled=hardware.compiled,
        graphed=hardware.graphed,
        recompute=hardware.recompute,
    )


def build_trainer(
    hardware: Hardware, *, iterations: int, callbacks: list[Callback], logger: Logger | bool = False, **options: Any
) -> Trainer:
    """Return a Lightning trainer with gan_zero's strategy for this hardware."""
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)  # its notes would break up the progress bar
    # A requeued job would start a new run from nothing. Without requeueing, SLURM's SIGTERM saves for --resume.
    on_slurm = SLURMEnvironment.detect() and not TorchElasticEnvironment.detect()
    return Trainer(
        plugins=SLURMEnvironment(auto_requeue=False) if on_slurm else None,
        accelerator="cuda" if hardware.gpu else "cpu",
        devices=hardware.devices,
        num_nodes=hardware.nodes,
        strategy=GANZeroStrategy(stage=hardware.stage, deepspeed_config=STAGE_3 if hardware.stage == 3 else None),
        max_steps=iterations,
        callbacks=[*callbacks, KernelCheck()] if hardware.gpu and hardware.fast else callbacks,
        benchmark=hardware.gpu,
        use_distributed_sampler=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        logger=logger,
        **options,
    )


def is_first_rank(hardware: Hardware) -> bool:
    """Return whether this is rank 0, before any process is started. Only a trainer knows every launcher's way."""
    return build_trainer(hardware, iterations=1, callbacks=[]).is_global_zero


def fit(
    trainer: Trainer,
    module: StyleGAN,
    dataset: ImageDataset,
    hardware: Hardware,
    checkpoint: Path | None = None,
) -> None:
    """Train the module, from a checkpoint if one is given."""
    config = module.config
    loader = training_loader(
        dataset,
        batch=config.batch,
        seed=config.seed,
        mirror=config.mirror,
        start=module.images_seen,
        rank=trainer.global_rank,
        ranks=trainer.world_size,
        workers=hardware.workers,
        pin_memory=hardware.gpu,
    )
    rounded = hardware.gpu and config.precision != "fp32"
    with (
        warnings.catch_warnings(),
        use_backend("auto" if hardware.fast else "plain"),
        tf32(rounded),
        eager_draws() if hardware.compiled else nullcontext(),
    ):
        warnings.filterwarnings("ignore", ".*does not have many workers")
        warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's use of torch, and nothing that a user can change
        # The loader has no state to restore: it starts from the count of images.
        warnings.filterwarnings("ignore", ".*resuming from a checkpoint that ended before the epoch ended")
        trainer.fit(module, loader, ckpt_path=checkpoint)
