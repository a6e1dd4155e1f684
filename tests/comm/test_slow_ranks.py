"""With no `collective_timeout`, a wait ends only on evidence. The watcher's seconds are shortened tenfold or more."""

import contextlib
import ctypes
import datetime
import logging
import os
import re
import signal
import subprocess
import threading
import time
from unittest import mock

import cluster_job as job
import pytest
import torch
import torch.distributed as dist
from cluster_processes import free_port
from lightning_fabric.plugins.environments import TorchElasticEnvironment

import gan_zero
from gan_zero import CollectiveError
from gan_zero.comm import backends, collectives, liveness, watcher
from gan_zero.comm.group import Group

pytestmark = pytest.mark.slow

QUOTE = r"[Rr]ank \d.* OSError: image 17 is corrupt"


@contextlib.contextmanager
def hurried():
    """Yields the lines that this rank logs."""
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    with (
        mock.patch.object(logging.getLogger("gan_zero.comm"), "handlers", [handler]),
        mock.patch.multiple(liveness, BEAT_SECONDS=0.05, _QUIET_SECONDS=0.2, _DIAGNOSIS_SECONDS=0.5),
        mock.patch.multiple(watcher, WARNING_SECONDS=0.3, _STALL_SECONDS=0.15, _GRACE_SECONDS=0),
    ):
        yield lines


def sharded():
    model = job.networks()
    return model, gan_zero.GANZero(model, job.optimizers(model))


def until(condition):
    while not condition():
        time.sleep(0.02)


def pause(how, is_over):
    if how == "busy":
        until(is_over.exists)
    elif how == "holding the GIL":
        ctypes.PyDLL(None).system(f"until [ -e {is_over} ]; do sleep 0.02; done".encode())
    else:
        with subprocess.Popen(["sh", "-c", f"until [ -e {is_over} ]; do sleep 0.02; done; kill -CONT {os.getpid()}"]):
            os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.parametrize(
    ("how", "slow", "warning"),
    [
        ("busy", 0, r"Rank 0 on \S+ did not arrive yet"),
        ("holding the GIL", 0, r"Rank 0 on \S+ gave no sign of life"),
        ("stopped", 1, r"Rank 1 on \S+ gave no sign of life"),
        ("stopped", 0, "store on rank 0's node has stopped answering: rank 0 is paused"),
    ],
)
def test_a_slow_rank_is_named_and_waited_for(ranks, tmp_path, how, slow, warning):
    def run():
        with hurried() as lines, mock.patch.object(liveness, "_STORE_TIMEOUT_SECONDS", 0.5):
            model, zero = sharded()
            job.train(model, zero, 2)
            if dist.get_rank() == slow:
                pause(how, tmp_path / "warned")
            else:

                def release():
                    until(lambda: any(re.search(rf"waited \d+ s in zero.save.*{warning}", line) for line in lines))
                    (tmp_path / "warned").touch()

                threading.Thread(target=release, daemon=True).start()
            zero.save(tmp_path / "saved")

    ranks(2).run(run, timeout=30)
    assert job.distance_from_plain(gan_zero.load_weights(tmp_path / "saved"), 2) < 1e-4


def test_a_rank_that_has_received_from_all_or_handles_an_error_is_only_slow(ranks):
    """Gloo counts a receive as it does a collective."""

    def run():
        with hurried():
            Group().meet("start")
            if dist.get_rank():
                dist.send(torch.ones(1), 0)
            else:
                for sender in (1, 2):
                    dist.recv(torch.ones(1), sender)
                try:
                    raise FileNotFoundError("no statistics yet")
                except FileNotFoundError:
                    time.sleep(1)
            return Group().meet("save", dist.get_rank())

    assert ranks(3).run(run, timeout=30, disposable=True) == [[0, 1, 2]] * 3


def test_the_timeout_of_the_process_group_ends_the_wait(ranks, tmp_path):
    def run(port):
        rank = dist.get_rank()
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
        with hurried():
            with mock.patch("gan_zero.torch_private.timeout_of", lambda world: datetime.timedelta(seconds=2)):
                Group().connect()
            if rank == 0:
                return until((tmp_path / "ended").exists)
            with pytest.raises(CollectiveError, match=r"Rank 0 on \S+ did not arrive.*group's timeout of 2 s"):
                Group().meet("save")
            return (tmp_path / "ended").touch()

    ranks(2).run(run, free_port(), timeout=30, disposable=True)


