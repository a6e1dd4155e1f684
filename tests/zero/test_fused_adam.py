"""Fused Adam skips by a flag on its device, and keeps its step counts there, which a resume must restore."""

import math

import pytest
import pytorch_lightning as pl
import torch
from fast_path_gans import D, G, Toy, assert_same, batches, fit
from parity import every_device


class Fused(Toy):
    def configure_optimizers(self):
        return [
            torch.optim.Adam(net.parameters(), eps=1e-3, fused=True) for net in (self.generator, self.discriminator)
        ]

    def fake(self, real):
        return self.generator(real.flip(1))

    def generator_loss(self, real):
        return super().generator_loss(real) * (math.nan if self.global_step == 1 else 1)


@every_device
@pytest.mark.parametrize("stage", [0, 1, 3])
def test_a_skip_and_a_resume_give_the_plain_result(ranks, tmp_path, device, stage):
    class Save(pl.Callback):
        def on_train_end(self, trainer, module):
            trainer.save_checkpoint(tmp_path / "saved.ckpt")

    def check():
        data = batches([8] * 3)
        plain = Fused([D, G]).to(device)
        plain.log = lambda *args, **kwargs: None
        optimizers = dict(zip(plain.players, plain.configure_optimizers(), strict=True))
        for index, real in enumerate(data * 2):
            for player in ("discriminator", "generator"):
                plain.zero_grad()
                getattr(Toy, f"{player}_loss")(plain, real.to(device)).backward()
                if (index, player) != (1, "generator"):
                    optimizers[player].step()
        fit(Fused([D, G]), data, stage=stage, device=device, callbacks=[Save()])
        state, _ = fit(Fused([D, G]), data, stage=stage, device=device, max_epochs=2, ckpt_path=tmp_path / "saved.ckpt")
        assert_same(state, plain.cpu().state_dict())

    ranks.on(device, 1).run(check)
