"""Each call has a time limit far below the process group's timeout of 30 minutes."""

import os
import re
import signal
import subprocess
import time

import cluster_job as job
import pytest
import torch
import torch.distributed as dist
from lightning_fabric.plugins.environments import TorchElasticEnvironment

import gan_zero
from gan_zero.comm import liveness, watcher
from gan_zero.comm.group import Group

pytestmark = pytest.mark.slow


def fit(module, **strategy):
    strategy["cluster_environment"] = TorchElasticEnvironment()
    job.fit(module, 4, devices=dist.get_world_size(), strategy=strategy)


def sharded(**options):
    model = job.networks()
    return model, gan_zero.GANZero(model, job.optimizers(model), **options)


@pytest.mark.parametrize(("victim", "stage"), [(2, 2), (0, 3)])
def test_survivors_name_a_killed_rank(ranks, victim, stage):
    def die(iteration):
        if iteration == 2 and dist.get_rank() == victim:
            os.kill(os.getpid(), signal.SIGKILL)

    outcomes = ranks(4).outcomes(lambda: job.train(*sharded(stage=stage), 4, die), timeout=45)
    assert outcomes.pop(victim).died
    for outcome in outcomes:
        assert isinstance(outcome.error, gan_zero.CollectiveError)
        assert re.search(r"Rank 2 on \S+ died" if victim else "Rank 0, or the launcher on its node", str(outcome.error))
        assert not re.search("gathered|sync_dist|[Ee]very rank", str(outcome.error))


@pytest.mark.parametrize("victim", [0, 1])
def test_survivors_quote_the_error_of_a_failed_rank_from_any_collective(ranks, victim):
    class Failing(job.GAN):
        def discriminator_loss(self, batch):
            if self.global_rank == victim:
                raise OSError("image 17 is corrupt")
            dist.all_reduce(torch.ones(1))

    def run():
        try:
            fit(Failing())
        except OSError:
            Group().connect().close()  # As `atexit` does, which the pool never reaches.
            os._exit(1)

    survivor = ranks(2).outcomes(run, timeout=45)[1 - victim]
    assert f'Rank {1 - victim} lost another rank in phase "discriminator"' in str(survivor.error)
    assert re.search(rf"Rank {victim} on \S+ failed with OSError: image 17 is corrupt", str(survivor.error))


def test_survivors_quote_an_error_in_the_setup_hook(ranks):
    class Failing(job.GAN):
        def setup(self, stage):
            if self.global_rank == 1:
                raise FileNotFoundError("the data is not on this node")

    def run():
        try:
            fit(Failing())
        except FileNotFoundError:
            Group().connect().close()
            os._exit(1)

    ranks(2).close()  # New processes, whose ranks have not met yet.
    survivor = ranks(2).outcomes(run, timeout=45)[0]
    assert re.search(r"Rank 1 on \S+ failed with FileNotFoundError: the data is not", str(survivor.error))


@pytest.mark.parametrize(
    ("victim", "cause"), [(1, r"Rank 1 on \S+ gave no sign"), (0, "store on rank 0's node has stopped")]
)
def test_a_node_that_goes_silent_ends_the_others(ranks, capsys, victim, cause):
    """A stopped process keeps its sockets open and answers nothing, like a node without power."""

    def run():
        watcher._GRACE_SECONDS = 1
        processes = [None, None]
        dist.all_gather_object(processes, os.getpid())

        def freeze(iteration):
            if iteration == 2 and dist.get_rank() == victim:
                wait = f"while kill -0 {processes[1 - victim]} 2>/dev/null; do sleep 0.1; done"
                subprocess.Popen(["sh", "-c", f"{wait}; kill -9 {os.getpid()}"])
                os.kill(os.getpid(), signal.SIGSTOP)

        job.train(*sharded(collective_timeout=1), 4, freeze)

    outcomes = ranks(2).outcomes(run, timeout=45)
    assert outcomes[1 - victim].exitcode == 1
    assert re.search(f"rank {1 - victim} is stopping. No sign of life for .*{cause}", capsys.readouterr().out)


@pytest.mark.parametrize("stage", [0, 2])
def test_slow_and_finished_ranks_are_not_taken_for_dead(ranks, stage):
    def run():
        watcher._GRACE_SECONDS, liveness.BEAT_SECONDS = 0.5, 0.1
        model, zero = sharded(stage=stage, collective_timeout=1)
        job.train(model, zero, 3, lambda iteration: time.sleep(2.5 * (iteration == dist.get_rank() == 1)))
        time.sleep(2.5 * (dist.get_rank() == 0))
        dist.destroy_process_group()
        return model.state_dict()

    assert job.distance_from_plain(ranks(2).run(run, disposable=True)[0], 3) < 1e-4


@pytest.mark.parametrize(
    ("module", "strategy", "cause"),
    [
        ({"width": 17}, {}, r"rank 0 has generator.0.weight \(16, 8\).*rank 1 has generator.0.weight \(17, 8\)"),
        ({}, {"stage": 1}, "rank 0 has stage=2, rank 1 has stage=1"),
        (
            {"schedule": {"phases": [{"name": "discriminator"}, {"name": "generator", "every": 5}]}},
            {},
            'differ in their schedule.*rank 1 has .*"every": 5',
        ),
    ],
    ids=["model", "stage", "schedule"],
)
def test_ranks_that_differ_all_stop_with_the_difference(ranks, module, strategy, cause):
    def run():
        with pytest.raises(gan_zero.CollectiveError) as caught:
            fit(job.GAN(**module), **strategy) if dist.get_rank() else fit(job.GAN())
        return str(caught.value)

    for message in ranks(2).run(run, timeout=45):
        assert re.search(cause, message)
