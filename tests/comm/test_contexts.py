"""Only the devices that were asked for, no compiler, and no output."""

import os
import sys
from unittest import mock

import pytest
import torch
from cluster_processes import run
from processes import SUPPORT, python_path

from gan_zero.comm import launch
from gan_zero.comm.group import Group

HERE = python_path(SUPPORT)

QUIET = """
import sys

def forbid_compilers(event, arguments):
    if event == "subprocess.Popen":
        assert not any(name in str(arguments[0]) for name in ("gcc", "g++", "nvcc", "ninja", "clang")), arguments

sys.addaudithook(forbid_compilers)
import gan_zero
assert "torch" not in sys.modules
import torch

def forbid_cuda(*args):
    raise SystemExit("CUDA was initialised")

torch.cuda._lazy_init = forbid_cuda
from gan_zero import *
import cluster_job as job
import deepspeed

before = deepspeed.get_accelerator(), deepspeed.logger.level, torch.nn.functional.linear
for stage in range(4):
    model = job.networks()
    zero = GANZero(model, job.optimizers(model), stage=stage, offload_optimizer=stage > 1, offload_parameters=stage > 2)
    job.train(model, zero, 2)
    assert job.distance_from_plain(full_state_dict(model), 2) < 1e-4
    zero.close()
assert before == (deepspeed.get_accelerator(), deepspeed.logger.level, torch.nn.functional.linear)
assert "__compatible_ops__" not in vars(deepspeed.ops) and not deepspeed.logger.filters
assert "torch._inductor.compile_fx" not in sys.modules
assert deepspeed.DeepSpeedEngine.__module__ == "deepspeed.runtime.engine"
"""


@pytest.mark.slow
@pytest.mark.parametrize("environment", [{}, {"DS_ACCELERATOR": "cuda"}], ids=["no gpu", "as with a gpu"])
def test_import_and_cpu_training_are_silent_and_leave_deepspeed_as_found(tmp_path, environment):
    assert run([sys.executable, "-c", QUIET], tmp_path / "log", PYTHONPATH=HERE, **environment) == ""


@pytest.mark.parametrize("stage", [2, 3])
def test_several_cpu_ranks_stay_off_deepspeeds_cuda_accelerator(ranks, stage):
    def train():
        import cluster_job as job
        from deepspeed.accelerator import get_accelerator, set_accelerator
        from deepspeed.accelerator.cuda_accelerator import CUDA_Accelerator

        import gan_zero

        before, cuda = get_accelerator(), CUDA_Accelerator()
        set_accelerator(cuda)
        try:
            model = job.networks()
            job.train(model, zero := gan_zero.GANZero(model, job.optimizers(model), stage=stage), 2)
            weights = gan_zero.full_state_dict(model)
            zero.close()
            return get_accelerator() is cuda, weights and job.distance_from_plain(weights, 2)
        finally:
            set_accelerator(before)

    kept, distance = ranks(2).run(train)[0]
    assert kept and distance < 1e-4


def test_deepspeed_is_given_the_device_and_not_the_local_rank(ranks):
    def asked():
        import deepspeed
        from deepspeed.runtime.zero.partition_parameters import Init

        from gan_zero.zero.deepspeed.environment import deepspeed_config, deepspeed_on
        from gan_zero.zero.settings import Settings

        local_rank = int(os.environ["LOCAL_RANK"])
        device = torch.device("cuda", 2 + local_rank)
        with mock.patch("torch.cuda.set_device") as set_device, deepspeed_on(Group(), device):
            Init(config_dict_or_path=deepspeed_config(Settings(stage=3), device), dtype=torch.float32)
            engine = mock.Mock()
            deepspeed.DeepSpeedEngine._configure_with_arguments(engine, None, None)
            deepspeed.DeepSpeedEngine._set_distributed_vars(engine, None)
        assert os.environ["LOCAL_RANK"] == str(local_rank)
        return [getattr(call.args[0], "index", call.args[0]) for call in set_device.call_args_list]

    assert ranks(2).run(asked) == [[2, 2], [3, 3]]


@pytest.mark.parametrize(
    ("environment", "current", "has_context", "visible", "expected"),
    [
        ({"LOCAL_RANK": "3"}, 0, False, 4, 3),
        ({"SLURM_LOCALID": "2"}, 0, False, 4, 2),
        ({"SLURM_LOCALID": "2"}, 0, False, 1, 0),
        ({"LOCAL_RANK": "1"}, 3, False, 4, 3),
        ({"LOCAL_RANK": "1"}, 0, True, 4, 0),
        ({}, 0, False, 4, 0),
    ],
)
def test_cuda_without_an_index_is_this_ranks_gpu(monkeypatch, environment, current, has_context, visible, expected):
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", lambda index: has_context, raising=False)
    assert launch.resolve_device("cuda") == torch.device("cuda", expected)


CONTEXTS = """
import sys, torch
from gan_zero import *
import cluster_job as job

def contexts():
    return [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]

try:
    free_devices(1)
except RuntimeError:  # All are busy.
    pass
assert not torch.cuda.is_initialized() and contexts() == []

devices, path = [int(index) for index in sys.argv[2:]], sys.argv[1]
for steps, stage, resume in [(2, 3, None), (4, 2, path)]:
    strategy = {"stage": stage, "offload_optimizer": stage == 2, "async_save": True}
    trainer = job.fit(module := job.GAN(), steps, accelerator="cuda", devices=devices, strategy=strategy,
                      ckpt_path=resume, callbacks=[EMA("generator", decay=0.9)])
    trainer.save_checkpoint(path)
    trainer.strategy.broadcast("a value")
    full_state_dict(module), load_weights(path)
    assert contexts() == [devices[trainer.local_rank]], contexts()
assert job.distance_from_plain(load_weights(path), 4) < 1e-3
"""


@pytest.mark.gpu
@pytest.mark.parametrize("devices", [[0], [1], [2, 3]], ids=str)
def test_each_rank_has_a_context_on_its_own_gpu_alone_without_nvcc(tmp_path, devices):
    if torch.cuda.device_count() <= max(devices):
        pytest.skip(f"needs {max(devices) + 1} CUDA devices")
    (tmp_path / "job.py").write_text(CONTEXTS)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(torch.cuda.device_count()))))
    environment = {"CUDA_VISIBLE_DEVICES": visible, "CUDA_HOME": str(tmp_path), "NCCL_SOCKET_IFNAME": "lo"}
    command = [sys.executable, tmp_path / "job.py", tmp_path / "last.ckpt", *devices]
    assert "Memory on" in run(command, tmp_path / "log", PYTHONPATH=HERE, **environment)
