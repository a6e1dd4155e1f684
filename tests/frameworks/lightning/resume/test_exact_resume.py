"""On the same layout, a resumed run equals an unbroken one bit for bit."""

import functools

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import ModelCheckpoint
from resume_kit import EXACT, GAN, Points, Run, ValidatedGAN, assert_continues, plain_loader, seed, trainer
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from gan_zero import full_state_dict


class Stream(IterableDataset):
    """Of unknown length, and different in each epoch."""

    def __init__(self):
        self.place = {"epoch": 0, "index": 0}

    def __iter__(self):
        while self.place["index"] < 6:
            self.place["index"] += 1
            yield Points(noisy=True)[self.place["index"] + 7 * self.place["epoch"] + dist.get_rank()]
        self.place = {"epoch": self.place["epoch"] + 1, "index": 0}

    def state_dict(self):
        return self.place

    def load_state_dict(self, state):
        self.place = state


class SkipsOnce:
    """Applies a loaded position when it is next read, as streaming libraries do."""

    def __init__(self):
        self.read = self.skip = 0

    def __len__(self):
        return 3

    def __iter__(self):
        self.read, self.skip = self.skip, 0
        while self.read < 3:
            self.read += 1
            yield torch.randn(2, 3) + self.read

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.skip = state["read"]


def with_stateful_sampler(**options):
    return StatefulDataLoader(points := Points(), 2, sampler=StatefulDistributedSampler(points), **options)


LOADERS = {
    "plain": plain_loader,
    "plain, workers": lambda: DataLoader(Points(), 2, shuffle=True, num_workers=1, persistent_workers=True),
    "plain, weighted": lambda: DataLoader(Points(), 2, sampler=WeightedRandomSampler(range(1, 13), 12)),
    "torchdata, injected sampler": lambda: StatefulDataLoader(Points(noisy=True), 2),
    "torchdata, shuffled": lambda: StatefulDataLoader(Points(noisy=True), 2, shuffle=True),
    "torchdata, stateful sampler": with_stateful_sampler,
    "torchdata, workers": lambda: StatefulDataLoader(Points(), 2, shuffle=True, num_workers=1),
    "torchdata, unsized": lambda: StatefulDataLoader(Stream(), 2),
    "own": SkipsOnce,
}


def savers(folder):
    return [
        ModelCheckpoint(folder, "batch-{step}", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint(folder, "epoch-{epoch}", save_on_train_epoch_end=True, save_top_k=-1),
    ]


def resume_from_each(root, names, make_savers=savers, **options):
    unbroken = Run(root, callbacks=make_savers(root), **options)
    warned = {}
    for name in names:
        resumed = Run(root, resume=root / f"{name}.ckpt", **options)
        assert_continues(resumed, unbroken, name)
        warned[name] = "ended before the epoch ended" in resumed.warnings
    return warned


@pytest.mark.parametrize("kind", LOADERS)
def test_each_loader_resumes_mid_epoch_on_the_last_batch_and_between_epochs(ranks, tmp_path, kind):
    names = ["batch-step=1", "batch-step=5", "batch-step=6", "epoch-epoch=1"]  # Three batches make an epoch.
    warned, _ = ranks(2).run(resume_from_each, tmp_path, names, loader=LOADERS[kind], max_epochs=3, timeout=120)
    assert list(warned.values()) == [kind.startswith("plain")] * 2 + [False] * 2


@pytest.mark.parametrize(
    "options",
    [
        {"stage": 0},
        {"stage": 1, "precision": "bf16-mixed"},
        {"stage": 2, "precision": "bf16-true", "zero": {"offload_optimizer": True}},
        {"stage": 3, "zero": {"async_save": True}, "enable_progress_bar": True},
        {"stage": 3, "precision": "bf16-true", "zero": {"offload_parameters": True}},
        {"reload_dataloaders_every_n_epochs": 2, "loader": LOADERS["torchdata, shuffled"]},
        {"limit_train_batches": 2, "loader": with_stateful_sampler},
    ],
    ids="-".join,
)
def test_each_stage_and_setting_resumes_between_lazy_phases(ranks, tmp_path, options):
    ranks(2).run(resume_from_each, tmp_path, ["batch-step=3", "epoch-epoch=1"], max_steps=7, **options)


@pytest.mark.parametrize("interval", [1.0, 2])
def test_a_validation_is_neither_lost_nor_repeated(ranks, tmp_path, interval):
    def make_savers(folder):
        validated = ModelCheckpoint(folder, "valid-{epoch}", "score", save_top_k=-1, save_on_train_epoch_end=False)
        return [*savers(folder), validated]

    names = ["batch-step=2", "batch-step=3", "valid-epoch=0", "epoch-epoch=0"]
    options = {"module": ValidatedGAN, "loader": with_stateful_sampler, "val_check_interval": interval}
    ranks(2).run(resume_from_each, tmp_path, names, make_savers, max_epochs=2, **options)


class SaveAt(pl.Callback):
    def __init__(self, hook, step, path):
        def save(trainer, *args):
            if trainer.global_step == step and not trainer.sanity_checking:
                trainer.save_checkpoint(path)

        setattr(self, hook, save)


class QuietGAN(ValidatedGAN):
    def on_train_batch_end(self, *args):
        pass


def test_a_save_from_any_hook_between_batches_resumes_and_so_does_a_save_of_a_resumed_run(ranks, tmp_path):
    def check():
        options = {"module": QuietGAN, "loader": with_stateful_sampler, "max_epochs": 2, "val_check_interval": 2}
        places = {"on_train_start": 0, "on_train_batch_end": 2, "on_validation_start": 2, "on_train_epoch_start": 3}
        unbroken = Run(tmp_path, callbacks=[SaveAt(h, step, tmp_path / h) for h, step in places.items()], **options)
        for hook in places:
            again = [SaveAt(h, 2, tmp_path / f"{h}-again") for h in places if hook == "on_train_batch_end"]
            assert_continues(Run(tmp_path, resume=tmp_path / hook, callbacks=again, **options), unbroken, hook)
        for name in ("on_train_start-again", "on_validation_start-again"):
            assert_continues(Run(tmp_path, resume=tmp_path / name, seeded=3, **options), unbroken, name)

    ranks(2).run(check)


def test_a_run_that_was_cut_short_goes_on_as_a_longer_one_would(ranks, tmp_path):
    class StopOnOneRank(pl.Callback):
        def on_train_batch_end(self, trainer, *args):
            trainer.should_stop = trainer.global_step == 4 and trainer.global_rank == 1

    class Scored(ValidatedGAN):
        def on_validation_end(self):
            pass

    def check():
        options = {"module": Scored, "loader": LOADERS["torchdata, shuffled"]}
        unbroken = Run(tmp_path, max_steps=8, **options)
        for cut in ({"max_steps": 3}, {"max_steps": 4}, {"max_steps": 8, "callbacks": [StopOnOneRank()]}):
            Run(tmp_path, **cut, **options).trainer.save_checkpoint(tmp_path / "cut")
            resumed = Run(tmp_path, resume=tmp_path / "cut", max_steps=8, **options)
            assert resumed.module.events
            assert_continues(resumed, unbroken, cut)

    ranks(2).run(check)


class Regression(pl.LightningModule):
    """Automatic optimization, with a plateau scheduler that steps after the epoch's checkpoint."""

    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Dropout(), torch.nn.Linear(5, 1))

    def training_step(self, batch):
        self.log("rising", float(self.global_step), on_step=False, on_epoch=True, batch_size=1)
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "rising"}}


