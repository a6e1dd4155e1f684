import json
import os
import re
import sys
import time
from pathlib import Path
from unittest import mock

import cluster_job as job
import pytest
import torch
import torch.distributed as dist
from cluster_processes import SECONDS, free_port, kill, run, started
from processes import ROOT

import gan_zero
from gan_zero.checkpoint import Reader
from gan_zero.comm import launch
from gan_zero.comm.launch import _slurm_address

pytestmark = pytest.mark.slow

WIDTH = 768


def torchrun(folder, nodes, node, port):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes", nodes, "--nproc-per-node", 2]
    meeting = ["--node-rank", node, "--master-addr", "127.0.0.1", "--master-port", port]
    return [*launcher, *meeting, job.__file__, folder, nodes, WIDTH]


def test_two_nodes_save_lose_one_and_resume_on_the_other(tmp_path):
    port, logs = free_port(), [tmp_path / f"node-{node}.log" for node in range(2)]
    with (
        started(torchrun(tmp_path, 2, 0, port), logs[0]) as first,
        started(torchrun(tmp_path, 2, 1, port), logs[1]) as second,
    ):
        deadline = time.monotonic() + SECONDS
        while len(list(tmp_path.glob("*.waiting"))) < 2:
            assert first.poll() is second.poll() is None and time.monotonic() < deadline, logs[0].read_text()
            time.sleep(0.1)
        kill(second)
        assert first.wait(45) != 0  # Less than any timeout that could have ended it.
    assert re.search(r"Ranks 2, 3 on \S+ died without an error", logs[0].read_text()), logs[0].read_text()
    assert job.distance_from_plain(gan_zero.load_weights(tmp_path / "saved.ckpt"), 3, WIDTH) < 1e-4

    run(torchrun(tmp_path, 1, 0, free_port()), tmp_path / "resumed.log")
    assert sorted(path.name[-1] for path in tmp_path.glob("1-nodes-started-*")) == ["3", "4", "5"]
    assert job.distance_from_plain(gan_zero.load_weights(tmp_path / "end.ckpt"), 6, WIDTH) < 1e-4

    (one, one_peaks), (two, two_peaks) = (json.loads((tmp_path / f"{n}-nodes.json").read_text()) for n in (1, 2))
    assert max(two) == pytest.approx(max(one) / 2, rel=0.01)
    for phase, peaks in two_peaks.items():
        # Gloo frees a sent buffer from another thread, so a rank may chance to count one more.
        assert min(peaks) < min(one_peaks[phase])


@pytest.mark.parametrize("stage", range(4))
def test_memory_per_rank_does_not_grow_with_ranks(ranks, stage):
    def held():
        model = job.networks(64)
        job.train(model, zero := gan_zero.GANZero(model, job.optimizers(model), stage=stage), 1)
        return max(gan_zero.memory_report(zero.engine.module).bytes())

    few, many = ranks(2).run(held)[0], ranks(4).run(held)[0]
    assert many < few if stage else many == few


def as_slurm_task(port):
    """Leave the pool's process group, and look like a task of `srun --nodes=2 --ntasks-per-node=2`."""
    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "TORCHELASTIC_RUN_ID"):
        del os.environ[name]
    del os.environ["MASTER_ADDR"]
    tasks = {"PROCID": rank, "LOCALID": rank % 2, "NODEID": rank // 2, "NTASKS": 4, "STEP_NUM_TASKS": 4}
    nodes = {"NNODES": 2, "NTASKS_PER_NODE": 2, "NODELIST": "127.0.0.[1-2]", "STEP_NODELIST": "127.0.0.[1-2]"}
    os.environ.update({f"SLURM_{name}": str(value) for name, value in (tasks | nodes).items()})
    os.environ.update(SLURM_JOB_ID="41", SLURM_JOB_NAME="gan", MASTER_PORT=port)


@pytest.mark.parametrize("lightning", [True, False])
def test_slurm_tasks_on_two_nodes_train_as_one(ranks, lightning, tmp_path):
    def task(port):
        as_slurm_task(port)
        if lightning:
            job.fit(model := job.GAN(), 4, num_nodes=2, devices=2, default_root_dir=tmp_path)
        else:
            model = job.networks()
            job.train(model, gan_zero.GANZero(model, job.optimizers(model)), 4)
        return dist.get_world_size(), model.state_dict()

    for size, weights in ranks(4).run(task, free_port(), disposable=True):
        assert size == 4
        assert job.distance_from_plain(weights, 4) < 1e-4


@pytest.mark.parametrize(
    ("nodes", "first"), [("a,b", "a"), ("gpu[03-05,09],big1", "gpu03"), ("r[1-2]n[7,9]", "r1n7"), ("a1,b[1-2]", "a1")]
)
def test_slurm_tasks_meet_on_the_first_node(monkeypatch, nodes, first):
    monkeypatch.setattr(os, "environ", {"SLURM_STEP_NODELIST": nodes, "SLURM_JOB_ID": "7651234"})
    assert _slurm_address() == f"tcp://{first}:16234"


def test_processes_of_mpirun_join_instead_of_training_alone(monkeypatch):
    numbers = {"RANK": "1", "SIZE": "2", "LOCAL_RANK": "1", "LOCAL_SIZE": "2"}
    monkeypatch.setattr(os, "environ", {f"OMPI_COMM_WORLD_{name}": value for name, value in numbers.items()})
    with mock.patch.object(launch, "dist") as dist, mock.patch.object(launch, "Group", lambda *_: mock.Mock(size=2)):
        dist.is_initialized.return_value, dist.init_process_group = False, mock.Mock()
        launch.join(torch.device("cpu"))
    assert "store" not in dist.init_process_group.call_args.kwargs
    assert [os.environ[name] for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")] == ["1", "2", "127.0.0.1"]


SRUN = """#!/bin/bash
while [[ $1 == --* ]]; do echo "srun got $1"; shift; done
for task in 0 1; do
    SLURM_PROCID=$task SLURM_NODEID=$task SLURM_LOCALID=0 SLURM_STEP_NUM_TASKS=2 "$@" &
    tasks+=($!)
done
wait "${tasks[0]}" && wait "${tasks[1]}"
"""


def test_the_example_batch_script_trains(tmp_path):
    (tmp_path / "srun").write_text(SRUN)
    (tmp_path / "srun").chmod(0o755)
    output = run(
        ["bash", "train.sbatch", "--steps", 3, "--outdir", tmp_path / "run"],
        tmp_path / "log",
        cwd=ROOT / "examples/slurm",
        PATH=os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]]),
        SLURM_NNODES="2",
        SLURM_NTASKS="2",
        SLURM_NTASKS_PER_NODE="1",
        SLURM_CPUS_PER_TASK="2",
        SLURM_NODELIST="127.0.0.1",
        SLURM_JOB_NAME="gan",
        MASTER_PORT=free_port(),
    )
    assert output.count("Memory on 2 ranks") == 1
    assert "srun got --cpus-per-task=2" in output
    checkpoint = Reader(tmp_path / "run/last.ckpt")
    assert (checkpoint.world_size, checkpoint.state("trainer")["global_step"]) == (2, 3)
