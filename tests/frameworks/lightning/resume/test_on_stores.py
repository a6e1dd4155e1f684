"""Lightning's checkpoints on a real S3 server."""

# ruff: noqa: F811  (the fixtures are imported)

import os
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.plugins.environments import SLURMEnvironment
from pytorch_lightning.utilities.exceptions import SIGTERMException
from resume_kit import EXACT, GAN, Run, assert_continues, plain_loader, trainer
from s3_server import requests, s3, s3_server  # noqa: F401

from gan_zero import CheckpointError, load_metadata, load_weights
from gan_zero.checkpoint.paths import locate
from gan_zero.checkpoint.storage import storage_of

pytestmark = pytest.mark.slow


class Scored(GAN):
    SCORES = (5.0, 2.0, 3.0, 1.0, 0.5)

    def on_train_batch_end(self, *args):
        super().on_train_batch_end(*args)
        self.log("score", self.SCORES[self.global_step - 1])


class Stopped(GAN):
    def on_train_batch_end(self, *args):
        super().on_train_batch_end(*args)
        if self.global_step == 2:
            signal.raise_signal(signal.SIGTERM)


def begin_save(url):
    """Returns what a first save leaves if it is killed."""
    (shard := storage_of(path := locate(url)).begin(path).shards / "rank-0.pt").write_bytes(b"half")
    return shard


def names(s3, folder=None):
    return sorted({name.partition("/")[0] for name in s3.objects(folder)})


def test_top_k_and_last_resume_exactly_from_a_store(ranks, s3, tmp_path):
    def fit(steps, **options):
        saver = ModelCheckpoint(s3.url, "{step}", "score", save_top_k=2, every_n_train_steps=1, save_last=True)
        run = Run(tmp_path, module=Scored, callbacks=[saver], resume="last", seeded=1, max_steps=steps, **options)
        dist.barrier()
        return run

    def check():
        assert "no last checkpoint yet" in fit(3).warnings or dist.get_rank()
        assert_continues(resumed := fit(4, zero={"async_save": True}), Run(tmp_path, module=Scored, max_steps=4))
        assert resumed.trainer.ckpt_path == f"{s3.url}/last.ckpt"
        return resumed.state()["weights"]

    killed = begin_save(f"{s3.url}/last.ckpt")
    weights = ranks(2).run(s3.run, check, timeout=120)[0]
    assert names(s3) == ["last.ckpt", "step=2.ckpt", "step=4.ckpt"] and not killed.exists()
    assert not list(tmp_path.iterdir())

    def load():
        return Scored.load_from_checkpoint(f"{s3.url}/step=4.ckpt").state_dict()

    torch.testing.assert_close(dict(ranks(1).run(s3.run, load)[0]), weights, **EXACT)
    torch.testing.assert_close(dict(load_weights(f"{s3.url}/last.ckpt")), weights, **EXACT)


def test_a_resumed_run_ranks_what_the_killed_one_saved_after_its_last(ranks, s3, tmp_path):
    def fit(steps):
        last = ModelCheckpoint(s3.url, save_top_k=0, save_last=True, every_n_train_steps=3)
        best = ModelCheckpoint(s3.url, "{step}", "score", save_top_k=2, every_n_train_steps=1)
        Run(tmp_path, module=Scored, callbacks=[last, best], resume="last", max_steps=steps, stage=0)
        return names(s3)

    def fit_after_an_outage(steps, name):
        """A failed read must not make the run forget its own checkpoints."""

        def refuse(method, arguments):
            if method == "get_object" and arguments["Key"].endswith(name):
                raise RuntimeError("out of order")

        with requests(refuse), pytest.raises(CheckpointError, match="out of order"):
            fit(steps)
        return fit(steps)

    def check():
        with mock.patch.object(ModelCheckpoint, "on_train_end"):  # As if killed.
            return [fit(2), fit_after_an_outage(4, ".gan-zero-run"), fit_after_an_outage(5, "4.ckpt/manifest.json")]

    assert ranks(1).run(s3.run, check, timeout=120)[0] == [
        [".gan-zero-run", "step=1.ckpt", "step=2.ckpt"],
        ["last.ckpt", "step=2.ckpt", "step=4.ckpt"],
        ["last.ckpt", "step=4.ckpt", "step=5.ckpt"],
    ]


