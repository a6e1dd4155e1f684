import contextlib
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pynvml
import pytest
from cluster_processes import run
from mock_nvml import MIB, Gpu, install
from processes import SUPPORT, python_path

from gan_zero import free_devices


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def make(*gpus, **environment):
        install(gpus, monkeypatch.setattr)
        os.environ.update(environment)

    kept = {name: value for name, value in os.environ.items() if not name.startswith(("CUDA_", "SLURM_", "LOCAL_"))}
    with mock.patch.dict(os.environ, kept, clear=True):
        yield make


def test_only_idle_gpus_are_chosen(machine):
    machine(
        Gpu(0, processes=(4242,)),
        Gpu(1, used=900 * MIB),
        Gpu(2),
        Gpu(3, mig=True),
        Gpu(4, mode=pynvml.NVML_COMPUTEMODE_PROHIBITED),
        Gpu(5, lost=True),
        Gpu(6, processes=(os.getpid(),), used=900 * MIB),
        Gpu(7),
    )
    assert free_devices(1) == [2]
    assert free_devices(3) == [2, 6, 7]
    with pytest.raises(RuntimeError, match=r"found 3 of 8. GPU 0 runs process 4242. GPU 1 has 900 MiB.*Ask for fewer"):
        free_devices(4)


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        ("2,3", [0, 1]),
        ("3, 1,0", [0, 2]),
        ("GPU-01c0ffee-0000,GPU-03", [1]),
        ("2,9,3", [0]),
        ("0,-1,2", [0]),
        ("0,GPU-0", [0]),
        ("MIG-02c0ffee-0000", [0]),
        ("2,2", []),
        ("", []),
        ("NoDevFiles", []),
    ],
)
def test_indices_count_within_cuda_visible_devices(machine, mask, expected):
    machine(Gpu(0), Gpu(1, processes=(7,)), Gpu(2), Gpu(3), CUDA_VISIBLE_DEVICES=mask)
    if expected:
        assert free_devices(len(expected)) == expected
    with pytest.raises(RuntimeError, match=f"found {len(expected)} of .* under CUDA_VISIBLE_DEVICES"):
        free_devices(len(expected) + 1)


def test_indices_follow_the_bus_and_not_nvml(machine):
    machine(Gpu(0xC1), Gpu(0x0A, processes=(7,)))
    assert free_devices(1) == [1]


def test_unlike_gpus_need_a_known_order(machine):
    gpus = Gpu(0, "T4", processes=(7,)), Gpu(1)
    machine(*gpus)
    with pytest.raises(RuntimeError, match="export CUDA_DEVICE_ORDER=PCI_BUS_ID"):
        free_devices(1)
    machine(*gpus, CUDA_VISIBLE_DEVICES="GPU-01,GPU-00")
    assert free_devices(1) == [0]
    machine(*gpus, CUDA_VISIBLE_DEVICES="0,1", CUDA_DEVICE_ORDER="PCI_BUS_ID")
    assert free_devices(1) == [1]


def test_a_script_that_launches_jobs_gets_fresh_answers(machine):
    machine(first := Gpu(0), Gpu(1))
    assert free_devices(1) == [0]
    first.processes = (7,)
    assert free_devices(1) == [1]


@pytest.mark.parametrize("count", [0, -1, 1.5, True, "2"])
def test_a_bad_count_is_refused(count):
    with pytest.raises(ValueError, match="1 or more"):
        free_devices(count)


def test_a_missing_driver_is_named(monkeypatch):
    monkeypatch.setattr(
        pynvml, "nvmlInit", mock.Mock(side_effect=pynvml.NVMLError(pynvml.NVML_ERROR_DRIVER_NOT_LOADED))
    )
    with pytest.raises(RuntimeError, match="nvidia-smi"):
        free_devices(1)


