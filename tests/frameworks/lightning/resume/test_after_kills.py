"""What a resumed run makes of the directory that a killed one left."""

import os
import shutil
from unittest import mock

import pytest
import torch.distributed as dist
from pytorch_lightning.callbacks import ModelCheckpoint
from resume_kit import GAN, Run

from gan_zero import CheckpointError
from gan_zero.checkpoint import Reader, writer

pytestmark = pytest.mark.slow

BEST = ["step=2.ckpt", "step=4.ckpt"]


class Scored(GAN):
    SCORES = (5.0, 2.0, 3.0, 1.0, 9.0, 0.5)

    def on_train_batch_end(self, *args):
        self.log("score", self.SCORES[self.global_step - 1])


class Worse(Scored):
    SCORES = (9.0,) * 6


def top_two(folder, **options):
    return ModelCheckpoint(folder, "{step}", "score", save_top_k=2, every_n_train_steps=1, **options)


def last_alone(folder):
    return ModelCheckpoint(folder, save_top_k=0, save_last=True, every_n_train_steps=3)


SAVERS = {
    "link": lambda folder: [top_two(folder, save_last="link")],
    "copy": lambda folder: [top_two(folder, save_last=True)],
    "two callbacks": lambda folder: [last_alone(folder), top_two(folder)],
    "no monitor": lambda folder: [ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_last="link")],
}


def fit(folder, savers, resume="last", steps=4, module=Scored, **options):
    with mock.patch("os.fsync"):
        Run(folder, module=module, callbacks=savers, resume=resume, max_steps=steps, stage=0, **options)
    dist.barrier()
    return savers[-1]


def states_on_disk(folder, savers, **options):
    """Copies of the folder as a kill would leave it, between any two saves, links and removals."""
    copies = []

    def copying(original):
        def call(*args):
            original(*args)
            if dist.get_rank() == 0:
                shutil.copytree(folder, f"{folder}-{len(copies)}", symlinks=True)
                copies.append(f"{folder}-{len(copies)}")

        return call

    with mock.patch.multiple(writer, **{name: copying(getattr(writer, name)) for name in ("_write", "link", "remove")}):
        fit(folder, savers, **options)
    dist.broadcast_object_list(shared := [copies])
    return shared[0]


def restore(folder, copy):
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder)
        shutil.copytree(copy, folder, symlinks=True)
    dist.barrier()


def names(folder):
    return sorted(os.listdir(folder))


@pytest.mark.parametrize(
    ("savers", "size", "background"),
    [("link", 2, True), ("copy", 1, False), ("two callbacks", 1, False), ("no monitor", 1, False)],
)
def test_after_a_kill_at_any_point_the_run_ends_with_the_checkpoints_of_an_unbroken_one(
    ranks, tmp_path, savers, size, background
):
    def check(folder=tmp_path / "run"):
        steps, best = (2, ["step=2.ckpt"]) if savers == "no monitor" else (4, BEST)
        options = {"steps": steps, "zero": {"async_save": background}}
        copies = states_on_disk(folder, SAVERS[savers](folder), **options)
        for copy in copies:
            restore(folder, copy)
            saver = fit(folder, SAVERS[savers](folder), **options)
            assert names(folder) == ["last.ckpt", *best], (names(copy), names(folder))
            assert saver.best_model_path == str(folder / best[-1])
            last = Reader(folder / "last.ckpt").state("trainer")["global_step"]
            assert last == steps or (savers, last) == ("two callbacks", 3)
        return len(copies)

    assert ranks(size).run(check)[0] >= 6


def test_a_better_checkpoint_from_before_the_kill_outlives_a_worse_second_try(ranks, tmp_path):
    def check(folder=tmp_path / "run"):
        copies = states_on_disk(folder, SAVERS["copy"](folder))
        restore(folder, next(copy for copy in copies if "step=4.ckpt" in names(copy)))
        saver = fit(folder, SAVERS["copy"](folder), module=Worse, steps=5)
        assert names(folder) == ["last.ckpt", *BEST] and saver.best_model_score == 1

    ranks(1).run(check)


def test_other_runs_copies_and_the_future_of_a_chosen_checkpoint_are_kept(ranks, tmp_path):
    def check():
        fit(tmp_path, [top_two(tmp_path)], resume=None, steps=1)
        fit(tmp_path, SAVERS["link"](tmp_path))
        shutil.copytree(tmp_path / "step=2.ckpt", tmp_path / "keep.ckpt")
        fit(tmp_path, SAVERS["link"](tmp_path), steps=6)
        before = ["keep.ckpt", "last.ckpt", "step=1.ckpt", "step=4.ckpt", "step=6.ckpt"]
        assert names(tmp_path) == before
        fit(tmp_path, [top_two(tmp_path)], resume=tmp_path / "step=4.ckpt", steps=6)
        assert names(tmp_path) == sorted([*before, "step=6-v1.ckpt"])

    ranks(1).run(check)


def test_resuming_from_the_newest_by_its_path_finishes_a_removal(ranks, tmp_path):
    def check(folder=tmp_path / "run"):
        copies = states_on_disk(folder, [top_two(folder)], resume=None)
        restore(folder, next(copy for copy in copies if "step=4.ckpt" in names(copy)))
        assert len(names(folder)) == 3
        fit(folder, [top_two(folder)], resume=folder / "step=4.ckpt", steps=5)
        assert names(folder) == BEST

    ranks(1).run(check)


@pytest.mark.parametrize(
    ("name", "target", "resume"),
    [
        ("last.ckpt", "gone.ckpt", "last"),
        ("last.ckpt", "last.ckpt", "last"),
        ("last-v1.ckpt", "gone.ckpt", "last"),
        ("last.ckpt", "gone.ckpt", "{folder}/last.ckpt"),
        ("", "unmounted", "last"),
        ("../hpc_ckpt_1.ckpt", "gone.ckpt", "hpc"),
    ],
)
def test_a_link_that_leads_nowhere_is_refused_on_every_rank(ranks, tmp_path, name, target, resume):
    folder = tmp_path / "checkpoints"
    if name:
        folder.mkdir()
        (folder / "last-v2.ckpt").touch()
    (folder / name).symlink_to(target)

    def check():
        with pytest.raises(CheckpointError, match=rf"is a link to {target}, which can't be found.*delete the link"):
            Run(tmp_path, callbacks=[ModelCheckpoint()], resume=resume.format(folder=folder), max_steps=1)

    ranks(2).run(check)


def test_a_last_checkpoint_that_a_kill_left_aside_is_refused(ranks, tmp_path):
    (tmp_path / "last.ckpt.replaced-0123abcd").touch()

    def check():
        with pytest.raises(CheckpointError, match=r"Rename .*last.ckpt.replaced-0123abcd back"):
            fit(tmp_path, SAVERS["link"](tmp_path))

    ranks(1).run(check)


def test_a_run_that_does_not_resume_replaces_a_dangling_link(ranks, tmp_path):
    (tmp_path / "last.ckpt").symlink_to("gone.ckpt")
    ranks(1).run(lambda: fit(tmp_path, SAVERS["link"](tmp_path), resume=None, steps=1) and None)
    assert os.readlink(tmp_path / "last.ckpt") == "step=1.ckpt"
