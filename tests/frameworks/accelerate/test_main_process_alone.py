"""What accelerate scripts do on the main process alone, or after `end_training`, beside stock accelerate."""

import copy
import os
import pickle
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration
from accelerate_scripts import forget_accelerate, make, prepared, train  # noqa: F401
from adapted_gans import GAN, assert_identical, values_of, windows
from parity import assert_same
from torch import nn
from torch.utils.data import DataLoader

import gan_zero
from gan_zero.checkpoint import is_checkpoint

NETWORKS = ["g opt_g d opt_d"]


def start(stage, seed=0, **options):
    accelerator, gan = make(stage, **options), GAN(seed=0)
    for param in (*gan.g.parameters(), *gan.d.parameters()):
        param.data += seed
    gan.teacher.to(accelerator.device)
    scheduler = torch.optim.lr_scheduler.StepLR(gan.opt_g, 1, 0.9)
    prepared(accelerator, NETWORKS, gan)
    gan.scheduler = accelerator.prepare(scheduler)
    return accelerator, gan


def go_on(accelerator, gan, first, last):
    train(accelerator, gan, first, last, penalty=False, after_step=gan.scheduler.step)


def free_host_memory(size):
    return mock.patch("psutil.virtual_memory", return_value=mock.Mock(available=size))


def add_hooks(accelerator):
    """As diffusers' examples have them: the hooks save and load one model, and accelerate the rest."""

    def save(models, weights, folder):
        if accelerator.is_main_process:
            safetensors.torch.save_file(models[-1].state_dict(), os.path.join(folder, "last"))
            weights.pop()

    def load(models, folder):
        models.pop().load_state_dict(safetensors.torch.load_file(os.path.join(folder, "last")))

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)


def test_save_state_writes_accelerates_own_files_while_the_others_train_on(ranks, tmp_path):
    def saving(stage):
        accelerator, gan = start(stage)
        add_hooks(accelerator)
        go_on(accelerator, gan, 0, 2)
        if accelerator.is_main_process:
            accelerator.save_state(tmp_path / str(stage))
        go_on(accelerator, gan, 2, 3)
        return values_of(gan)

    def resumed(stage, folder, last=3):
        accelerator, gan = start(stage, seed=1)
        add_hooks(accelerator)
        torch.manual_seed(7)
        accelerator.load_state(tmp_path / folder)
        drawn = torch.rand(2)
        assert stage == "stock" or accelerator.step == 4
        go_on(accelerator, gan, 2, last)
        return values_of(gan), drawn

    def on_two():
        expected = saving("stock")
        _, drawn = resumed("stock", "stock")
        for stage, next_stage in [(0, 3), (2, "stock"), (3, 1)]:
            assert_same(saving(stage), expected)
            assert sorted(os.listdir(tmp_path / str(stage))) == sorted(os.listdir(tmp_path / "stock"))
            assert_same(resumed(next_stage, str(stage)), (expected, drawn))

    ranks(2).run(on_two)
    ranks(1).run(lambda: assert_same(resumed(3, "3", last=2), resumed("stock", "stock", last=2)))


def test_lone_and_sharded_saves_may_follow_each_other(ranks, tmp_path):
    def script():
        accelerator, gan = start(2)
        accelerator.save_state(tmp_path / "last")
        go_on(accelerator, gan, 0, 1)
        if accelerator.is_main_process:
            accelerator.save_state(tmp_path / "last")
        accelerator.save_state(tmp_path / "sharded")
        assert not is_checkpoint(tmp_path / "last") and is_checkpoint(tmp_path / "sharded")
        expected = values_of(gan)
        go_on(accelerator, gan, 1, 2)
        if accelerator.is_main_process:
            with mock.patch("accelerate.checkpointing.torch.save", side_effect=OSError), pytest.raises(OSError):
                accelerator.save_state(tmp_path / "last")
        accelerator.load_state(tmp_path / "last")
        assert_identical(values_of(gan), expected)

        accelerator.zero.ema("model_0", decay=0.5)
        if accelerator.is_main_process:
            with pytest.raises(gan_zero.CheckpointError, match=r"can't hold the averages.*on every rank"):
                accelerator.save_state(tmp_path / "averaged")
        accelerator.wait_for_everyone()

    ranks(2).run(script)


def test_automatic_naming_counts_lone_saves(ranks, tmp_path):
    def script():
        for names in (["checkpoint_1", "checkpoint_2"], ["checkpoint_4", "checkpoint_5"]):
            project = ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True, total_limit=2)
            accelerator, _ = start(1, project_config=project)
            if (tmp_path / "checkpoints").exists():
                accelerator.load_state()
            for is_alone in (True, False, True):
                accelerator.wait_for_everyone()
                if accelerator.is_main_process or not is_alone:
                    accelerator.save_state()
            accelerator.wait_for_everyone()
            assert sorted(os.listdir(tmp_path / "checkpoints")) == names

    ranks(2).run(script)


def test_the_others_serve_the_main_process_from_accelerates_collectives(ranks):
    def script(stage):
        accelerator, gan = start(stage)
        go_on(accelerator, gan, 0, 1)
        generator, rank, seen = accelerator.unwrap_model(gan.g), torch.tensor([dist.get_rank()]), []
        shuffled = accelerator.prepare(DataLoader(range(8), batch_size=2, shuffle=True))
        accelerator.dataloader_config = DataLoaderConfiguration(dispatch_batches=True)
        dispatched = iter(accelerator.skip_first_batches(accelerator.prepare(DataLoader(range(8))), 2))

        def read():
            if accelerator.is_main_process:
                with torch.no_grad():
                    seen.append((generator(torch.ones(5)), copy.deepcopy(gan.opt_d.state_dict()["state"])))

        for wait in [
            accelerator.wait_for_everyone,
            accelerator.check_trigger,
            lambda: accelerator.gather(rank),
            lambda: accelerator.gather_for_metrics([rank.item()]),
            lambda: accelerator.reduce(rank),
            lambda: accelerator.pad_across_processes(rank),
            lambda: len(list(shuffled)),
            lambda: next(dispatched),
            lambda: next(dispatched),
        ]:
            read()
            seen.append(wait())
        with accelerator.main_process_first():
            read()
        go_on(accelerator, gan, 1, 2)
        return seen, values_of(gan)

    ranks(2).run(lambda: assert_same(script(3), script("stock")))


