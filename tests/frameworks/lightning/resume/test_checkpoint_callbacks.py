"""`ModelCheckpoint` and `EarlyStopping` under the strategy, and saves that go wrong in a real run."""

import datetime
import os
import shutil
import signal
import threading
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from resume_kit import EXACT, GAN, Points, Run, ValidatedGAN, assert_continues, trainer
from torch.utils.data import DataLoader

from gan_zero import EMA, CheckpointError, CollectiveError, full_state_dict, gathered, load_weights
from gan_zero.checkpoint import Reader, writer


def step_of(path):
    return Reader(path).state("trainer")["global_step"]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


class Disagreeing(ValidatedGAN):
    SCORES = ((3.0, 1.0, 2.0, 4.0, 5.0, 6.0), (1.0, 9.0, 8.0, 0.5, 0.2, 0.1))

    def validation_step(self, batch, batch_idx):
        self.log("score", self.SCORES[self.global_rank][self.current_epoch])
        if self.global_rank == 0:
            self.log("alone", -float(self.current_epoch), rank_zero_only=True)


@pytest.mark.parametrize("background", [False, True])
def test_ranks_that_disagree_about_a_metric_keep_the_same_best_and_stop_together(ranks, tmp_path, background):
    def check():
        top = ModelCheckpoint(tmp_path / "top", "{epoch}-{score:.0f}", "score", save_top_k=2, save_last=True)
        alone = ModelCheckpoint(tmp_path / "alone", "{alone:.0f}", "alone")
        stoppers = [EarlyStopping("score", patience=2), EarlyStopping("alone")]
        options = {"module": Disagreeing, "max_epochs": 6, "zero": {"async_save": background}}
        run = Run(tmp_path, callbacks=[top, alone, *stoppers], **options)
        assert type(top) is ModelCheckpoint
        epochs, waited = run.trainer.current_epoch, stoppers[0].wait_count
        run.trainer.validate(run.module, DataLoader(Points(4)), ckpt_path="best", verbose=False)
        if weights := full_state_dict(run.module.generator):
            torch.testing.assert_close(weights, load_weights(top.best_model_path, submodule="generator"), **EXACT)
        return epochs, os.path.basename(top.best_model_path), waited

    assert ranks(2).run(check) == [(4, "epoch=1-score=1.ckpt", 2)] * 2
    assert names(tmp_path / "top") == ["epoch=1-score=1.ckpt", "epoch=2-score=2.ckpt", "last.ckpt"]
    assert names(tmp_path / "alone") == ["alone=-3.ckpt"]


def test_a_time_interval_saves_when_it_is_up_on_any_one_rank(ranks, tmp_path):
    def check():
        saver = ModelCheckpoint(tmp_path, "{step}", train_time_interval=datetime.timedelta(hours=1), save_top_k=-1)

        def an_hour_passes(trainer, *args):
            if (trainer.global_step, trainer.global_rank) in ((2, 1), (5, 0)):
                saver._last_time_checked -= 3600

        Run(tmp_path, callbacks=[saver, pl.callbacks.LambdaCallback(on_train_batch_end=an_hour_passes)], max_steps=6)

    ranks(2).run(check)
    assert names(tmp_path) == ["step=2.ckpt", "step=5.ckpt"]


@pytest.mark.parametrize("background", [False, True])
def test_the_link_to_the_last_checkpoint_never_dangles_and_resumes(ranks, tmp_path, background):
    def check():
        def saver():
            return [ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_last="link")]

        def remove(path, original=writer.remove):
            original(path)
            seen.append(step_of(tmp_path / "last.ckpt"))

        seen, options = [], {"zero": {"async_save": background}}
        Run(tmp_path, callbacks=saver(), max_steps=1, **options)
        dist.barrier()
        with mock.patch.object(writer, "remove", remove):
            Run(tmp_path, callbacks=saver(), resume="last", max_steps=3, **options)
        dist.barrier()
        resumed = Run(tmp_path, callbacks=saver(), resume="last", max_steps=5, **options)
        assert_continues(resumed, Run(tmp_path, max_steps=5))
        return seen

    assert ranks(2).run(check)[0] == [2, 3]
    assert names(tmp_path) == ["last.ckpt", "step=5.ckpt"]
    assert os.readlink(tmp_path / "last.ckpt") == "step=5.ckpt"


