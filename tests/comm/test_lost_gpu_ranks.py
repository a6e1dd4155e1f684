"""NCCL's calls all return at once, and its kernels wait for a lost rank for ever. No test here waits for a timeout."""

import contextlib
import os
import re
import signal
import sys
import time
from pathlib import Path

import cluster_job as job
import pytest
import torch
import torch.distributed as dist
from cluster_processes import free_port, started
from processes import SUPPORT, python_path
from ranks_harness import as_own_host

import gan_zero
from gan_zero.checkpoint import writer
from gan_zero.comm.backends import is_nccl, watched

pytestmark = pytest.mark.gpu
SECONDS = 45  # Far below the process group's timeout.


def trained(stage=2, **options):
    model = job.networks().cuda()
    job.train(model, zero := gan_zero.GANZero(model, job.optimizers(model), stage=stage, **options), 2)
    torch.cuda.synchronize()
    return model, zero


def wait_on_the_gpu():
    dist.all_reduce(total := torch.ones(1, device="cuda"))
    return total.item()


def die():
    time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGKILL)


def assert_stopped(outcomes, stopped, cause, capsys):
    """Check that these ranks have printed the cause and ended, and return what all have printed."""
    output = capsys.readouterr().out
    for rank in stopped:
        assert outcomes[rank].exitcode == 1, (outcomes[rank], output)
        assert re.search(f"gan_zero: rank {rank} is stopping.*{cause}", output), output
    return output


@pytest.mark.parametrize(("size", "victim", "waits"), [(2, 0, "on the GPU"), (4, 1, "on the GPU"), (2, 1, "to step")])
def test_ranks_name_a_killed_one_and_end_before_they_can_save(ranks, capsys, tmp_path, size, victim, waits):
    (good := tmp_path / "weights.pt").write_text("good")

    def run():
        model, zero = trained()
        if dist.get_rank() == victim:
            die()
        try:
            wait_on_the_gpu() if waits == "on the GPU" else job.train(model, zero, 1)
        finally:
            torch.save(model.state_dict(), good)

    outcomes = ranks.on("cuda", size).outcomes(run, timeout=SECONDS)
    cause = r"Rank 1 on \S+ died" if victim else "Rank 0, or the launcher on its node"
    output = assert_stopped(outcomes, set(range(size)) - {victim}, cause, capsys)
    assert good.read_text() == "good"
    assert not re.search("gathered|sync_dist", output)


def test_the_workers_of_a_killed_rank_do_not_hide_its_death(ranks, capsys, tmp_path):
    def run():
        trained()
        if dist.get_rank() == 1:
            if (worker := os.fork()) == 0:
                time.sleep(2 * SECONDS)
                os._exit(0)
            (tmp_path / "worker").write_text(str(worker))
            die()
        wait_on_the_gpu()

    try:
        assert_stopped(ranks.on("cuda", 2).outcomes(run, timeout=SECONDS), [0], r"Rank 1 on \S+ died", capsys)
    finally:
        os.kill(int((tmp_path / "worker").read_text()), signal.SIGKILL)


def test_a_queued_collective_does_not_hold_up_closing_after_a_death(ranks, capsys):
    def run():
        _, zero = trained()
        if dist.get_rank() == 1:
            die()
        dist.all_reduce(torch.ones(1, device="cuda"), async_op=True)
        zero.close()

    assert_stopped(ranks.on("cuda", 2).outcomes(run, timeout=SECONDS), [0], r"Rank 1 on \S+ died", capsys)


def test_a_rank_that_has_closed_outlives_a_killed_one(ranks):
    def run():
        model, zero = trained()
        zero.close()
        die() if dist.get_rank() == 1 else time.sleep(6)
        return {name: tensor.cpu() for name, tensor in model.state_dict().items()}

    assert job.distance_from_plain(ranks.on("cuda", 2).outcomes(run, timeout=SECONDS)[0].value, 2) < 1e-4


def test_a_rank_that_has_finished_stops_only_those_that_wait_for_it(ranks, capsys, tmp_path):
    def run():
        sys.last_value = NameError("from an earlier cell of a notebook")
        model, _ = trained()
        if dist.get_rank() == 1:
            return dist.destroy_process_group()
        time.sleep(2)
        torch.save({name: tensor.cpu() for name, tensor in model.state_dict().items()}, tmp_path / "weights.pt")
        return wait_on_the_gpu()

    ranks.on("cuda", 2).close()  # New processes, whose ranks have not met yet.
    outcomes = ranks.on("cuda", 2).outcomes(run, timeout=SECONDS)
    assert_stopped(outcomes, [0], r"Rank 1 on \S+ has exited or left the process group", capsys)
    assert job.distance_from_plain(torch.load(tmp_path / "weights.pt"), 2) < 1e-4


def test_a_rank_that_waits_in_a_collective_of_its_own_is_told_so(ranks, capsys):
    def run():
        model, zero = trained()
        job.train(model, zero, 1) if dist.get_rank() else wait_on_the_gpu()

    outcomes = ranks.on("cuda", 2).outcomes(run, timeout=SECONDS)
    assert "gathered" not in assert_stopped(outcomes, [0, 1], "out of step.*a collective of its own.*sync_dist", capsys)