# Six GPUs, of which a colleague has the first. Whoever gets an answer occupies those GPUs at once.
RANK = """
import multiprocessing, os, pathlib, sys
from mock_nvml import Gpu, install
from gan_zero import free_devices

here = pathlib.Path(__file__).parent
install([Gpu(bus, processes=(7,) * (bus == 0 or (here / str(bus)).exists())) for bus in range(6)])
devices = free_devices(2)
for device in devices:
    (here / str(device)).touch()
assert "torch" not in sys.modules
print(devices, flush=True)
if __name__ == "__main__":
    if sys.argv[1] == "wait":
        sys.stdin.read()
    elif sys.argv[1] == "spawn":
        (child := multiprocessing.get_context("spawn").Process()).start()
        child.join()
    elif sys.argv[1] == "popen" and "LOCAL_RANK" not in os.environ:
        from pytorch_lightning.plugins.environments import LightningEnvironment
        from pytorch_lightning.strategies.launchers import _SubprocessScriptLauncher

        launcher = _SubprocessScriptLauncher(LightningEnvironment(), 2, 1)
        launcher.launch(lambda: launcher.procs[0].wait())
"""


@pytest.fixture
def script(tmp_path):
    (path := tmp_path / "rank.py").write_text(RANK)
    environment = {"PYTHONPATH": python_path(Path(__file__).parent, SUPPORT), "TMPDIR": str(tmp_path)}
    return [sys.executable, path], environment | {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5", "PYTHONWARNINGS": "ignore"}


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["popen", "spawn"])
def test_ranks_started_by_the_first_inherit_its_answer(script, tmp_path, launcher):
    command, environment = script
    assert run([*command, launcher], tmp_path / "log", **environment) == "[1, 2]\n[1, 2]\n"


def test_spawned_workers_agree_although_their_parent_never_asked(script, tmp_path):
    (tmp_path / "parent.py").write_text(
        """
import importlib, multiprocessing

def work(first, asked, done):
    first or asked.wait(60)
    importlib.import_module("rank")
    (asked if first else done).set()
    done.wait(60)

if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    events = context.Event(), context.Event()
    workers = [context.Process(target=work, args=(first, *events)) for first in (True, False)]
    [worker.start() for worker in workers], [worker.join() for worker in workers]
"""
    )
    assert run([sys.executable, tmp_path / "parent.py"], tmp_path / "log", **script[1]) == "[1, 2]\n[1, 2]\n"


@pytest.mark.parametrize(
    ("launch", "rank_name", "launch_name"),
    [
        ({"TORCHELASTIC_RUN_ID": "none", "MASTER_PORT": "29500"}, "LOCAL_RANK", "MASTER_PORT"),
        ({"SLURM_JOB_ID": "8", "SLURM_STEP_NUM_TASKS": "2"}, "SLURM_LOCALID", "SLURM_JOB_ID"),
        ({"WORLD_SIZE": "2", "MASTER_PORT": "29500"}, "LOCAL_RANK", "MASTER_PORT"),
    ],
    ids=["torchrun", "slurm", "by hand"],
)
def test_ranks_started_side_by_side_agree_and_other_jobs_do_not(script, tmp_path, launch, rank_name, launch_name):
    command, environment = script

    def start(stack, rank, **changes):
        variables = {**os.environ, **environment, **launch, rank_name: str(rank), **changes}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return stack.enter_context(subprocess.Popen([*command, "wait"], env=variables, **pipes)).stdout

    with contextlib.ExitStack() as stack:
        together = [start(stack, rank) for rank in range(4)]
        assert [output.readline() for output in together] == ["[1, 2]\n"] * 4
        assert start(stack, 4).readline() == "[1, 2]\n"
        assert start(stack, 0, **{launch_name: "9"}).readline() == "[3, 4]\n"
    (tmp_path / "4").unlink()
    with contextlib.ExitStack() as stack:  # The same command again, once the first run has ended.
        assert start(stack, 0).readline() == "[4, 5]\n"
