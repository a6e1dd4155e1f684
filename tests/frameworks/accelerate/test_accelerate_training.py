"""`gan_zero.Accelerator` beside plain torch, and beside accelerate's own for the meaning of its calls."""

import json
import os

import pytest
import torch
import torch.distributed as dist
from accelerate.utils import (
    DDPCommunicationHookType,
    DeepSpeedPlugin,
    DistributedDataParallelKwargs,
    FullyShardedDataParallelPlugin,
    GradScalerKwargs,
)
from accelerate_scripts import check, forget_accelerate, make, prepared, train  # noqa: F401
from adapted_gans import GAN, Codebook, assert_same_gan, values_of, windows
from cluster_processes import free_port
from parity import STAGES, assert_same, held
from processes import SUPPORT, run_python
from torch import nn
from torch.utils.data import DataLoader

import gan_zero
from gan_zero.core import state_of

CALLS = [
    ["g opt_g d opt_d teacher"],
    ["g opt_g", "teacher", "d opt_d"],
    ["opt_d opt_g", "d", "teacher g"],
    ["teacher", "g", "opt_d", "d", "opt_g"],
]


def test_any_order_of_calls_gives_one_engine_and_the_result_of_plain_torch(ranks):
    def script():
        for stage, calls in [*zip(STAGES, CALLS, strict=True), (3, CALLS[0]), (2, CALLS[3])]:
            gan = check(accelerator := make(stage), calls)
            assert len(state_of(accelerator.zero).engines) == 1
            moments = sum(held(state["exp_avg"]).numel() for state in gan.opt_g.state.values())
            assert (moments < sum(p.numel() for p in gan.g.parameters())) == (stage > 0)
            assert ("Sharded" in repr(gan.d[0].weight)) == (stage == 3)

    ranks(2).run(script)


def test_one_process_trains_as_plain_torch_does(ranks):
    ranks(1).run(lambda: [bool(check(make(stage), CALLS[1])) for stage in (2, 3)])


def test_the_options_of_gan_zero_apply(ranks):
    def script():
        options = {"keep_whole": ["model_1", "model_2.0"], "offload_parameters": ["model_0"], "offload_optimizer": True}
        gan = check(make(3, **options), CALLS[1])
        whole = ["Sharded" not in repr(layer.weight) for layer in (gan.g[0], gan.teacher[0], gan.d[0], gan.d[2])]
        assert whole == [False, True, True, False]
        accelerator = make(3, shard_size=1)
        with gan_zero.GANZero.init_sharded(accelerator.device, shard_size=1):
            gan = GAN()
        check(accelerator, CALLS[1], gan)
        accelerator.free_memory()
        with pytest.raises(RuntimeError, match="can't step after"):
            gan.opt_g.step()
        with pytest.raises(ValueError, match='Write "model_0" for the first'):
            make(3, keep_whole=["teacher"])
        gan = prepared(accelerator := make(3, keep_whole=["model_3"]))
        with pytest.raises(ValueError, match='names "model_3", which is not a submodule'):
            train(accelerator, gan)

    ranks(2).run(script)


def test_schedulers_loaders_and_mixed_precision_mean_what_they_do_in_accelerate(ranks):
    def script(stage, precision):
        accelerator, gan, seen = make(stage, mixed_precision=precision), GAN(seed=0), []
        scheduler = torch.optim.lr_scheduler.StepLR(gan.opt_g, 1, 0.9)
        prepared(accelerator, CALLS[1], gan)
        scheduler, loader = accelerator.prepare(scheduler, DataLoader(range(10), batch_size=2))

        def after_step():
            scheduler.step()
            seen.append((accelerator.sync_gradients, scheduler.get_last_lr(), gan.opt_g.step_was_skipped))

        train(accelerator, gan, penalty=False, after_step=after_step)
        for batch in loader:  # The last of an odd number of batches is synced.
            with accelerator.accumulate([gan.g, gan.d]):
                seen.append((batch, accelerator.sync_gradients))
        generator = accelerator.unwrap_model(gan.g)
        generator[0].register_forward_hook(lambda _, args, output: seen.append(output.element_size()))
        with torch.no_grad():
            seen.append(generator(z := torch.ones(1, 5)).element_size())
            with accelerator.autocast():
                generator[0](z)
            accelerator.unwrap_model(gan.g, keep_fp32_wrapper=False)(z)
        return seen, values_of(gan)

    def compare():
        assert_same(script(2, "no"), script("stock", "no"))
        expected = script("stock", "bf16")
        assert expected[0][-4:] == [2, 4, 2, 4]
        for stage in (0, 3):
            assert_same(script(stage, "bf16"), expected)

    ranks(2).run(compare)


