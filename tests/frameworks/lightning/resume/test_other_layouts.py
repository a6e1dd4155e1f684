"""Checkpoints move between numbers of ranks, stages and precisions, and in and out of plain Lightning."""

from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.plugins import MixedPrecision
from resume_kit import EXACT, GAN, Points, Run, plain_loader, trainer
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from gan_zero import CheckpointError, load_weights
from gan_zero.checkpoint import Reader
from gan_zero.cli import main

DDP = "ddp_find_unused_parameters_true"


class Quiet(GAN):
    """With no noise and the same batches on each rank, every layout must compute the same."""

    def __init__(self, width=5, noise=False):
        super().__init__(width, noise)


def same_batches():
    return DataLoader(Points(), batch_size=4)


def finish(root, resume=None, **options):
    options = {"module": Quiet, "loader": same_batches, "use_distributed_sampler": False, "max_epochs": 3} | options
    return Run(root, resume=resume, **options).state()


def start(root, **options):
    """The unbroken run, which leaves `step=4.ckpt` behind."""
    return finish(root, callbacks=[ModelCheckpoint(root, "{step}", every_n_train_steps=4, save_top_k=-1)], **options)


def plain_run(root, resume=None, **options):
    """One process, with no process group and no ZeRO."""
    return finish(root, resume, strategy="auto", **options)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((2, {"stage": 3}), (1, {"stage": 0})),
        ((1, {"stage": 1}), (2, {"stage": 3, "zero": {"offload_optimizer": True, "offload_parameters": True}})),
        ((2, {"stage": 0}), (3, {"stage": 2})),
    ],
    ids=str,
)
def test_another_layout_ends_where_plain_lightning_does(ranks, tmp_path, before, after):
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    ranks(before[0]).run(finish, tmp_path, callbacks=[saver], max_epochs=2, **before[1])
    resumed = ranks(after[0]).run(finish, tmp_path, tmp_path / "epoch=1.ckpt", **after[1])[0]
    torch.testing.assert_close(resumed, plain_run(tmp_path))


def test_a_change_of_precision_keeps_the_masters_and_the_moments(ranks, tmp_path):
    def check():
        def tensors(path):
            reader = Reader(path)
            return {
                key: reader.read(key)
                for key in reader.tensors
                if "buffers" not in key and "features" not in key and "running" not in key
            }

        start(tmp_path, precision="bf16-true", max_epochs=2)
        path = tmp_path / "step=4.ckpt"
        for precision in ("32-true", "bf16-mixed", "bf16-true"):
            run = Run(tmp_path, module=Quiet, resume=path, max_steps=4, stage=3, precision=precision)
            run.trainer.save_checkpoint(path := tmp_path / precision)
            torch.testing.assert_close(tensors(path), tensors(tmp_path / "step=4.ckpt"), **EXACT)
        assert finish(tmp_path, tmp_path / "32-true")["counters"] == [9, 3]

    ranks(2).run(check)


def test_on_other_ranks_the_epoch_starts_over_with_a_warning_and_no_two_ranks_share_their_noise(ranks, tmp_path):
    def loader():
        return StatefulDataLoader(Points(), 2)

    def save():
        Run(tmp_path, loader=loader, callbacks=[ModelCheckpoint(tmp_path, "mid", every_n_train_steps=5)], max_steps=5)

    def resume():
        run = Run(tmp_path, loader=loader, resume=tmp_path / "mid.ckpt", max_epochs=2)
        batches = [event[-1] for event in run.module.events if event[0] == "batch"]
        return [round(10 * point[0]) for batch in batches for point in batch], run.warnings, torch.rand(()).item()

    ranks(2).run(save)
    seen, warnings, draws = zip(*ranks(3).run(resume), strict=True)
    assert sorted(index for indices in seen for index in indices) == list(range(12))
    assert "3 rank(s) in place of 2" in warnings[0]
    assert len(set(draws)) == 3


@pytest.mark.parametrize("stage", [1, 3])
def test_an_ordinary_checkpoint_resumes_under_zero_with_its_optimizers_and_ema(ranks, tmp_path, stage):
    unbroken = plain_run(tmp_path, callbacks=[ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)])
    assert (tmp_path / "epoch=0.ckpt").is_file()
    torch.testing.assert_close(ranks(2).run(finish, tmp_path, tmp_path / "epoch=0.ckpt", stage=stage)[0], unbroken)


