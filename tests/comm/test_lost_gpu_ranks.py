"""NCCL's calls all return at once, and its kernels wait for a lost rank for ever. No test here waits for a timeout."""

import contextlib
import os
import re
import signal
import sys
import time

import cluster_job as job
import pytest
import torch
import torch.distributed as dist

import gan_zero
from gan_zero.comm import liveness

pytestmark = pytest.mark.gpu
SECONDS = 45  # Far below the process group's timeout.


def trained(stage=2):
    model = job.networks().cuda()
    job.train(model, zero := gan_zero.GANZero(model, job.optimizers(model), stage=stage), 2)
    torch.cuda.synchronize()
    return model, zero


def wait_on_the_gpu():
    dist.all_reduce(total := torch.ones(1, device="cuda"))
    return total.item()


def die():
    time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(("size", "victim"), [(2, 0), (4, 1)])
def test_ranks_that_wait_on_their_gpus_raise_and_name_a_killed_one(ranks, size, victim):
    def run():
        _, zero = trained()
        if dist.get_rank() == victim:
            die()
        with pytest.raises(gan_zero.CollectiveError) as caught:
            wait_on_the_gpu()
        zero.close()
        return str(caught.value), torch.ones(3, device="cuda").sum().item()

    outcomes = ranks.on("cuda", size).outcomes(run, timeout=SECONDS)
    assert outcomes.pop(victim).died
    for outcome in outcomes:
        assert outcome.ok, outcome
        assert re.search(r"Rank 1 on \S+ died" if victim else "Rank 0, or the launcher on its node", outcome.value[0])
        assert outcome.value[1] == 3


def test_the_workers_of_a_killed_rank_do_not_hide_its_death(ranks):
    def run():
        trained()
        if dist.get_rank() == 1:
            if os.fork() == 0:
                time.sleep(8)
                os._exit(0)
            die()
        began = time.monotonic()
        with pytest.raises(gan_zero.CollectiveError, match=r"Rank 1 on \S+ died"):
            wait_on_the_gpu()
        return time.monotonic() - began < 8

    assert ranks.on("cuda", 2).outcomes(run, timeout=SECONDS)[0].value is True


def test_a_queued_collective_does_not_hold_up_closing_after_a_death(ranks):
    def run():
        model, zero = trained()
        if dist.get_rank() == 1:
            die()
        with pytest.raises(gan_zero.CollectiveError, match=r"Rank 1 on \S+ died"):
            dist.all_reduce(torch.ones(1, device="cuda"), async_op=True)
            job.train(model, zero, 1)
        zero.close()

    assert ranks.on("cuda", 2).outcomes(run, timeout=SECONDS)[0].ok


def test_a_rank_that_has_finished_interrupts_only_those_that_wait_for_it(ranks):
    def run():
        sys.last_value = NameError("from an earlier cell of a notebook")
        model, _ = trained()
        if dist.get_rank() == 1:
            dist.destroy_process_group()
            return None
        time.sleep(2)
        weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
        with pytest.raises(gan_zero.CollectiveError, match=r"Rank 1 on \S+ has exited or left the process group"):
            wait_on_the_gpu()
        return weights

    ranks.on("cuda", 2).close()  # New processes, whose ranks have not met yet.
    weights = ranks.on("cuda", 2).run(run, timeout=SECONDS, disposable=True)[0]
    assert job.distance_from_plain(weights, 2) < 1e-4


def test_a_rank_that_waits_in_a_collective_of_its_own_is_told_so(ranks):
    def run():
        model, zero = trained()
        with pytest.raises(gan_zero.CollectiveError, match=r"out of step.*a collective of its own"):
            job.train(model, zero, 1) if dist.get_rank() else wait_on_the_gpu()
        zero.close()

    ranks.on("cuda", 2).run(run, timeout=SECONDS, disposable=True)


@pytest.mark.parametrize("stage", range(4))
def test_a_collective_that_one_rank_only_queued_is_not_paired_with_a_reduction(ranks, stage):
    def run():
        liveness._DRAIN_SECONDS = 2
        model, zero = trained(stage)
        if dist.get_rank() == 0:
            dist.all_reduce(torch.ones(1, device="cuda"), async_op=True)
        with pytest.raises(gan_zero.CollectiveError, match=r"out of step.*after \d+ collectives.*sync_dist"):
            zero.backward(model.discriminator(torch.ones(2, job.FEATURES, device="cuda")).sum())
        zero.close()

    ranks.on("cuda", 2).run(run, timeout=SECONDS, disposable=True)


def test_a_lone_save_raises_while_the_others_wait_on_their_gpus(ranks, tmp_path):
    def run():
        _, zero = trained()
        if dist.get_rank() == 0:
            with pytest.raises(gan_zero.CollectiveError, match=r"Rank 1 did not reach zero.save"):
                zero.save(tmp_path / "alone")
        return wait_on_the_gpu()

    assert ranks.on("cuda", 2).run(run, timeout=SECONDS, disposable=True) == [2, 2]


def test_ranks_that_wait_on_their_gpus_quote_a_failed_one_whose_process_stays(ranks):
    def run():
        _, zero = trained()
        if dist.get_rank() == 1:
            with contextlib.suppress(OSError), contextlib.closing(zero):
                raise OSError("image 17 is corrupt")
            return
        with pytest.raises(gan_zero.CollectiveError, match=r"Rank 1 on \S+ failed with OSError: image 17 is corrupt"):
            wait_on_the_gpu()

    ranks.on("cuda", 2).run(run, timeout=SECONDS, disposable=True)