def test_no_sync_sends_nothing_below_stage_2(ranks):
    def script(stage):
        gan = prepared(accelerator := make(stage), gan=GAN(seed=0))
        (_, z), (_, other) = windows()[0]
        with accelerator.no_sync(gan.g), accelerator.no_sync(gan.d):
            count = 1 if stage in (2, 3) else 1 + dist.get_rank()  # A collective would not match.
            for _ in range(count):
                accelerator.backward(gan.g_loss(z) / count)
        accelerator.backward(gan.g_loss(other))
        norm = accelerator.clip_grad_norm_([*gan.g.parameters(), *gan.d.parameters()], 0.01)
        return norm, [p.grad.clone() for p in gan.d.parameters()]

    def compare():
        expected = script("stock")
        for stage in STAGES:
            assert_same(script(stage), expected)

    ranks(2).run(compare)


def test_a_codebook_follows_rank_0_as_under_ddp(ranks):
    def script(stage, **options):
        accelerator = make(stage, kwargs_handlers=[DistributedDataParallelKwargs(**options)])
        network = Codebook()
        network, optimizer = accelerator.prepare(network, torch.optim.SGD(network.parameters(), 0.1))
        for _, z in (batch for window in windows() for batch in window):
            with accelerator.accumulate(network):
                accelerator.backward(network(z))
                optimizer.step()
                optimizer.zero_grad()
        return [p.detach().clone() for p in network.parameters()]

    def compare():
        assert_same(shared := script(3), script("stock"))
        assert_same(own := script(2, broadcast_buffers=False), script("stock", broadcast_buffers=False))
        assert not torch.allclose(shared[0], own[0], rtol=1e-3)

    ranks(2).run(compare)


def test_a_discriminator_may_be_prepared_after_the_generator_has_trained(ranks):
    def script(stage):
        gan = prepared(accelerator := make(stage, gradient_accumulation_steps=1), ["g teacher opt_g"], GAN(seed=0))
        for _, z in windows()[0]:
            accelerator.backward(gan.teacher(gan.g(z)).square().mean())
            gan.opt_g.step()
            gan.opt_g.zero_grad()
        train(accelerator, prepared(accelerator, ["d opt_d"], gan), penalty=False)
        return values_of(gan)

    ranks(2).run(lambda: [assert_same(script(stage), script("stock")) for stage in (2, 3)])


def test_the_main_process_samples_alone_below_stage_3_and_inside_gathered(ranks):
    def script():
        for stage in (2, 3):
            gan = prepared(accelerator := make(stage))
            with gan_zero.gathered(gan.g) if stage == 3 else torch.no_grad():
                if accelerator.is_main_process:
                    assert_same(accelerator.unwrap_model(gan.g)(torch.ones(5)), GAN(seed=0).g(torch.ones(5)))
            train(accelerator, gan, last=1)

    ranks(2).run(script)