def test_ranks_that_resume_from_their_own_copies_go_on_past_a_removal(ranks, tmp_path):
    def fit(steps, resume=None):
        saver = ModelCheckpoint(tmp_path / "run", "{step}", every_n_train_steps=1)
        Run(tmp_path, callbacks=[saver], max_steps=steps, resume=resume)

    def check():
        fit(1)
        path = tmp_path / "run/step=1.ckpt"
        fit(3, shutil.copytree(path, tmp_path / "copy.ckpt") if dist.get_rank() else path)

    ranks(2).run(check)
    assert names(tmp_path / "run") == ["step=1.ckpt", "step=3.ckpt"]


def test_a_url_that_went_through_pathlib_is_not_taken_for_a_local_folder(ranks, tmp_path):
    def check():
        folder, message = tmp_path / "s3://bucket/run", 'turns "s3://" into "s3:/"'
        run = trainer(tmp_path, callbacks=[ModelCheckpoint(folder)], max_steps=1)
        with pytest.raises(CheckpointError, match=message):
            run.fit(GAN(), DataLoader(Points(), batch_size=2))
        assert run.global_step == 0
        finished = Run(tmp_path, max_steps=1).trainer
        with pytest.raises(CheckpointError, match=message):
            finished.save_checkpoint(folder / "last.ckpt")
        finished.save_checkpoint(tmp_path / "note:" / "last.ckpt")

    ranks(2).run(check)
    assert names(tmp_path) == ["note:"]


def test_weights_only_keeps_the_ema_for_evaluation_and_refuses_to_resume(ranks, tmp_path):
    def check():
        run = Run(tmp_path, callbacks=[ModelCheckpoint(tmp_path, "weights", save_weights_only=True)], max_epochs=1)
        ema, module, path = EMA("generator", decay=0.5), ValidatedGAN(), tmp_path / "weights.ckpt"
        trainer(tmp_path, stage=3, callbacks=[ema]).validate(module, DataLoader(Points(4)), path, verbose=False)
        with ema.applied():
            torch.testing.assert_close(dict(module.generator.named_parameters()), run.state()["ema"], **EXACT)
        with pytest.raises(CheckpointError, match=r"weights only.*load_weights"):
            Run(tmp_path, resume=path, max_epochs=2)

    ranks(2).run(check)
    assert not any(key.startswith("optimizer/") for key in Reader(tmp_path / "weights.ckpt").tensors)


def test_a_background_save_holds_the_state_of_its_step_while_training_goes_on(ranks, tmp_path):
    def check():
        def held_back(*args, original=writer.write_shards):
            assert released.wait(30)
            original(*args)

        def before_batch(trainer, *args):
            if trainer.global_step == 4:
                assert not (tmp_path / "three.ckpt").exists()
                dist.barrier()
                released.set()

        released = threading.Event()
        callbacks = [
            ModelCheckpoint(tmp_path, "three", every_n_train_steps=3),
            pl.callbacks.LambdaCallback(on_train_batch_start=before_batch),
        ]
        with mock.patch.object(writer, "write_shards", held_back):
            unbroken = Run(tmp_path, callbacks=callbacks, max_steps=5, zero={"async_save": True})
        assert_continues(Run(tmp_path, resume=tmp_path / "three.ckpt", max_steps=5), unbroken)

    ranks(2).run(check)


@pytest.mark.parametrize("steps", [1, 2], ids=["at the end of fit", "at the next save"])
def test_a_failed_background_save_raises_on_every_rank(ranks, tmp_path, steps):
    def check():
        (tmp_path / "file").touch()
        saver = ModelCheckpoint(tmp_path / "file/inside", every_n_train_steps=1)
        with pytest.raises(CheckpointError, match=r"background save to .*step=1.ckpt failed"):
            Run(tmp_path, callbacks=[saver], max_steps=steps, zero={"async_save": True})
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

    ranks(2).run(check)


