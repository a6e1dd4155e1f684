"""`save_state`, `load_state` and whole weights, with `gan_zero.Accelerator`."""

import os
from fractions import Fraction
from unittest import mock

import fsspec
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration
from accelerate_scripts import forget_accelerate, make, prepared, train  # noqa: F401
from adapted_gans import GAN, assert_identical, values_of, windows
from parity import SMALL, assert_same
from s3_server import s3, s3_server  # noqa: F401
from small_checkpoints import save, step_of
from torch import nn
from torch.utils.data import DataLoader

import gan_zero
from gan_zero.checkpoint import Writer
from gan_zero.checkpoint.url import Url
from gan_zero.frameworks.accelerate.numbered_checkpoints import NumberedCheckpoints


class Counter:
    def __init__(self, count=0):
        self.count = count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_a_run_resumes_in_the_middle_of_an_accumulation(ranks, tmp_path):
    def micro_batch(accelerator, gan, z):
        with accelerator.accumulate(gan.g, gan.d):
            accelerator.backward(gan.g_loss(z))
            gan.opt_g.step()
            gan.opt_g.zero_grad()

    def job():
        first, *others = (z for window in windows(0, 1, "cpu") for _, z in window)
        gan = prepared(accelerator := make("stock"), gan=GAN(0))
        for z in (first, *others):
            micro_batch(accelerator, gan, z)
        expected = [p.detach().clone() for p in gan.g.parameters()]
        micro_batch(accelerator := make(2), prepared(accelerator, gan=GAN(0)), first)
        accelerator.save_state(tmp_path)
        gan = prepared(accelerator := make(2))
        accelerator.load_state(tmp_path)
        for z in others:
            micro_batch(accelerator, gan, z)
        assert_same([p.detach().clone() for p in gan.g.parameters()], expected)

    ranks(2).run(job)


def test_a_run_resumes_exactly_and_on_another_layout(ranks, tmp_path):
    def start(stage, seed):
        loaders = DataLoaderConfiguration(use_stateful_dataloader=True)
        accelerator, gan = make(stage, dataloader_config=loaders), GAN(seed)
        scheduler = torch.optim.lr_scheduler.StepLR(gan.opt_g, 1, 0.9)
        prepared(accelerator, gan=gan)
        gan.scheduler, gan.loader = accelerator.prepare(scheduler, DataLoader(range(16), batch_size=2))
        gan.counter, gan.ema = Counter(seed), accelerator.zero.ema("model_0", decay=0.5)
        accelerator.register_for_checkpointing(gan.counter)
        return accelerator, gan

    def go_on(accelerator, gan, first, last):
        train(accelerator, gan, first, last, after_step=lambda: (gan.scheduler.step(), gan.ema.update()))
        with gan.ema.applied():
            averaged = [p.detach().clone() for p in gan.g.parameters()]
        return values_of(gan), averaged, gan.scheduler.get_last_lr(), gan.counter.count, accelerator.step

    def on_two():
        accelerator, gan = start(3, seed=1)
        saved = go_on(accelerator, gan, 0, 2)
        next(data := iter(gan.loader)), next(data)
        assert accelerator.save_state(tmp_path) == tmp_path
        expected = torch.rand(3), go_on(accelerator, gan, 2, 3)
        following = next(data)
        accelerator, gan = start(3, seed=2)
        accelerator.load_state(tmp_path)
        assert_identical((torch.rand(3), go_on(accelerator, gan, 2, 3)), expected)
        assert_identical(next(iter(gan.loader)), following)
        accelerator, gan = start(1, seed=2)
        accelerator.load_state(tmp_path)
        assert_same(go_on(accelerator, gan, 2, 3), expected[1])
        return saved

    def on_one():
        accelerator, gan = start(0, seed=2)
        with pytest.warns(UserWarning, match="loaders start from their first batch"):
            accelerator.load_state(tmp_path)
        found = go_on(accelerator, gan, 0, 0)
        accelerator.register_for_checkpointing(pickled := Counter(Fraction(1, 3)))
        with pytest.raises(gan_zero.CheckpointError, match="has 1 registered objects, and this script 2"):
            accelerator.load_state(tmp_path)
        accelerator.save_state(tmp_path)
        pickled.count = 0
        with pytest.raises(gan_zero.CheckpointError, match="weights_only=False"):
            accelerator.load_state(tmp_path)
        accelerator.load_state(tmp_path, load_kwargs={"weights_only": False})
        assert pickled.count == Fraction(1, 3)
        return found

    saved = ranks(2).run(on_two)[0]
    assert_identical(ranks(1).run(on_one)[0], saved)