def test_what_cannot_be_exact_is_refused(ranks):
    def script():
        for options, message in [
            (
                {"kwargs_handlers": [DistributedDataParallelKwargs(comm_hook=DDPCommunicationHookType.FP16)]},
                "`comm_hook` would never run",
            ),
            ({"parallelism_config": object()}, "can't be combined with `parallelism_config`"),
            ({"megatron_lm_plugin": object()}, "can't be combined with `megatron_lm_plugin`"),
            ({"fsdp_plugin": FullyShardedDataParallelPlugin()}, "can't be combined with `fsdp_plugin`"),
            ({"mixed_precision": "fp8"}, "does not train in fp8"),
            ({"deepspeed_plugin": DeepSpeedPlugin()}, "Remove one of them"),
        ]:
            with pytest.raises((ValueError, RuntimeError), match=message):
                make(2, **options)
        with pytest.raises(RuntimeError, match="has 2 ranks, but accelerate counts 1"):
            make(2, cpu=False).prepare(nn.Linear(2, 2))
        accelerator, gan = make(2, gradient_accumulation_steps=1), GAN()
        with pytest.raises(RuntimeError, match=r"Pass them and their optimizers to `accelerator.prepare` first"):
            accelerator.backward(gan.g(torch.ones(5)).sum())
        with pytest.raises(ValueError, match="is in two optimizers"):
            accelerator.prepare(gan.g, gan.opt_g, torch.optim.SGD(gan.g.parameters()))
        assert accelerator._models == accelerator._optimizers == []
        gan.opt_d.add_param_group({"params": [lone := nn.Parameter(torch.ones(3))]})
        prepared(accelerator, gan=gan)
        with pytest.raises(RuntimeError, match=r"shape \(3,\) that is in none of the networks"):
            gan.opt_d.step()
        accelerator.prepare(nn.ParameterList([lone]))
        accelerator.backward(lone.sum() * dist.get_rank())
        gan.opt_d.step()
        assert_same(lone.detach(), torch.full((3,), 1 - 0.05 * (0.5 + 0.01)))
        with pytest.raises(NotImplementedError, match="Remove `join_uneven_inputs`"):
            accelerator.join_uneven_inputs([gan.g]).__enter__()

    ranks(2).run(script)