def test_an_export_resumes_under_ddp_and_so_does_the_directory_itself(ranks, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
    unbroken = ranks(2).run(finish, tmp_path, callbacks=[saver], stage=3)[0]
    assert not main(["export", str(tmp_path / "step=3.ckpt"), str(tmp_path / "plain.ckpt")])
    for name in ("plain.ckpt", "step=3.ckpt"):
        resumed = ranks(2).run(finish, tmp_path, tmp_path / name, strategy=DDP, module=Unlogged)[0]
        torch.testing.assert_close(resumed, unbroken)


class Unlogged(Quiet):
    def on_train_epoch_end(self):
        pass


def test_the_loss_scale_resumes_and_travels_both_ways(ranks, tmp_path):
    def growing():
        return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2))]

    def fit(resume=None, **options):
        options = {"module": Quiet, "loader": same_batches, "use_distributed_sampler": False} | options
        return Run(tmp_path, resume=resume, plugins=growing(), **options)

    def scales(run):
        return [player.own_scale.scale for player in run.trainer.strategy.sharded.players.values()]

    def check():
        (first := fit(max_epochs=1)).trainer.save_checkpoint(tmp_path / "zero")
        assert scales(first) == [8, 16]  # Three updates, and four.
        resumed, unbroken = fit(tmp_path / "zero", max_epochs=2), fit(max_epochs=2)
        torch.testing.assert_close(resumed.state(), unbroken.state(), **EXACT)
        assert scales(resumed) == scales(unbroken) == [32, 64]
        ddp = fit(tmp_path / "zero", strategy=DDP, max_epochs=1)
        assert ddp.trainer.precision_plugin.scaler.get_scale() == 8
        ddp.trainer.save_checkpoint(tmp_path / "ddp.ckpt")
        assert scales(fit(tmp_path / "ddp.ckpt", max_epochs=1)) == [8, 8]

    ranks(2).run(check)


class Unchanged(pl.LightningModule):
    def __init__(self, width, name=None):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Linear(3, width)

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def test_load_from_checkpoint_opens_a_directory_for_any_module(ranks, tmp_path):
    def train():
        for name, module in {"ours": GAN(4), "any": Unchanged(2), "pickled": Unchanged(2, Path("name"))}.items():
            (run := trainer(tmp_path, stage=3, max_steps=1)).fit(module, plain_loader())
            run.save_checkpoint(tmp_path / name)
        trainer(tmp_path, max_steps=2).fit(Unchanged(2), plain_loader(), ckpt_path=tmp_path / "pickled")

    ranks(2).run(train)
    for name, cls in {"ours": GAN, "any": Unchanged}.items():
        loaded = cls.load_from_checkpoint(tmp_path / name, map_location="cpu")
        torch.testing.assert_close(loaded.state_dict(), load_weights(tmp_path / name), **EXACT)
    assert Unchanged.load_from_checkpoint(tmp_path / "any", name="new").hparams == {"width": 2, "name": "new"}
    with pytest.raises(CheckpointError, match="weights_only=False"):
        Unchanged.load_from_checkpoint(tmp_path / "pickled")
    assert Unchanged.load_from_checkpoint(tmp_path / "pickled", weights_only=False).hparams.name == Path("name")


def test_a_process_that_is_no_rank_saves_an_ordinary_checkpoint(tmp_path):
    (run := trainer(tmp_path)).strategy.connect(module := Unchanged(2))
    run.save_checkpoint(tmp_path / "plain.ckpt")
    torch.testing.assert_close(torch.load(tmp_path / "plain.ckpt")["state_dict"], module.state_dict(), **EXACT)


def test_the_unified_namespace_resumes_and_opens_directories_too(ranks, tmp_path):
    def check():
        import lightning.pytorch as unified

        from gan_zero.lightning import GANZeroStrategy

        class Net(unified.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = torch.nn.Linear(3, 2)

        Net.training_step, Net.configure_optimizers = Unchanged.training_step, Unchanged.configure_optimizers

        def fit(number, resume=None):
            torch.manual_seed(number)
            saver = unified.callbacks.ModelCheckpoint(
                tmp_path, f"{number}-{{step}}", every_n_train_steps=2, save_top_k=-1
            )
            options = {"accelerator": "cpu", "devices": 2, "logger": False, "enable_progress_bar": False}
            run = unified.Trainer(strategy=GANZeroStrategy(), callbacks=[saver], max_steps=4, **options)
            run.fit(Net(), plain_loader(), ckpt_path=resume)
            return Net.load_from_checkpoint(saver.best_model_path).state_dict()

        torch.testing.assert_close(fit(1), fit(2, tmp_path / "1-step=2.ckpt"), **EXACT)

    ranks(2).run(check, timeout=120)
