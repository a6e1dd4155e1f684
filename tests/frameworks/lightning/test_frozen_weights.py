"""`GANZeroStrategy(exclude_frozen_parameters=True)`."""

import functools

import pytest
import torch
from lightning_support import Scheduled, loader, trainer
from parity import assert_same_weights
from plain_torch import batches
from torch import nn

import gan_zero


class Taught(Scheduled):
    def __init__(self, teacher_seed=0):
        super().__init__({"phases": [{"name": "generator"}, {"name": "discriminator"}]})
        self.teacher_seed, self.teacher = teacher_seed, None

    def configure_model(self):
        if self.teacher is None:
            torch.manual_seed(self.teacher_seed)
            self.teacher = nn.Linear(1, 7).requires_grad_(False)

    def generator_loss(self, batch):
        return self.teacher(super().generator_loss(batch).view(1)).mean()


def test_a_run_resumes_without_its_frozen_weights_unless_they_differ(ranks, tmp_path):
    def job():
        def fit(module, stage, epochs, **options):
            lean = functools.partial(gan_zero.GANZeroStrategy, exclude_frozen_parameters=True)
            run = trainer(stage, strategy_class=lean, max_epochs=epochs)
            run.fit(module, loader(list(batches(2))), **options)
            return run

        fit(straight := Taught(), 0, 2)
        fit(Taught(), 3, 1).save_checkpoint(path := tmp_path / "saved.ckpt")
        with pytest.warns(UserWarning, match=r"lacks teacher\.weight, teacher\.bias\."):
            assert not [key for key in gan_zero.load_weights(path) if key.startswith("teacher")]
        with pytest.warns(UserWarning, match="lacks teacher"), pytest.raises(RuntimeError, match="Missing key"):
            Taught.load_from_checkpoint(path)
        with pytest.warns(UserWarning):
            Taught.load_from_checkpoint(path, strict=False)
        for stage in (2, 3):
            fit(resumed := Taught(), stage, 2, ckpt_path=path)
            assert_same_weights(resumed, straight)

        with pytest.raises(gan_zero.CheckpointError, match=r"other values for teacher\.weight"):
            fit(Taught(teacher_seed=1), 3, 2, ckpt_path=path)
        (lenient := Taught(teacher_seed=1)).strict_loading = False
        assert fit(lenient, 3, 2, ckpt_path=path).current_epoch == 2

    ranks(2).run(job, timeout=120)