@pytest.mark.parametrize("stage", range(4))
def test_a_collective_that_one_rank_only_queued_is_not_paired_with_a_reduction(ranks, capsys, stage):
    def run():
        model, zero = trained(stage)
        if dist.get_rank() == 0:
            dist.all_reduce(torch.ones(1, device="cuda"), async_op=True)
        with zero.phase("discriminator") as optimizer:
            zero.backward(model.discriminator(torch.ones(2, job.FEATURES, device="cuda")).sum())
            optimizer.step()

    outcomes = ranks.on("cuda", 2).outcomes(run, timeout=SECONDS)
    assert_stopped(outcomes, [0, 1], r"out of step.*after \d+ collectives.*sync_dist", capsys)


def save_alone(path):
    _, zero = trained()
    if dist.get_rank() == 0:
        with pytest.raises(gan_zero.CollectiveError, match=r"Rank 1 did not reach zero.save"):
            zero.save(path)
    return wait_on_the_gpu()


def test_a_lone_save_raises_while_the_others_wait_on_their_gpus(ranks, tmp_path):
    assert ranks.on("cuda", 2).run(save_alone, tmp_path / "alone", timeout=SECONDS, disposable=True) == [2, 2]


def test_ranks_that_wait_on_their_gpus_quote_a_failed_one_whose_process_stays(ranks, capsys):
    def run():
        _, zero = trained()
        if dist.get_rank() == 0:
            wait_on_the_gpu()
        with contextlib.suppress(OSError), contextlib.closing(zero):
            raise OSError("image 17 is corrupt")

    outcomes = ranks.on("cuda", 2).outcomes(run, timeout=SECONDS)
    assert_stopped(outcomes, [0], r"Rank 1 on \S+ failed with OSError: image 17 is corrupt", capsys)


def test_a_background_save_is_finished_after_an_error_on_one_rank(ranks, capsys, tmp_path):
    def run():
        model, zero = trained(async_save=True)
        write = writer._write_files
        writer._write_files = lambda *arguments: time.sleep(10) or write(*arguments)
        zero.save(tmp_path / "saved")
        if dist.get_rank() == 0:
            job.train(model, zero, 1)
        with contextlib.suppress(OSError), contextlib.closing(zero):
            raise OSError("image 17 is corrupt")

    assert_stopped(ranks.on("cuda", 2).outcomes(run, timeout=SECONDS), [0], "image 17 is corrupt", capsys)
    assert job.distance_from_plain(gan_zero.load_weights(tmp_path / "saved"), 2) < 1e-4


def test_the_shards_communicator_is_watched_after_a_group_that_only_some_ranks_are_in(ranks):
    def run(port):
        rank = dist.get_rank()
        dist.destroy_process_group()
        device = torch.device("cuda", torch.cuda.current_device())
        dist.init_process_group("nccl", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2, device_id=device)
        dist.new_group([0], backend="gloo", use_local_synchronization=True)
        trained(3)
        return sorted(name for name, backend in watched().items() if is_nccl(backend))

    first, second = ranks.on("cuda", 2).run(run, free_port(), timeout=SECONDS, disposable=True)
    assert first == second and len(first) == 2


def restart_group(backend, port):
    rank = dist.get_rank()
    dist.destroy_process_group()
    dist.init_process_group(backend, f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)


# Each version of torch has other names for NCCL.
OTHER_NAMES = list(filter(dist.is_backend_available, ["nccl2", "nccl-legacy"]))


@pytest.mark.parametrize("backend", [None, "cpu:gloo,cuda:nccl", *OTHER_NAMES])
def test_every_name_for_nccl_is_watched(ranks, capsys, tmp_path, backend):
    def run(port):
        restart_group(backend, port)
        assert save_alone(tmp_path / "alone") == 2
        die() if dist.get_rank() else wait_on_the_gpu()

    outcomes = ranks.on("cuda", 2).outcomes(run, free_port(), timeout=SECONDS)
    assert_stopped(outcomes, [0], r"Rank 1 on \S+ died", capsys)


if dist.is_backend_available("nccl-lazy"):

    def test_a_backend_that_does_not_count_its_collectives_is_refused(ranks):
        def run(port):
            restart_group("nccl-lazy", port)
            with pytest.raises(ValueError, match=r'"nccl-lazy". Start the process group with "nccl"'):
                trained()

        ranks.on("cuda", 2).run(run, free_port(), timeout=SECONDS, disposable=True)


FAILING = """
import sys, time, torch, gan_zero, cluster_job as job

model = job.networks()
zero = gan_zero.GANZero(model, job.optimizers(model), device="cuda")
try:
    job.train(model, zero, 2)
    raise OSError("the disk is full")
finally:
    if torch.distributed.get_rank() == 0:
        time.sleep(8)
        torch.save({name: tensor.cpu() for name, tensor in model.state_dict().items()}, sys.argv[1])
"""


def test_a_rank_may_save_after_an_error_that_all_had_though_the_others_have_ended(tmp_path):
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "LOCAL_RANK": "0"}
    shared |= {"CUDA_VISIBLE_DEVICES": "0", "NCCL_SOCKET_IFNAME": "lo", "PYTHONPATH": python_path(SUPPORT)}
    command, logs = [sys.executable, "-c", FAILING, tmp_path / "weights.pt"], [tmp_path / "0", tmp_path / "1"]
    with contextlib.ExitStack() as stack:
        own = [shared | as_own_host(rank) | {"RANK": str(rank)} for rank in range(2)]
        processes = [stack.enter_context(started(command, logs[rank], **own[rank])) for rank in range(2)]
        assert [process.wait(120) for process in processes] == [1, 1]
    for log in map(Path.read_text, logs):
        assert "OSError: the disk is full" in log and "is stopping" not in log, log
    assert job.distance_from_plain(torch.load(tmp_path / "weights.pt"), 2) < 1e-4
