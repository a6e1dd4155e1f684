"""Rank 0 reads sharded values alone in a hook, while the other rank waits in one of the strategy's collectives."""

import torch
from lightning_support import Manual, against_ddp, loader
from plain_torch import LATENT, batches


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