def test_the_launch_config_gives_the_options(ranks, tmp_path):
    config = {"zero_optimization": {"stage": 1}, "gradient_accumulation_steps": 4, "bf16": {"enabled": True}}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    deepspeed, fsdp = {"ACCELERATE_USE_DEEPSPEED": "true"}, {"ACCELERATE_USE_FSDP": "true"}

    def launched(variables, stage=None, **options):
        os.environ.update(variables)
        try:
            for _ in range(2):  # GAN scripts often make one for each network.
                accelerator = make(stage, **{"deepspeed_config": None, "gradient_accumulation_steps": None} | options)
            assert accelerator.distributed_type == "MULTI_CPU" and accelerator.state.deepspeed_plugin is None
            accelerator.prepare(nn.Linear(2, 2))
            return accelerator, state_of(accelerator.zero).settings
        finally:
            for name in variables:
                del os.environ[name]

    def script():
        accelerator, settings = launched(deepspeed | {"ACCELERATE_DEEPSPEED_CONFIG_FILE": str(tmp_path / "ds.json")})
        assert (settings.stage, settings.precision) == (1, "bf16-true")
        assert (accelerator.gradient_accumulation_steps, accelerator.mixed_precision) == (4, "bf16")
        accelerator, settings = launched({}, deepspeed_config={"fp16": {"enabled": True, "initial_scale_power": 8}})
        assert (settings.precision, accelerator.scaler.get_scale()) == ("16-true", 256)
        plugin = DeepSpeedPlugin(zero_stage=3, offload_optimizer_device="cpu", gradient_clipping=0.5)
        settings = launched({}, deepspeed_plugin=plugin, mixed_precision="bf16")[1]
        assert (settings.stage, settings.offload_optimizer, settings.precision) == (3, True, "bf16-mixed")
        assert settings.gradient_clipping == 0.5
        assert launched(fsdp | {"FSDP_SHARDING_STRATEGY": "2"})[1].stage == 2
        assert launched(fsdp | {"FSDP_SHARDING_STRATEGY": "HYBRID_SHARD"})[1].shard_size == "node"
        settings = launched(fsdp | {"FSDP_VERSION": "2", "FSDP_OFFLOAD_PARAMS": "true"})[1]
        assert (settings.stage, settings.offload_parameters) == (3, True)
        settings = launched(fsdp | {"FSDP_OFFLOAD_PARAMS": "true"}, offload_parameters=["model_0"])[1]
        assert (settings.offload_parameters, settings.offload_optimizer) == (("model_0",), True)
        once = deepspeed | {"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "1"}
        assert launched(once, gradient_accumulation_steps=3)[0].gradient_accumulation_steps == 3
        for variables, options, message in [
            ({"ACCELERATE_USE_MEGATRON_LM": "true"}, {}, "can't be combined with `megatron_lm_plugin`"),
            ({"ACCELERATE_MIXED_PRECISION": "fp8"}, {}, "does not train in fp8"),
            (fsdp, {"stage": 1}, "which is `stage=3`, but `stage` is 1"),
            (fsdp | {"FSDP_ACTIVATION_CHECKPOINTING": "true"}, {}, "Turn it off in the launch config"),
            (deepspeed | {"ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"}, {"stage": 1}, "asks for stage 3"),
            ({}, {"deepspeed_config": config, "mixed_precision": "fp16"}, "enables bf16"),
            ({}, {"deepspeed_config": config, "mixed_precision": "no"}, "enables bf16"),
            ({}, {"deepspeed_config": config, "gradient_accumulation_steps": 1}, "but 4 in the DeepSpeed config"),
            ({}, {"deepspeed_config": config, "gradient_accumulation_steps": 2}, "but 4 in the DeepSpeed config"),
        ]:
            with pytest.raises(ValueError, match=message):
                launched(variables, **options)

    ranks(2).run(script)


@pytest.mark.slow
def test_accelerate_launch_with_a_config_for_deepspeed(tmp_path):
    config = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "DEEPSPEED",
        "deepspeed_config": {"zero_stage": 3, "gradient_accumulation_steps": 2},
        "num_processes": 2,
        "main_process_ip": "127.0.0.1",
        "main_process_port": int(free_port()),
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    command = ["-m", "accelerate.commands.launch", "--config_file=config.json", SUPPORT / "accelerate_scripts.py"]
    assert "as in plain torch" in run_python(*command, cwd=tmp_path)
    assert gan_zero.load_weights(tmp_path / "saved", submodule="model_1")["0.weight"].shape == (17, 9)


@pytest.mark.gpu
def test_fp16_skips_and_scales_as_accelerate_does(ranks):
    def script(stage):
        handler = GradScalerKwargs(init_scale=2.0**20, growth_interval=3)
        accelerator = make(
            stage, cpu=False, mixed_precision="fp16", kwargs_handlers=[handler], gradient_accumulation_steps=1
        )
        gan, seen = GAN(seed=0), []
        scheduler = torch.optim.lr_scheduler.StepLR(gan.opt_g, 1, 0.9)
        prepared(accelerator, CALLS[1], gan)
        scheduler = accelerator.prepare(scheduler)
        for real, z in (batch for window in windows(last=8, device=accelerator.device) for batch in window[:1]):
            for optimizer in (gan.opt_d, gan.opt_g):
                optimizer.zero_grad()
                accelerator.backward(gan.g_loss(z) if optimizer is gan.opt_g else gan.d_loss(real, z, False))
                optimizer.step()
                seen.append((optimizer.step_was_skipped, accelerator.scaler.get_scale()))
            scheduler.step()
        return gan, (seen, scheduler.get_last_lr())

    def compare():
        stock, expected = script("stock")
        assert {skipped for skipped, _ in expected[0]} == {False, True}
        stock.g, stock.d = stock.g.module, stock.d.module
        gan, found = script(3)
        assert found == expected
        assert_same_gan(gan, stock)
        # On GPUs, accelerate leaves each rank its own frozen teacher, so all must build the same.
        check(make(2, cpu=False), ("g opt_g d opt_d teacher",), GAN(seed=0))

    ranks(2, backend="nccl").run(compare, timeout=200)
