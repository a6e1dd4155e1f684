"""A script with DeepSpeed's usual flags: it trains under Lightning and in its own loop, and saves both."""

import argparse

import deepspeed
import pytorch_lightning as pl
import torch.distributed as dist
from lightning_support import Scheduled, loader
from parity import build, train
from plain_torch import batches

import gan_zero

if __name__ == "__main__":
    parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
    parser.add_argument("--local_rank", type=int)
    config = parser.parse_args().deepspeed_config

    model, optimizers = build()
    zero = gan_zero.GANZero(model, optimizers, deepspeed_config=config)
    train(zero, model)
    zero.save("own_loop")
    zero.close()
    data = loader(batches())

    options = {"logger": False, "enable_checkpointing": False, "use_distributed_sampler": False, "max_epochs": 1}
    trainer = pl.Trainer(strategy=gan_zero.GANZeroStrategy(deepspeed_config=config), devices=2, **options)
    trainer.fit(Scheduled(), data)
    trainer.save_checkpoint("lightning")
    assert dist.get_world_size() == 2 and trainer.strategy.settings.stage == 3
