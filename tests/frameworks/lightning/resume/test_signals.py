"""SIGTERM and SLURM's notice end in a save at the end of the batch, whichever rank they reach, and whenever."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from cluster_processes import free_port
from processes import SUPPORT, python_path
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.plugins.environments import SLURMEnvironment
from pytorch_lightning.utilities.exceptions import SIGTERMException
from resume_kit import GAN, Points, Run, ValidatedGAN, assert_continues, trainer
from torch.utils.data import DataLoader

from gan_zero import load_weights
from gan_zero.checkpoint import Reader

pytestmark = pytest.mark.slow


class Send(pl.Callback):
    """Signals one rank from inside a hook."""

    def __init__(self, hook, step, rank=1, number=signal.SIGTERM, workers=False):
        def send(trainer, *args, **kwargs):
            if (trainer.global_step, trainer.global_rank) == (step, rank) and not trainer.sanity_checking:
                processes = trainer.train_dataloader._iterator._workers if workers else []
                for pid in [os.getpid(), *(process.pid for process in processes)]:
                    os.kill(pid, number)

        setattr(self, hook, send)


def stopped(root, **options):
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SIGTERMException) as stop:
        Run(root, **options)
    assert not stop.value.code and signal.getsignal(signal.SIGTERM) is before


def step_of(path):
    return Reader(path).state("trainer")["global_step"]


def test_sigterm_at_any_moment_saves_and_the_run_goes_on_exactly(ranks, tmp_path):
    moments = [  # The hook, the step and the rank of the signal; then the step that is saved.
        ("setup", 0, 1, 1),
        ("on_before_backward", 1, 0, 2),
        ("on_before_optimizer_step", 2, 1, 3),
        ("on_validation_batch_end", 3, 1, 4),
        ("on_train_epoch_end", 3, 0, 4),
        ("on_train_batch_start", 4, 1, 5),
    ]

    def check():
        options = {"module": ValidatedGAN, "max_steps": 5, "stage": 3, "zero": {"async_save": True}}
        unbroken = Run(tmp_path, **options)
        for hook, step, rank, saved in moments:
            root = tmp_path / hook
            stopped(root, callbacks=[Send(hook, step, rank), ModelCheckpoint(save_weights_only=True)], **options)
            assert step_of(root / "checkpoints/last.ckpt") == saved, hook
            if saved < 5:
                assert_continues(Run(root, resume="last", callbacks=[ModelCheckpoint()], **options), unbroken, hook)

    ranks(2).run(check, timeout=180)


@pytest.mark.parametrize("moment", ["the process group", "the first meeting", "prepare_data", "setup"])
def test_sigterm_ends_a_rank_that_waits_for_the_others_at_the_start(ranks, tmp_path, moment):
    def hold_up(now, waiting):
        """On rank 0, in place of a long delay: cancel the job."""
        if now == moment and int(os.environ["RANK"]) == 0:
            time.sleep(2)
            os.kill(waiting, signal.SIGTERM)
            while psutil.pid_exists(waiting):
                time.sleep(0.1)
            os._exit(0)

    def start(port):
        dist.all_gather_object(processes := [None, None], os.getpid())

        class Slow(GAN):
            def prepare_data(self):
                hold_up("prepare_data", processes[1])

            def setup(self, stage):
                hold_up("setup", processes[1])

        if moment == "the process group":
            dist.destroy_process_group()
            os.environ["MASTER_PORT"] = port
        hold_up("the process group", processes[1]), hold_up("the first meeting", processes[1])
        trainer(tmp_path, devices=2, max_steps=1).fit(Slow(), DataLoader(Points(), 2))

    ranks(2).close()  # New processes, whose ranks have not met yet.
    assert ranks(2).outcomes(start, free_port(), timeout=30)[1].exitcode == -signal.SIGTERM


def test_without_a_checkpoint_callback_another_runs_checkpoint_is_kept(ranks, tmp_path):
    def check():
        stopped(tmp_path, callbacks=[Send("on_train_batch_start", 0)], max_steps=9)
        stopped(tmp_path, callbacks=[Send("on_train_batch_start", 1)], max_steps=9)
        stopped(tmp_path, callbacks=[Send("on_train_batch_start", 2)], max_steps=9, resume=tmp_path / "last-v1.ckpt")

    ranks(2).run(check)
    assert {path.name: step_of(path) for path in tmp_path.iterdir()} == {"last.ckpt": 1, "last-v1.ckpt": 3}


def test_workers_outlive_a_signal_to_the_whole_job_and_a_handler_of_the_users_still_runs(ranks, tmp_path):
    def check():
        heard = []
        signal.signal(signal.SIGTERM, lambda number, frame: heard.append(number))
        loader = DataLoader(Points(40), 2, num_workers=1, persistent_workers=True)
        pause = pl.callbacks.LambdaCallback(on_train_batch_end=lambda *args: time.sleep(0.2))
        send = Send("on_train_batch_start", 1, workers=True)
        stopped(tmp_path, loader=lambda: loader, callbacks=[send, pause], max_steps=9)
        return heard

    assert ranks(2).run(check) == [[], [signal.SIGTERM]]
    assert step_of(tmp_path / "last.ckpt") == 2


@pytest.mark.parametrize("hook", ["setup", "on_fit_start"])
def test_a_handler_that_a_hook_sets_runs_once_beside_the_save(ranks, tmp_path, hook):
    def check():
        heard = []

        def install(*args, **kwargs):
            replaced = signal.signal(signal.SIGTERM, lambda *args: (heard.append(args[0]), replaced(*args)))

        callbacks = [pl.callbacks.LambdaCallback(**{hook: install}), Send("on_train_batch_start", 1)]
        with pytest.raises(SIGTERMException):
            Run(tmp_path, callbacks=callbacks, max_steps=9)
        return heard

    assert ranks(2).run(check) == [[], [signal.SIGTERM]]
    assert step_of(tmp_path / "last.ckpt") == 2


def test_workers_outlive_a_ctrl_c_that_the_user_turns_into_sigterm(ranks, tmp_path):
    def check():
        def convert(*args):  # Late, so that the worker lacks the handler, as a spawned one does.
            signal.signal(signal.SIGINT, lambda *_: signal.raise_signal(signal.SIGTERM))

        def look(trainer, *args):
            (worker,) = trainer.train_dataloader._iterator._workers
            worker.join(0.5 * (trainer.global_step == 2))
            assert worker.is_alive()

        loader = DataLoader(Points(40), 2, num_workers=1, persistent_workers=True)
        hooks = pl.callbacks.LambdaCallback(on_train_batch_start=convert, on_train_batch_end=look)
        send = Send("on_train_batch_start", 1, rank=0, number=signal.SIGINT, workers=True)
        stopped(tmp_path, loader=lambda: loader, callbacks=[hooks, send], max_steps=9)

    ranks(1).run(check)
    assert step_of(tmp_path / "last.ckpt") == 2


def enter_slurm(folder, scontrol_status):
    """The environment of `srun`, with an `scontrol` that only writes down its arguments."""
    rank = str(dist.get_rank())
    tools = folder / f"bin-{rank}"
    tools.mkdir()
    (tools / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {folder}/requests\nexit {scontrol_status}\n')
    (tools / "scontrol").chmod(0o755)
    del os.environ["TORCHELASTIC_RUN_ID"]
    os.environ.update(SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="2", SLURM_PROCID=rank, SLURM_LOCALID=rank)
    os.environ.update(SLURM_NODEID="0", SLURM_JOB_ID="4321", SLURM_JOB_NAME="gan", SLURM_NODELIST="127.0.0.1")
    os.environ["PATH"] = f"{tools}{os.pathsep}{os.environ['PATH']}"


@pytest.mark.parametrize(("number", "requests"), [(signal.SIGUSR1, "requeue 4321\n"), (signal.SIGTERM, None)])
def test_a_slurm_job_is_saved_and_requeued_once_and_resumes_by_itself(ranks, tmp_path, number, requests):
    def check():
        unbroken = Run(tmp_path, max_epochs=2)
        enter_slurm(tmp_path, 0)
        send = Send("on_before_backward", 3, number=number)
        stopped(tmp_path, callbacks=[send, ModelCheckpoint(save_last=True)], max_epochs=2)
        resumed = Run(tmp_path, seeded=2, max_epochs=2)
        assert isinstance(resumed.trainer.strategy.cluster_environment, SLURMEnvironment)
        assert_continues(resumed, unbroken)

    ranks(2).run(check)
    assert step_of(tmp_path / "hpc_ckpt_1.ckpt") == step_of(tmp_path / "checkpoints/last.ckpt") == 4
    assert ((tmp_path / "requests").read_text() if (tmp_path / "requests").exists() else None) == requests


def test_training_goes_on_if_the_job_cannot_be_requeued(ranks, tmp_path):
    def check():
        enter_slurm(tmp_path, 1)
        send = Send("on_train_batch_start", 0, number=signal.SIGUSR2)
        environment = SLURMEnvironment(requeue_signal=signal.SIGUSR2)
        return Run(tmp_path, callbacks=[send], plugins=[environment], max_steps=3).trainer.global_step

    assert ranks(2).run(check) == [3, 3]
    assert step_of(tmp_path / "hpc_ckpt_1.ckpt") == 1
    assert (tmp_path / "requests").read_text() == "requeue 4321\n"


SCRIPT = """
import sys
from pathlib import Path