def test_bf16_weights_resume_with_their_masters_whatever_the_hooks_take(ranks, tmp_path):
    def start():
        gan = prepared(accelerator := make(2, deepspeed_config=SMALL | {"bf16": {"enabled": True}}))
        accelerator.register_save_state_pre_hook(lambda models, weights, folder: [weights.pop() for _ in models])
        accelerator.register_load_state_pre_hook(lambda models, folder: [models.pop() for _ in range(3)])
        return accelerator, gan

    def script():
        accelerator, gan = start()
        train(accelerator, gan, 0, 1)
        accelerator.save_state(tmp_path, exclude_frozen_parameters=True)
        assert {key.partition(".")[0] for key in gan_zero.load_weights(tmp_path)} == {"model_0", "model_1"}
        train(accelerator, gan, 1, 3)
        accelerator, resumed = start()
        accelerator.load_state(tmp_path)
        train(accelerator, resumed, 1, 3)
        assert resumed.g[0].weight.dtype == torch.bfloat16
        assert_identical(values_of(resumed), values_of(gan))

    ranks(2).run(script)


def test_a_checkpoint_of_stock_accelerate_loads(ranks, tmp_path):
    def script():
        gan = prepared(accelerator := make("stock"), ["g opt_g d opt_d"], GAN(seed=0))
        train(accelerator, gan, 0, 2, penalty=False)
        accelerator.save_state(tmp_path)
        accelerator.wait_for_everyone()
        train(accelerator, gan, 2, 3, penalty=False)
        for stage in (2, 3):
            resumed = prepared(accelerator := make(stage), gan=GAN(seed=0), calls=["g opt_g d opt_d"])
            accelerator.load_state(tmp_path)
            train(accelerator, resumed, 2, 3, penalty=False)
            assert_same(values_of(resumed), values_of(gan))

    ranks(2).run(script)


def test_hooks_as_diffusers_writes_them_read_sharded_weights_on_the_main_process(ranks, tmp_path):
    def start(seed):
        gan = prepared(accelerator := make(3), gan=GAN(seed))

        def save(models, weights, folder):
            if accelerator.is_main_process:
                safetensors.torch.save_file(accelerator.get_state_dict(models[-1]), os.path.join(folder, "teacher"))
                torch.save(models[0].state_dict(), os.path.join(folder, "generator"))
                weights.pop()

        def load(models, folder):
            models.pop().load_state_dict(safetensors.torch.load_file(os.path.join(folder, "teacher")))

        accelerator.register_save_state_pre_hook(save)
        return accelerator, gan, load

    def script():
        accelerator, gan, _ = start(seed=0)
        train(accelerator, gan, last=1)
        accelerator.save_state(tmp_path / "saved")
        expected = values_of(gan)
        assert_identical(list(torch.load(tmp_path / "saved/generator").values()), expected[0][0])
        accelerator, gan, load = start(seed=5)
        with pytest.raises(gan_zero.CheckpointError, match="has no model_2"):
            accelerator.load_state(tmp_path / "saved")
        accelerator.register_load_state_pre_hook(load)
        accelerator.load_state(tmp_path / "saved")
        assert_identical(values_of(gan), expected)

    ranks(2).run(script)


@pytest.mark.slow
def test_a_folder_whose_hooks_ran_for_a_save_that_did_not_finish_is_refused(ranks, s3, tmp_path):  # noqa: F811
    def start(folder, stage=2, **options):
        def write(models, weights, _):
            if dist.get_rank() == 1:
                with fsspec.open(f"{folder}/count", "w") as file:
                    file.write(str(counter.count))

        accelerator = make(stage, **options)
        accelerator.register_for_checkpointing(counter := Counter())
        accelerator.prepare(nn.Linear(2, 2))
        return accelerator, counter, accelerator.register_save_state_pre_hook(write)

    def counts(folder):
        accelerator, counter, _ = start(folder)
        accelerator.load_state(folder)
        with fsspec.open(f"{folder}/count") as file:
            return counter.count, int(file.read())

    def script(folder, first_stage):
        accelerator = start(folder, first_stage)[0]
        accelerator.save_state(folder)
        accelerator.wait_for_everyone()
        assert counts(folder) == (0, 0)
        accelerator, counter, hook = start(folder)
        counter.count = 1
        with mock.patch.object(Writer, "save"):  # As if killed after the hooks.
            accelerator.save_state(folder)
        with pytest.raises((gan_zero.CheckpointError, gan_zero.CollectiveError), match="ran its hooks and did not"):
            accelerator.load_state(folder)
        hook.remove()
        accelerator.save_state(folder)
        assert counts(folder) == (1, 1)

        accelerator, counter, _ = start(folder, async_save=True)
        counter.count = 2
        accelerator.save_state(folder)
        accelerator.save_state(foreign)
        counter.count = 3
        with pytest.raises(gan_zero.CheckpointError, match="The background save to"):
            accelerator.save_state(folder)
        assert counts(folder) == (2, 2)

    (foreign := tmp_path / "foreign").mkdir()
    (foreign / "manifest.json").write_text("{}")
    for folder, first_stage in [(tmp_path / "ours", 2), (tmp_path / "stock", "stock"), (s3.url, 2)]:
        ranks(2).run(s3.run, script, folder, first_stage, timeout=120)