def test_a_collective_call_on_one_rank_names_the_other_and_leaves_the_run_usable(ranks, tmp_path):
    def check():
        run = Run(tmp_path, stage=3, max_steps=1)
        zero = run.trainer.strategy.zero
        calls = {
            "save_checkpoint": lambda: run.trainer.save_checkpoint(tmp_path / "alone"),
            "zero.save": lambda: zero.save(tmp_path / "alone"),
            "full_state_dict": lambda: full_state_dict(run.module),
            "gathered": lambda: gathered(run.module).__enter__(),
            "ema.applied": lambda: run.ema.applied().__enter__(),
        }
        for index, (name, call) in enumerate(calls.items()):
            # A short timeout for the whole run would trip on a busy machine.
            with (
                mock.patch.dict(vars(run.trainer.strategy.sharded.settings), collective_timeout=0.1),
                mock.patch.object(run.trainer.strategy.sharded.group, "timeout", 0.1),
                mock.patch.dict(vars(run.trainer.strategy.settings), collective_timeout=0.1),
            ):
                if dist.get_rank() == index % 2:
                    # A read may be made alone, but the other rank can't serve it from torch's barrier.
                    late = rf"Rank {1 - index % 2} did not reach .*{name}"
                    stuck = r"rank 1: waiting in a collective of its own.*gan_zero\.barrier"
                    with pytest.raises(CollectiveError, match=stuck if name == "full_state_dict" else late):
                        call()
            dist.barrier()
        run.trainer.save_checkpoint(tmp_path / "together")

    ranks(2).run(check)
    assert names(tmp_path) == ["together"]


def test_a_save_under_a_rank_condition_ends_fit_on_both_ranks(ranks, tmp_path):
    def save_alone(trainer, *args):
        if trainer.is_global_zero:
            trainer.save_checkpoint(tmp_path / "alone")

    def check():
        try:
            callbacks = [pl.callbacks.LambdaCallback(on_train_batch_end=save_alone)]
            Run(tmp_path, callbacks=callbacks, max_steps=2, zero={"collective_timeout": 3})
        except CollectiveError as error:
            if dist.get_rank() == 0:
                (tmp_path / "error").write_text(str(error))
                os._exit(1)  # As the script would.
            raise

    _, other = ranks(2).outcomes(check)
    message = (tmp_path / "error").read_text()
    assert (
        "Rank 1 did not reach trainer.save_checkpoint(path)" in message and "rank 1 reached ending a batch" in message
    )
    assert not other.ok


@pytest.mark.parametrize(
    ("victim", "function", "survivor"),
    [(1, "gan_zero.checkpoint.writer.write_bytes", 1), (0, "gan_zero.checkpoint.leftovers.delete", 2)],
    ids=["while writing", "after the commit"],
)
def test_a_run_killed_while_it_overwrites_last_resumes_exactly(ranks, tmp_path, victim, function, survivor):
    def saver():
        return ModelCheckpoint(tmp_path, every_n_train_steps=1, save_top_k=0, save_last=True)

    def killed():
        def arm(trainer, *args):
            if (trainer.global_step, trainer.global_rank) == (1, victim):
                mock.patch(function, lambda *args: os.kill(os.getpid(), signal.SIGKILL)).start()

        callbacks = [saver(), pl.callbacks.LambdaCallback(on_train_batch_start=arm)]
        Run(tmp_path, callbacks=callbacks, max_steps=4, zero={"collective_timeout": 3})

    outcomes = ranks(2).outcomes(killed)
    assert outcomes[victim].exitcode == -signal.SIGKILL and not outcomes[1 - victim].ok
    assert step_of(tmp_path / "last.ckpt") == survivor

    def resume():
        assert_continues(Run(tmp_path, callbacks=[saver()], resume="last", max_steps=4), Run(tmp_path, max_steps=4))

    ranks(2).run(resume)
    assert names(tmp_path) == ["last.ckpt"] and len(names(tmp_path / "last.ckpt")) == 2


def test_damage_and_another_model_are_refused_on_every_rank(ranks, tmp_path):
    def check():
        Run(tmp_path, max_steps=1).trainer.save_checkpoint(path := tmp_path / "saved")
        with pytest.raises(CheckpointError, match=r"generator.0.weight is \(6, 3\) in the model and \(5, 3\)"):
            Run(tmp_path, module=lambda: GAN(width=6), resume=path, max_steps=2)
        for name in ("rank-1-0.safetensors", "rank-1.pt"):
            if dist.get_rank() == 0:
                data = bytearray((file := next(path.glob(f"*/{name}"))).read_bytes())
                data[-1] ^= 1
                file.write_bytes(data)
            dist.barrier()
            with pytest.raises(CheckpointError, match=f"{name} is damaged"):
                Run(tmp_path, resume=path, max_steps=2)

    ranks(2).run(check)
