"""Under Lightning, one rank may sample or save alone, and all ranks may skip a batch."""

import io
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from lightning_support import PLAIN, Manual, Scheduled, against_ddp, loader, trainer
from parity import assert_same_weights, every_stage
from plain_torch import LATENT, batches

import gan_zero
from gan_zero.comm import watcher


class OnRankZero(pl.Callback):
    def __init__(self):
        self.found = []

    @torch.no_grad()
    def read(self, trainer, module, *_):
        if trainer.is_global_zero:
            torch.save([module.state_dict(), trainer.optimizers[0].state_dict()["state"]], file := io.BytesIO())
            weights, state = torch.load(io.BytesIO(file.getvalue()))
            self.found.append([dict(weights), state, module.generator(torch.ones(LATENT))])

    on_train_start = on_train_epoch_end = on_validation_end = on_train_end = read

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if index == 3:
            self.read(trainer, module)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_callback_samples_and_saves_on_rank_zero(ranks, stage):
    def script(run, module):
        run.fit(module, loader(batches()), loader(batches(2)))
        return next(each for each in run.callbacks if isinstance(each, OnRankZero)).found

    def job():
        with mock.patch.object(watcher, "_STALL_SECONDS", 0.4):
            against_ddp(stage, Manual, script, lambda: {"callbacks": [OnRankZero()], "max_epochs": 2})

    ranks(2).run(job)


class Reading(Manual):
    def on_train_start(self):
        self.seen = []

    def on_train_batch_end(self, outputs, batch, batch_idx):
        strategy, rank = self.trainer.strategy, torch.tensor(float(self.global_rank))
        if self.global_rank == 0:
            with torch.no_grad():
                self.seen.append(self.generator(torch.ones(LATENT)))
            self.seen.append(self.trainer.optimizers[0].state_dict()["state"][0]["exp_avg"].clone())
        waits = strategy.broadcast, strategy.reduce, self.all_gather, lambda _: strategy.barrier()
        self.seen.append(waits[batch_idx](rank))


def test_the_others_serve_rank_0_from_the_strategys_collectives(ranks):
    def script(run, module):
        run.fit(module, loader(batches(4)))
        return module.seen

    ranks(2).run(against_ddp, 3, Reading, script)


def test_the_ranks_validate_on_different_numbers_of_batches(ranks):
    class Validating(Manual):
        def validation_step(self, batch):
            self.scores.append(self.discriminator(self.generator(batch[1])))
            if self.global_rank == 0:
                self.scores.append(self.generator(batch[1][:1]))

    def script(run, module):
        module.scores = []
        run.fit(module, loader(batches(2)), loader(batches(2 + 2 * dist.get_rank())))
        return module.scores

    def job():
        with mock.patch.object(watcher, "_STALL_SECONDS", 0.4):
            against_ddp(3, Validating, script, lambda: {"max_epochs": 2})

    ranks(2).run(job)


@every_stage
def test_a_scheduled_module_skips_a_batch(ranks, stage):
    class Skipping(Scheduled):
        def training_step(self, batch, index):
            self.fails = index == 2 and dist.get_rank() == 1
            with gan_zero.skip_on_error(self):
                super().training_step(batch, index)

        def discriminator_loss(self, batch):
            if self.fails:
                raise torch.OutOfMemoryError("out of memory")
            return super().discriminator_loss(batch)

    def job():
        data = batches()
        trainer(PLAIN).fit(plain := Scheduled(), loader(data[:2] + data[3:]))
        (run := trainer(stage)).fit(module := Skipping(), loader(data))
        assert_same_weights(module, plain)
        assert run.global_step == 4

    ranks(2).run(job)