def test_a_save_whose_hooks_overlap_another_jobs_raises_and_the_folder_is_refused(ranks, tmp_path):
    def script():
        first, second = make(2), make(2)
        for accelerator in (first, second):
            accelerator.prepare(nn.Linear(2, 2))
        first.register_save_state_pre_hook(lambda *_: second.save_state(tmp_path))
        second.register_save_state_pre_hook(lambda *_: None)
        with pytest.raises(gan_zero.CheckpointError, match="Another job saved to"):
            first.save_state(tmp_path)
        with pytest.raises(gan_zero.CheckpointError, match="ran its hooks and did not finish"):
            second.load_state(tmp_path)
        (tmp_path / ".gan-zero-hooks").unlink()
        second.load_state(tmp_path)

    ranks(1).run(script)


@pytest.mark.slow
def test_pruning_a_store_spares_the_shards_of_a_suspended_save(s3):  # noqa: F811
    def suspended(self, data, scratch):
        patch.stop()
        save(numbered.path(1), 1)
        numbered.prune(1, saved=1)
        self.write_at_once(data, scratch)

    numbered = NumberedCheckpoints(s3.url)
    (patch := mock.patch.object(Url, "write_at_once", suspended)).start()
    save(numbered.path(0), 0)
    assert step_of(numbered.path(0)) == 0


def test_automatic_naming_prunes_after_a_save_and_passes_over_a_killed_one(ranks, tmp_path):
    def start(folder, **options):
        project = ProjectConfiguration(str(folder), automatic_checkpoint_naming=True, total_limit=2)
        accelerator = make(2, project_config=project, **options)
        accelerator.register_save_state_pre_hook(lambda models, weights, path: open(f"{path}/notes", "w").close())
        accelerator.register_for_checkpointing(counter := Counter())
        accelerator.prepare(nn.Linear(2, 2))
        return accelerator, counter

    def script(folder, kept, **options):
        accelerator, counter = start(folder, **options)
        accelerator.project_configuration.iteration = 8
        for counter.count in range(4):
            accelerator.save_state()
        accelerator.free_memory()
        accelerator.wait_for_everyone()
        assert {*os.listdir(folder / "checkpoints")} in [{f"checkpoint_{n}" for n in range(k, 12)} for k in kept]
        accelerator.wait_for_everyone()
        (folder / "checkpoints/checkpoint_12").mkdir(exist_ok=True)
        accelerator, counter = start(folder)
        accelerator.load_state()
        assert counter.count == 3 and accelerator.save_state().name == "checkpoint_12"
        assert sorted(os.listdir(folder / "checkpoints")) == ["checkpoint_11", "checkpoint_12"]
        accelerator.project_configuration.iteration = 11
        with pytest.raises(ValueError, match="exists already"):
            accelerator.save_state()

    ranks(2).run(script, tmp_path / "run[1]", [10])
    ranks(2).run(script, tmp_path / "in the background", [9, 10], async_save=True)


def test_automatic_naming_works_on_an_object_store(ranks, s3):  # noqa: F811
    def start(seed):
        project = ProjectConfiguration(s3.url, automatic_checkpoint_naming=True, total_limit=1)
        gan = prepared(accelerator := make(3, project_config=project), gan=GAN(seed))
        accelerator.register_save_state_pre_hook(lambda models, weights, url: s3.fs.pipe_file(f"{url}/a/notes", b"x"))
        return accelerator, gan

    def script():
        accelerator, gan = start(seed=0)
        accelerator.save_state()
        train(accelerator, gan, last=1)
        assert accelerator.save_state() == f"{s3.url}/checkpoints/checkpoint_1"
        accelerator, resumed = start(seed=1)
        accelerator.load_state()
        assert_identical(values_of(resumed), values_of(gan))

    ranks(2).run(s3.run, script)
    assert {name.split("/")[1] for name in s3.objects()} == {"checkpoint_1"}


def test_whole_weights_are_saved_complete_and_stay_tied(ranks, tmp_path):
    def script():
        for stage, on_each_node in [(2, False), (3, False), (3, True)]:
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(9, 9), nn.Linear(9, 9), nn.BatchNorm1d(9))
            model[1].weight = model[0].weight
            expected = {key: value.clone() for key, value in model.state_dict().items()}
            accelerator = make(stage, project_config=ProjectConfiguration(save_on_each_node=on_each_node))
            accelerator.prepare(model, torch.optim.SGD(model.parameters()))
            assert_identical({key: each.clone() for key, each in accelerator.get_state_dict(model).items()}, expected)
            accelerator.save(model.state_dict(), tmp_path / "direct", safe_serialization=True)
            if stage == 3 or accelerator.is_main_process:
                accelerator.save_model(model, tmp_path)
            if accelerator.is_main_process:
                del expected["1.weight"]
                for name in ("direct", "model.safetensors"):
                    assert_identical(safetensors.torch.load_file(tmp_path / name), expected)

    ranks(2).run(script)
