"""However a run ends, the user's objects are as they were."""

import contextlib
import gc
import pickle
import signal
import weakref

import pytest
import pytorch_lightning as pl
import torch
from lightning_fabric.utilities.distributed import DistributedSamplerWrapper
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from resume_kit import EXACT, Points, ValidatedGAN, trainer
from torch.utils.data import DataLoader, RandomSampler

from gan_zero.checkpoint import Reader


class Evaluated(ValidatedGAN):
    def test_step(self, real):
        self.score(real)

    predict_step = test_step


class Fail(pl.Callback):
    def __init__(self, hook):
        def fail(*args, **kwargs):
            raise RuntimeError("on purpose")

        if hook:
            setattr(self, hook, fail)


def start_worker(worker):
    pass


def scaled(**options):
    return pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 4.0, **options))


def shape_of(owner):
    """Lightning itself gives each callback `log` and `log_dict`."""
    return type(owner), vars(owner).keys() - {"log", "log_dict"}


@pytest.mark.parametrize(
    ("verb", "failing_hook"),
    [
        ("fit", None),
        ("fit", "setup"),
        ("fit", "on_train_batch_end"),
        ("fit", "on_validation_batch_end"),
        ("validate", None),
        ("test", "on_test_batch_end"),
        ("predict", None),
    ],
)
def test_the_users_objects_are_as_they_were(ranks, tmp_path, verb, failing_hook):
    def check():
        sampler = DistributedSamplerWrapper(RandomSampler(Points(8)), 2, torch.distributed.get_rank())
        data = DataLoader(Points(8), 2, sampler=sampler, num_workers=1, worker_init_fn=start_worker)
        plugin, module = scaled(), Evaluated()
        callbacks = [Fail(failing_hook), EarlyStopping("score"), ModelCheckpoint(save_last="link")]
        run = trainer(tmp_path, callbacks=callbacks, plugins=[plugin], max_epochs=1, num_sanity_val_steps=0)
        owners = [data, sampler, sampler.dataset, plugin, *callbacks]

        def look():
            held = data.worker_init_fn, plugin.scaler, signal.getsignal(signal.SIGTERM), *run.callbacks
            return held, [shape_of(owner) for owner in owners]

        before, attributes = look(), set(vars(module))
        with pytest.raises(RuntimeError, match="on purpose") if failing_hook else contextlib.nullcontext():
            getattr(run, verb)(module, *[data, DataLoader(Points(4), 2)][: 1 + (verb == "fit")])
        assert look() == before
        assert set(vars(module)) == attributes

    ranks(2).run(check)


def test_ctrl_c_works_again_after_it_has_stopped_a_run(ranks, tmp_path):
    def check():
        def interrupt(*args):
            raise KeyboardInterrupt

        before = signal.getsignal(signal.SIGINT)
        run = trainer(tmp_path, callbacks=[pl.callbacks.LambdaCallback(on_train_batch_end=interrupt)], max_epochs=1)
        with pytest.raises(SystemExit):
            run.fit(Evaluated(), DataLoader(Points(8), 2), DataLoader(Points(4), 2))
        assert signal.getsignal(signal.SIGINT) is before

    ranks(1).run(check)


class Automatic(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.network = torch.nn.Linear(3, 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def training_step(self, batch):
        return self.network(batch).float().square().mean()


def test_the_scaler_has_ddps_scale_after_each_fit_and_a_later_save_has_it_too(ranks, tmp_path):
    def scales(strategy):
        plugin, module, found = scaled(growth_interval=2), Automatic(), []
        scaler, run = plugin.scaler, trainer(tmp_path, strategy=strategy, plugins=[plugin])
        for epochs in (1, 2):
            run.fit_loop.max_epochs = epochs
            run.fit(module, DataLoader(Points(), 2))
            found.append(scaler.state_dict())
        run.save_checkpoint(tmp_path / f"{strategy}.ckpt")
        return found

    def check():
        expected = scales("ddp")
        assert [(state["scale"], state["_growth_tracker"]) for state in expected] == [(8, 1), (32, 0)]
        assert scales("gan_zero") == expected
        assert Reader(tmp_path / "gan_zero.ckpt").state("trainer")["MixedPrecision"] == expected[-1]

    ranks(2).run(check)


class Seeds(Points):
    def __getitem__(self, index):
        return torch.randn(3)


def test_shielded_workers_are_seeded_as_lightning_seeds_them(ranks, tmp_path):
    def batches(strategy):
        pl.seed_everything(1, workers=True, verbose=False)
        seen = []
        spy = pl.callbacks.LambdaCallback(on_train_batch_start=lambda run, module, batch, index: seen.append(batch))
        data = DataLoader(Seeds(8), 2, num_workers=1)
        trainer(tmp_path, strategy=strategy, callbacks=[spy], max_epochs=1).fit(Automatic(), data)
        return seen

    ranks(2).run(lambda: torch.testing.assert_close(batches("gan_zero"), batches("ddp"), **EXACT))


def test_a_loader_that_was_replaced_is_not_kept_alive(ranks, tmp_path):
    class Reloading(Automatic):
        def train_dataloader(self):
            self.made.append(weakref.ref(points := Points(4)))
            return DataLoader(points, 2, num_workers=1)

        def on_train_end(self):
            gc.collect()
            self.freed = [reference() is None for reference in self.made]

    def check():
        module = Reloading()
        module.made = []
        trainer(tmp_path, max_epochs=3, reload_dataloaders_every_n_epochs=1).fit(module)
        assert module.freed == [True, True, False]

    ranks(2).run(check)


def test_a_callback_pickled_during_a_fit_loads_as_a_plain_one(ranks, tmp_path):
    def check():
        def keep(run, module):
            pickles.extend(pickle.dumps(callback) for callback in callbacks)

        pickles, callbacks = [], [EarlyStopping("seen", strict=False), ModelCheckpoint(tmp_path)]
        keeper = pl.callbacks.LambdaCallback(on_fit_start=keep)
        trainer(tmp_path, callbacks=[keeper, *callbacks], max_steps=1).fit(Automatic(), DataLoader(Points(), 2))
        assert [type(pickle.loads(each)) for each in pickles] == [EarlyStopping, ModelCheckpoint]

    ranks(2).run(check)