import pytorch_lightning as pl
from resume_kit import GAN, plain_loader, trainer


class Announce(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        Path(trainer.default_root_dir, "training").touch()


if __name__ == "__main__":
    root, method = sys.argv[1:]
    zero = {"start_method": method, "async_save": True}
    callbacks = [Announce(), pl.callbacks.ModelCheckpoint(root, save_last="link")]
    trainer(root, devices=2, zero=zero, callbacks=callbacks, max_epochs=-1).fit(GAN(), plain_loader())
    sys.exit("fit returned")
"""


@pytest.mark.parametrize("method", ["popen", "spawn"])
def test_a_script_exits_cleanly_on_sigterm_with_its_background_save_whole(tmp_path, method):
    (tmp_path / "train.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": python_path(SUPPORT), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, tmp_path / "train.py", tmp_path, method]
    with subprocess.Popen(command, env=environment, start_new_session=True) as job:
        try:
            deadline = time.monotonic() + 240
            while not (tmp_path / "training").exists():
                assert job.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            job.terminate()
            assert job.wait(60) == 0
        finally:
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGKILL)
    Reader(tmp_path / "last.ckpt").verify()
    assert step_of(tmp_path / "last.ckpt") > 3
    assert all(torch.isfinite(value).all() for value in load_weights(tmp_path / "last.ckpt").values())
