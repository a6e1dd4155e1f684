"""A restarted job finds the dead attempt's keys on torchrun's store, and must come back all the same."""

import os
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import cluster_job as job
import pytest
import torch
import torch.distributed as dist
from cluster_processes import run
from processes import SUPPORT, python_path

import gan_zero
from gan_zero.comm.rendezvous import Rendezvous

pytestmark = pytest.mark.slow

FRONT_ENDS = ("own_loop", "trainer", "fabric", "accelerate")


def test_a_job_that_torchrun_restarts_twice_ends_bit_for_bit(tmp_path):
    command = [sys.executable, SUPPORT / "restarted_job.py", tmp_path, *FRONT_ENDS]
    run(command, tmp_path / "log", PYTHONPATH=python_path(SUPPORT))
    for name in FRONT_ENDS:
        (_, _, unbroken), (restarts, iterations, resumed) = (
            torch.load(tmp_path / name / f"{each}.pt") for each in (False, True)
        )
        assert (restarts, iterations) == (2, [3, 4]), name
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
        assert job.distance_from_plain(resumed, 5) < 1e-4, name


@pytest.fixture
def agents_store():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def join_agents_store(port, restarts):
    """On a pooled rank: leave its process group, and look like a rank that torchrun has just started."""
    rank = dist.get_rank()
    dist.destroy_process_group()
    os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(restarts[rank])
    return rank


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_ranks_come_back_though_their_agents_count_restarts_differently(ranks, agents_store, device):
    def attempt(port, restarts, late):
        time.sleep(1.0 * (join_agents_store(port, restarts) == late))
        model = job.networks().to(device)
        job.train(model, zero := gan_zero.GANZero(model, job.optimizers(model), stage=3), 2)
        weights = gan_zero.full_state_dict(model)
        zero.close()
        return weights

    for restarts, late in [((0, 0), None), ((1, 0), 0), ((1, 0), 1)]:
        weights = ranks.on(device, 2).run(attempt, agents_store.port, restarts, late, disposable=True)[0]
        assert job.distance_from_plain(weights, 2) < 1e-4


def test_a_rank_that_died_while_it_waited_in_a_group_of_the_users_is_not_counted(ranks, agents_store):
    def attempt(port, number):
        rank = join_agents_store(port, (0, 0))
        # The user's prefix serves torch's keys alone, so that gan_zero's are those of the attempt before.
        store = dist.TCPStore("127.0.0.1", port)
        for key in store.list_keys() if rank == 0 else ():
            if "gan_zero" not in key and "cleared" not in key:
                store.delete_key(key)
        store.set(f"cleared {number}", "") if rank == 0 else store.wait([f"cleared {number}"])
        dist.init_process_group("gloo")
        if number == 0:
            signal.alarm(2)
        time.sleep([[0, 9], [1, 0]][number][rank])
        model = job.networks()
        job.train(model, gan_zero.GANZero(model, job.optimizers(model)), 2)
        return model.state_dict()

    assert all(outcome.died for outcome in ranks(2).outcomes(attempt, agents_store.port, 0))
    assert job.distance_from_plain(ranks(2).run(attempt, agents_store.port, 1, disposable=True)[0], 2) < 1e-4


class KilledError(BaseException):
    pass


class DyingStore:
    """The store as a process sees it that is killed after so many calls."""

    def __init__(self, store, calls):
        self.store, self.calls = store, calls

    def __getattr__(self, name):
        self.calls -= 1
        if self.calls < 0:
            raise KilledError
        return getattr(self.store, name)


@pytest.mark.parametrize("seed", range(20))
def test_ranks_meet_under_a_new_name_wherever_earlier_attempts_died(seed):
    draws, store, names = random.Random(seed), dist.HashStore(), []

    def arrive(rank, size, delay, calls):
        time.sleep(delay)
        try:
            return Rendezvous(DyingStore(store, calls), rank, size, "start", 20).meet(20).name
        except KilledError:
            return None

    for dies in (True, True, False, True, False):
        size = draws.randint(2, 5)
        plans = [(rank, size, draws.uniform(0, 0.02), draws.randrange(30) if dies else 10**9) for rank in range(size)]
        with ThreadPoolExecutor(size) as executor:
            found = set(executor.map(lambda plan: arrive(*plan), plans))
        assert len(found - {None}) <= 1 and not found.intersection(names)
        assert dies or None not in found
        names += found - {None}


def test_a_rank_that_gave_up_is_named_and_can_come_back():
    store = dist.HashStore()

    def meet(rank, seconds):
        return Rendezvous(store, rank, 3, "start", 20).meet(seconds).name

    with ThreadPoolExecutor(3) as executor:
        patient = executor.submit(meet, 0, 20)
        with pytest.raises(gan_zero.CollectiveError, match="Rank 2 did not reach start within"):
            meet(1, 0.5)
        with pytest.raises(gan_zero.CollectiveError, match="Rank 1 did not reach start within"):
            meet(2, 0.5)
        assert {*executor.map(meet, (1, 2), (20, 20))} == {patient.result()}