@pytest.mark.parametrize("others", ["barrier", "async", "subgroup", "buffers"])
def test_a_lone_save_raises_while_the_others_wait_in_a_collective(ranks, tmp_path, others):
    def run():
        with hurried():
            (model, zero), subgroup = sharded(), dist.new_group()
            if dist.get_rank() == 0:
                with pytest.raises(CollectiveError, match=r"Rank 1 did not reach zero.save.*a collective of its own"):
                    zero.save(tmp_path / "alone")
            if others == "async":
                dist.all_reduce(torch.ones(1), async_op=True).wait()
            elif others == "buffers":
                collectives.broadcast(Group(), [torch.ones(1)])
            else:
                dist.barrier(subgroup if others == "subgroup" else None)
            dist.destroy_process_group(subgroup)
            job.train(model, zero, 2)
            return model.state_dict()

    assert job.distance_from_plain(ranks(2).run(run, timeout=30)[0], 2) < 1e-4


def test_an_error_whose_handler_waits_in_a_barrier_is_quoted(ranks, tmp_path):
    def run():
        with hurried(), pytest.raises((OSError, CollectiveError)) as caught:
            _, zero = sharded()
            try:
                if dist.get_rank() == 1:
                    raise OSError("image 17 is corrupt")
                zero.save(tmp_path / "saved")
            finally:
                dist.barrier()
        return str(caught.value)

    message = ranks(2).run(run, timeout=30)[0]
    assert re.search(QUOTE, message) and "if rank == 0" not in message


@pytest.mark.parametrize(("victim", "others"), [(0, "save"), (1, "barrier")])
def test_an_error_that_ends_fit_is_quoted_though_its_process_stays(ranks, tmp_path, victim, others):
    class Failing(job.GAN):
        def on_train_batch_end(self, *args):
            if self.global_rank == victim:
                raise OSError("image 17 is corrupt")
            self.trainer.save_checkpoint(tmp_path / "saved") if others == "save" else dist.barrier()

    def run():
        with hurried(), pytest.raises((OSError, RuntimeError)) as caught:
            try:
                job.fit(Failing(), 2, devices=2, strategy={"cluster_environment": TorchElasticEnvironment()})
            except OSError:
                until((tmp_path / "ended").exists)
                raise
        (tmp_path / "ended").touch()
        return str(caught.value)

    message = ranks(2).run(run, timeout=30, disposable=True)[1 - victim]
    assert re.search(QUOTE, message) and "if rank == 0" not in message


@pytest.mark.parametrize("size", [3, 4])
def test_a_rank_gives_up_on_a_failed_one_though_its_neighbours_did_so_first(ranks, tmp_path, size):
    def run():
        rank = dist.get_rank()

        def disconnect_in_turn(group, original=backends.disconnect):
            until((tmp_path / f"{rank + 1} ended").exists)
            time.sleep(0.2)  # For the closed connection to be noticed.
            original(group)

        with hurried(), mock.patch.object(backends, "disconnect", disconnect_in_turn):
            _, zero = sharded()
            with pytest.raises((OSError, CollectiveError)) as caught, contextlib.closing(zero):
                if rank == size - 1:
                    raise OSError("image 17 is corrupt")
                zero.save(tmp_path / "saved")
            (tmp_path / f"{rank} ended").touch()
            until((tmp_path / "0 ended").exists)
        return str(caught.value)

    assert all(re.search(QUOTE, message) for message in ranks(size).run(run, timeout=30, disposable=True)[:-1])


def test_ranks_that_all_caught_an_error_may_be_slow_and_fit_again(ranks):
    class Failing(job.GAN):
        def on_train_start(self):
            raise OSError("image 17 is corrupt")

    def fit(module):
        job.fit(module, 2, devices=2, strategy={"cluster_environment": TorchElasticEnvironment()})

    def run():
        with hurried():
            with pytest.raises(OSError):
                fit(Failing())
            time.sleep(0.8 * dist.get_rank())
            fit(module := job.GAN())
            time.sleep(0.8 * dist.get_rank())
            return gan_zero.full_state_dict(module)

    assert job.distance_from_plain(ranks(2).run(run, timeout=30)[0], 2) < 1e-4