def test_automatic_optimization_resumes_with_accumulation_and_a_plateau_scheduler(ranks, tmp_path):
    def fit(number, resume=None, **options):
        seed(number)
        run = trainer(tmp_path, max_epochs=3, accumulate_grad_batches=2, **options)
        run.fit(module := Regression(), plain_loader(), ckpt_path=resume)
        return dict(full_state_dict(module)), run.optimizers[0].param_groups[0]["lr"]

    def check():
        unbroken = fit(1, callbacks=savers(tmp_path))
        assert unbroken[1] == 0.025
        for name in ("batch-step=3", "batch-step=4", "epoch-epoch=1"):
            torch.testing.assert_close(fit(2, tmp_path / f"{name}.ckpt"), unbroken, **EXACT)

    ranks(2).run(check)


def test_automatic_optimization_resumes_in_the_middle_of_an_accumulation(ranks, tmp_path):
    class SaveInTheMiddle(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if (trainer.current_epoch, batch_idx) == (1, 1):
                trainer.save_checkpoint(tmp_path / "middle")

    def fit(number, resume=None, **options):
        seed(number)
        run = trainer(tmp_path, max_epochs=2, accumulate_grad_batches=3, **options)
        run.fit(module := Regression(), plain_loader(), ckpt_path=resume)
        return dict(full_state_dict(module))

    def check():
        unbroken = fit(1, callbacks=[SaveInTheMiddle()])
        torch.testing.assert_close(fit(2, tmp_path / "middle"), unbroken, **EXACT)

    ranks(2).run(check)


def test_the_run_that_resumes_are_compared_with_is_that_of_ddp(ranks, tmp_path):
    def check():
        options = {"module": ValidatedGAN, "max_epochs": 2}
        ours = Run(tmp_path, callbacks=savers(tmp_path), **options)
        ddp = Run(tmp_path, strategy="ddp_find_unused_parameters_true", **options)
        assert ours.module.events == ddp.module.events
        # DDP keeps giving the other ranks rank 0's buffers, which feed the noise here.
        return ours.state(), ddp.state()

    ((ours, ddp),) = ranks(1).run(check)
    torch.testing.assert_close(ours, ddp)


def test_each_rank_gets_its_own_datamodule_state_back(ranks, tmp_path):
    class Data(pl.LightningDataModule):
        loaded = None
        train_dataloader = staticmethod(plain_loader)

        def state_dict(self):
            return {"rank": dist.get_rank()}

        def load_state_dict(self, state):
            self.loaded = state["rank"]

    def check():
        trainer(tmp_path, max_steps=1, callbacks=savers(tmp_path)).fit(GAN(), Data())
        trainer(tmp_path, max_steps=2).fit(GAN(), data := Data(), ckpt_path=tmp_path / "batch-step=1.ckpt")
        return data.loaded

    assert ranks(2).run(check) == [0, 1]


def test_what_cannot_resume_exactly_warns(ranks, tmp_path):
    def check():
        listed = functools.partial(DataLoader, Points(6), 2, sampler=[5, 3, 1, 0, 2, 4] * 2)
        saves = [*savers(tmp_path), SaveAt("on_train_batch_start", 1, tmp_path / "inside")]
        Run(tmp_path, loader=listed, callbacks=saves, max_epochs=1)
        runs = [
            Run(tmp_path, loader=listed, resume=tmp_path / n, max_epochs=1) for n in ("batch-step=1.ckpt", "inside")
        ]
        return [run.warnings for run in runs], runs[0].trainer.global_step

    (restarted, inside), steps = ranks(2).run(check)[0]
    assert "starts from its first batch again" in restarted and "StatefulDataLoader" in restarted
    assert "in the middle of a batch" in inside
    assert steps == 3