def test_a_chosen_checkpoint_and_another_runs_are_kept(ranks, s3):
    def check():
        Run(s3.url, enable_checkpointing=True, max_steps=1)
        first = f"{s3.url}/checkpoints/epoch=0-step=1.ckpt"
        Run(s3.url, enable_checkpointing=True, max_steps=2, resume=first)
        Run(f"{s3.url}/other", enable_checkpointing=True, max_steps=2, resume=first)

    ranks(1).run(s3.run, check)
    assert names(s3, f"{s3.url}/checkpoints") == ["epoch=0-step=1.ckpt", "epoch=0-step=2.ckpt"]


def test_an_ordinary_last_ckpt_resumes_and_the_run_goes_on_beside_it(ranks, s3, tmp_path):
    def saver():
        return ModelCheckpoint(s3.url, save_top_k=0, save_last=True, every_n_train_steps=1)

    def check():
        trainer(tmp_path, strategy="auto", callbacks=[saver()], max_steps=1).fit(GAN(), plain_loader())
        runs = [Run(tmp_path, callbacks=[saver()], resume="last", max_steps=steps) for steps in (2, 3)]
        return [os.path.basename(run.trainer.ckpt_path) for run in runs]

    assert ranks(1).run(s3.run, check) == [["last.ckpt", "last-v1.ckpt"]]
    assert load_metadata(f"{s3.url}/last-v1.ckpt")["global_step"] == 3


def test_a_signal_saves_to_the_root_and_slurm_resumes_from_the_newest_whole_checkpoint(ranks, s3):
    def check():
        with pytest.raises(SIGTERMException):
            Run(s3.url, module=Stopped, max_steps=3)
        assert load_metadata(f"{s3.url}/last.ckpt")["global_step"] == 2
        begin_save(f"{s3.url}/hpc_ckpt_2.ckpt")
        paths = []
        for _ in range(2):
            fresh = trainer(s3.url, max_steps=1)
            with mock.patch.object(SLURMEnvironment, "detect", return_value=True):
                fresh.fit(GAN(), plain_loader())
            paths.append(fresh.ckpt_path)
            fresh.save_checkpoint(f"{s3.url}/hpc_ckpt_1.ckpt")
        return paths

    assert ranks(1).run(s3.run, check, disposable=True) == [[None, f"{s3.url}/hpc_ckpt_1.ckpt"]]


def test_a_missing_bucket_a_partial_copy_and_a_failed_removal_raise_on_all_ranks(ranks, s3, tmp_path):
    def refuse_removal(method, arguments):
        if method == "delete_object" and arguments["Key"].endswith("manifest.json"):
            raise PermissionError("may not delete")

    def check():
        for folder, resume, message, step in [
            ("s3://missing/run", None, 'The bucket "missing" .* does not exist', 0),
            ("s3://missing/run", "last", 'The bucket "missing" .* does not exist', 0),
            (f"{s3.url}/copied", "last", "has shards but no manifest.json", 0),
            (f"{s3.url}/kept", None, "Could not remove .* may not delete", 2),
        ]:
            run = trainer(tmp_path, callbacks=[ModelCheckpoint(folder, every_n_train_steps=1)], max_steps=3)
            with requests(refuse_removal), pytest.raises(CheckpointError, match=message):
                run.fit(GAN(), plain_loader(), ckpt_path=resume)
            assert run.global_step == step

    s3.fs.pipe_file(f"{s3.url}/copied/last.ckpt/shards-0123456789abcdef/rank-0.pt", b"copied")
    ranks(2).run(s3.run, check)