def test_get_state_dict_gives_every_rank_the_weights(ranks):
    def script(stage, is_crowded=False):
        accelerator, gan = start(stage)
        target = GAN(seed=1).g.requires_grad_(False)
        for index in range(2):
            go_on(accelerator, gan, index, index + 1)
            with free_host_memory(0 if is_crowded and accelerator.is_main_process else 2**40):
                entries = accelerator.get_state_dict(gan.g)
            for name, value in entries.items():
                target.get_parameter(name).lerp_(value, 0.5)
        is_deferred = is_crowded and not accelerator.is_main_process
        assert isinstance(entries["2.weight"], gan_zero.ShardedTensor) == is_deferred
        go_on(accelerator, gan, 2, 3)
        if is_deferred:
            with pytest.raises(RuntimeError, match=r"has been updated since `accelerator.get_state_dict`"):
                entries["2.weight"].sum()
        return list(target.parameters())

    ranks(2).run(lambda: assert_same([script(3), script(3, is_crowded=True)], [script("stock")] * 2))


def test_a_prepared_optimizer_has_the_scaler_and_can_be_pickled(ranks):
    def script():
        accelerator, gan = start(2)
        go_on(accelerator, gan, 0, 1)
        assert_identical(pickle.loads(pickle.dumps(gan.opt_g)).state_dict()["state"], gan.opt_g.state_dict()["state"])
        accelerator, network = make(2, deepspeed_config={"fp16": {"enabled": True, "loss_scale": 8}}), nn.Linear(2, 2)
        _, optimizer = accelerator.prepare(network, torch.optim.SGD(network.parameters()))
        assert optimizer.scaler.scale(torch.ones(())) == 8

    ranks(2).run(script)


def resumes(folder, expected):
    accelerator, gan = start(2, seed=1)
    accelerator.load_state(folder)
    assert_same(values_of(gan), expected)


def trained_in_stock(**options):
    accelerator, gan = start("stock", **options)
    go_on(accelerator, gan, 0, 1)
    return values_of(gan)


def saves_after_the_end(folder, **options):
    expected = trained_in_stock(**options)
    accelerator, gan = start(3, **options)
    other = gan_zero.Accelerator(stage=3, gradient_accumulation_steps=2, **{"cpu": True} | options)
    other.prepare(gan.teacher)
    go_on(accelerator, gan, 0, 1)
    other.free_memory()
    accelerator.end_training()
    assert not dist.is_initialized()
    assert_same(values_of(gan), expected)
    assert gan.teacher(gan.g(windows(device=accelerator.device)[0][0][1])).isfinite().all()
    accelerator.save_state(folder)
    accelerator.save_model(gan.g, folder / "generator")
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, expected)


def test_after_end_training_every_rank_has_everything(ranks, tmp_path):
    ranks(2).close()  # What earlier tests have prepared may keep the process group alive.
    expected = ranks(2).run(saves_after_the_end, tmp_path, disposable=True)[0]
    assert len(safetensors.torch.load_file(tmp_path / "generator/model.safetensors")) == 6
    ranks(1).run(resumes, tmp_path, expected)


@pytest.mark.gpu
def test_on_gpus(ranks, tmp_path):
    def lone_save():
        accelerator, gan = start(3, cpu=False)
        go_on(accelerator, gan, 0, 1)
        if accelerator.is_main_process:
            accelerator.save_state(tmp_path / "alone")
        accelerator.gather(torch.ones(1, device=accelerator.device))
        go_on(accelerator, gan, 1, 2)
        accelerator.load_state(tmp_path / "alone")
        assert_same(values_of(gan), trained_in_stock(cpu=False))

    ranks(2, backend="nccl").close()
    ranks(2, backend="nccl").run(lone_save, timeout=200)
    ranks(2, backend="nccl").run(saves_after_the_end, tmp_path, cpu=False, timeout=200, disposable=True)


def test_what_cannot_be_made_whole_stays_readable_after_end_training(ranks, tmp_path):
    def script():
        expected = trained_in_stock()
        for reason in ("memory", "average", "alone"):
            accelerator, gan = start(3)
            if reason == "average":
                accelerator.zero.ema("model_0", decay=0.5)
            go_on(accelerator, gan, 0, 1)
            with free_host_memory(0 if reason == "memory" else 2**40):
                if reason != "alone" or accelerator.is_main_process:
                    accelerator.end_training()
            if reason == "average" or accelerator.is_main_process:
                accelerator.save_state(tmp_path / reason)
            gan_zero.barrier(gan.g)
            resumes(tmp_path / reason, expected)

    ranks(2).run(script, disposable=True)


def test_the_ranks_end_alike_after_the_main_process_has_cast_its_model(ranks):
    def script():
        accelerator, gan = start(2)
        go_on(accelerator, gan, 0, 1)
        if accelerator.is_main_process:
            gan.g.half()
        accelerator.end_training()
        return dist.is_initialized()

    ranks(2).close()  # What earlier tests have prepared may keep the process group alive.
    assert ranks(2).run(script, disposable=True) == [True, True]
