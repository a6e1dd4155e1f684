"""`DeepSpeedCPUAdam` and `FusedAdam` as players, against their own plain runs."""

import os
import shutil
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
from parity import assert_same, assert_same_weights, both, build, check, every_device, shard, train
from plain_torch import Plain, adam, alternate, update
from saved_runs import check_resume, resume, save_trained

from gan_zero import CheckpointError
from gan_zero.memory.estimate import Estimator
from gan_zero.zero.settings import Settings

OPTIONS = {"lr": 1e-2, "betas": (0.5, 0.99), "eps": 1e-3, "weight_decay": 0.1}
WITH_NINJA = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="DeepSpeedCPUAdam needs a C++ compiler")


def cpu_adam(params):
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    # Each constructor would take a second to ask for the CPU's vendor.
    with mock.patch.dict(os.environ, WITH_NINJA), mock.patch("cpuinfo.get_cpu_info", dict):
        return DeepSpeedCPUAdam(params, **OPTIONS)


def load_kernel(builder):
    """The first build takes a minute or two. Torch keeps it in its cache of extensions, outside the repository."""
    from deepspeed.ops import op_builder

    with mock.patch.dict(os.environ, WITH_NINJA):
        getattr(op_builder, builder)().load()


def adam_kernel(chunk_size, flag, lists, lr, beta1, beta2, eps, step, decouples, corrects, decay):
    """In place of FusedAdam's CUDA kernel. It requires what a kernel that takes bare addresses does."""
    assert decouples and corrects
    for gradient, weight, mean, square in zip(*lists, strict=True):
        for each in (gradient, weight, mean, square):
            assert type(each) is torch.Tensor and each.is_contiguous() and each.numel() == weight.numel() > 0
            assert (each.dtype, each.device) == (torch.float32, weight.device)
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient.square(), 1 - beta2)
        weight.sub_(lr * (mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps) + decay * weight))


def fused_adam(params, **options):
    from deepspeed.ops.adam import fused_adam

    kernels = types.SimpleNamespace(multi_tensor_adam=adam_kernel)
    with mock.patch.object(fused_adam.FusedAdamBuilder, "load", lambda builder: kernels):
        return fused_adam.FusedAdam(params, **OPTIONS, **options)


def without_the_last_layer_at_times(run, model, index, real, z):
    """FusedAdam then counts in another parameter's state, and so goes back to an earlier step number."""
    alternate(run, model, index, real, z)
    if index % 2:
        update(run, "generator", lambda: model.generator[:3](z).square().mean())


@pytest.mark.slow
@needs_compiler
def test_cpu_adam_equals_its_plain_run_and_resumes(ranks, tmp_path):
    def job():
        options = {"optimizers": both(cpu_adam), "offload_optimizer": True}
        for stage in (1, 2, 3):
            check(stage, without_the_last_layer_at_times, **options)
        check(3, offload_parameters=True, **options)
        check_resume(tmp_path, (2, 3), **options)
        save_trained(tmp_path / "torch", 2, optimizers=both(adam))
        with pytest.raises(CheckpointError, match=r"used torch\.optim\.adam\.Adam, not deepspeed"):
            resume(tmp_path / "torch", 2, **options)

    ranks(2).run(load_kernel, "CPUAdamBuilder", timeout=900)
    ranks(2).run(job, timeout=120)


@pytest.mark.gpu
def test_cpu_adam_steps_on_the_host_for_a_model_on_a_gpu(ranks):
    def job():
        (plain_model, plain), options = build(optimizers=both(cpu_adam)), {"optimizers": both(cpu_adam)}
        train(Plain(plain_model, plain), plain_model)
        for stage in (2, 3):
            zero, model = shard(stage, device="cuda", offload_optimizer=True, **options)
            train(zero, model, device="cuda")
            assert_same_weights(model, plain_model)
        with pytest.raises(ValueError, match=r"runs on the host\. Pass `offload_optimizer=True`"):
            shard(2, device="cuda", **options)
        with pytest.raises(ValueError, match="FusedAdam, runs on the GPU"):
            shard(2, device="cuda", optimizers=both(fused_adam), offload_optimizer=True)

    ranks(2, device="cuda").run(load_kernel, "CPUAdamBuilder", timeout=900)  # Gloo, as the plain run is on the CPU.
    ranks(2, device="cuda").run(job, timeout=120)


@every_device
def test_fused_adam_counts_its_steps_as_in_its_plain_run(ranks, tmp_path, device):
    def job():
        for stage, set_grad_none in ((0, True), (1, False), (2, True), (3, False)):
            optimizers = both(lambda params, none=set_grad_none: fused_adam(params, set_grad_none=none))
            check(stage, without_the_last_layer_at_times, optimizers=optimizers, device=device)
        for stages in ((2, 3), (3, 1)):
            check_resume(tmp_path, stages, optimizers=both(fused_adam), device=device)

    ranks.on(device, 3).run(job, timeout=300)


@pytest.mark.gpu
@pytest.mark.real_gpu("it compiles and runs a CUDA kernel")
def test_fused_adam_with_its_own_kernel(ranks, tmp_path):
    def job():
        from deepspeed.ops.adam import FusedAdam

        options = {"optimizers": both(lambda params: FusedAdam(params, **OPTIONS)), "device": "cuda"}
        for stage in range(4):
            check(stage, without_the_last_layer_at_times, **options)
        check_resume(tmp_path, (2, 3), **options)

    ranks.on("cuda", 2).run(load_kernel, "FusedAdamBuilder", timeout=900)
    ranks.on("cuda", 2).run(job, timeout=120)


@pytest.mark.parametrize("make", [pytest.param(cpu_adam, marks=needs_compiler), fused_adam])
def test_under_bf16_they_step_on_fp32_masters_and_the_plan_sizes_them(ranks, make):
    def job():
        options = {"precision": "bf16-true", "offload_optimizer": make is cpu_adam}
        zero, model = shard(2, optimizers=both(make), **options)
        masters, plain = build(optimizers=both(make))
        masters.bfloat16().float()
        for _ in range(3):
            update(zero, "generator", lambda: sum(p.sum() for p in model.generator.parameters()))
            for p in masters.generator.parameters():
                p.grad = torch.ones_like(p)
            plain["generator"].step()
        assert_same(zero.optimizers["generator"].state_dict()["state"], plain["generator"].state_dict()["state"])
        assert_same_weights(model, masters.bfloat16())
        plans = [Estimator(*build(optimizers=both(each))).estimate(Settings(**options), 2) for each in (make, adam)]
        assert plans[0] == plans[1]

    if make is cpu_adam:
        ranks(2).run(load_kernel, "CPUAdamBuilder", timeout=900)
    ranks(2).run(job)


def test_nothing_is_compiled_for_torchs_optimizers(ranks, tmp_path):
    def job():
        from deepspeed.ops.op_builder.builder import OpBuilder

        with mock.patch.object(OpBuilder, "load") as load, mock.patch("subprocess.Popen") as start:
            for stage in (2, 3):
                check_resume(tmp_path, (stage, 1), offload_optimizer=True)
        return load.call_args_list + start.call_args_list

    assert ranks(2).run(job) == [[], []]
