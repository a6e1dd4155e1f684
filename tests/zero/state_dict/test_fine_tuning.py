"""Checkpoints without their frozen weights, and loading with `strict=False`."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gan_zero
from gan_zero import CheckpointError, GANZero, cli
from gan_zero.checkpoint import Reader

FROZEN = {"teacher.weight", "teacher.bias", "generator.0.weight"}


def networks(teacher_seed=0):
    torch.manual_seed(teacher_seed)
    teacher = nn.Linear(5, 5)  # Frozen only by being in no optimizer.
    torch.manual_seed(1)
    generator = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5))
    generator[0].weight.requires_grad_(False)
    average = copy.deepcopy(generator[1]).requires_grad_(False)
    critic = nn.Linear(5, 1).requires_grad_(False)  # Waits for its turn, which never comes.
    return nn.ModuleDict({"teacher": teacher, "generator": generator, "average": average, "critic": critic})


def start(model, **options):
    optimizers = {name: torch.optim.Adam(model[name].parameters(), 0.1) for name in ("generator", "critic")}
    return GANZero(model, optimizers, **options)


def step(zero, model):
    with zero.phase("generator") as optimizer:
        inputs = torch.ones(2, 5, dtype=model.teacher.weight.dtype)
        zero.backward((model.generator(inputs) - model.teacher(inputs)).square().mean())
        optimizer.step()
    for average, live in zip(model.average.parameters(), model.generator[1].parameters(), strict=True):
        average.data.lerp_(live.data, 0.5)


def warned(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return "\n".join(str(warning.message) for warning in caught)


def test_only_weights_that_the_run_neither_trains_nor_changes_are_left_out(ranks, tmp_path):
    def job():
        for stage, other in [(0, 3), (3, 2)]:
            path, model = tmp_path / str(stage), networks()
            zero = start(model, stage=stage)
            ema = zero.ema("generator", decay=0.5)
            step(zero, model), ema.update()
            with zero.phase("critic"):  # The generator is frozen meanwhile.
                zero.save(path, exclude_frozen_parameters=True)
            reader = Reader(path)
            assert reader.state("model")["frozen"].keys() == FROZEN
            assert not [key for key in reader.tensors if key.endswith(tuple(FROZEN))]

            resumed = networks()
            again = start(resumed, stage=other)
            assert not warned(lambda again=again, path=path: again.load(path))
            second_ema = again.ema("generator", decay=0.5)
            step(zero, model), step(again, resumed), ema.update(), second_ema.update()
            with ema.applied(), second_ema.applied():
                torch.testing.assert_close(resumed.state_dict(), model.state_dict())
            again.save(path, exclude_frozen_parameters=True)
            assert Reader(path).state("model")["frozen"].keys() == FROZEN

    ranks(2).run(job)
    start(networks(), stage=2, precision="bf16-true").load(tmp_path / "3")  # On one rank, too.
    with pytest.warns(UserWarning, match="It keeps its own"):
        start(networks(), stage=2, precision="16-true").load(tmp_path / "3", strict=False)


def test_other_frozen_weights_are_refused_before_anything_is_loaded(ranks, tmp_path):
    def job():
        zero = start(model := networks(), stage=3)
        step(zero, model)
        zero.save(tmp_path / "saved", exclude_frozen_parameters=True)

        other = networks()
        other.teacher.weight.data = other.teacher.weight.data.flip(0)  # The same values, in other places.
        before = copy.deepcopy(other.state_dict())
        zero = start(other, stage=3)
        with pytest.raises(CheckpointError, match=r"other values for teacher\.weight\. .* `strict=False`"):
            zero.load(tmp_path / "saved")
        torch.testing.assert_close(other.state_dict(), before)
        said = warned(lambda: zero.load(tmp_path / "saved", strict=False))
        assert ("teacher.weight. It keeps its own" in said) == (dist.get_rank() == 0)
        torch.testing.assert_close(other.generator.state_dict(), model.generator.state_dict())

    ranks(2).run(job)


def test_reading_such_a_checkpoint_says_what_it_lacks(tmp_path, capsys):
    start(networks(), stage=2).save(path := tmp_path / "saved", exclude_frozen_parameters=True)
    with pytest.warns(UserWarning, match=r"lacks generator\.0\.weight\. Load the rest"):
        assert set(gan_zero.load_weights(path, submodule="generator")) == {"0.bias", "1.weight", "1.bias"}
    assert not warned(lambda: gan_zero.load_weights(path, submodule="critic"))
    with pytest.raises(CheckpointError, match='lacks all of "teacher"'):
        gan_zero.load_weights(path, submodule="teacher")
    for name in ("out.safetensors", "out.ckpt"):
        cli.main(["export", str(path), str(tmp_path / name), "--quiet"])
        assert "lacks teacher.weight, teacher.bias" in capsys.readouterr().err
    cli.main(["inspect", str(path)])
    assert "5 frozen weights of teacher, generator, average, with 85 elements" in capsys.readouterr().out


@pytest.mark.parametrize("stage", [1, 3])
def test_a_load_that_is_not_strict_takes_what_fits_and_lists_the_rest(ranks, tmp_path, stage):
    def job():
        zero = start(model := networks(), stage=stage)
        step(zero, model)
        zero.save(tmp_path / "saved")
        assert not warned(lambda: zero.load(tmp_path / "saved", strict=False))

        other = dict(networks(teacher_seed=1))
        del other["average"]
        other["generator"].register_parameter("gain", nn.Parameter(torch.ones(3)))  # It comes first in the optimizer.
        optimizers = {
            "generator": torch.optim.Adam(other["generator"].parameters(), 0.5),
            "critic": torch.optim.SGD(other["critic"].parameters(), 0.5),
        }
        again = GANZero(other, optimizers, stage=stage)
        with pytest.raises(CheckpointError):
            again.load(tmp_path / "saved")
        said = warned(lambda: again.load(tmp_path / "saved", strict=False))

        other = nn.ModuleDict(other | {"average": copy.deepcopy(model.average)})
        step(zero, model), step(again, other)
        expected = model.state_dict() | {"generator.gain": torch.ones(3)}
        torch.testing.assert_close(dict(other.state_dict()), expected)
        return said.splitlines()[1:]

    assert ranks(2).run(job)[0] == [
        "  Missing, and left as they were: generator.gain.",
        "  Unexpected, and not loaded: average.weight, average.bias.",
        '  "generator" has no optimizer state for generator.gain.',
        '  No saved optimizer fits "critic", so it keeps its own state.',
    ]


def test_a_load_that_is_not_strict_takes_weights_alone_but_no_other_shape(tmp_path):
    GANZero(saved := networks(teacher_seed=1), {}).save(tmp_path / "weights")
    zero = start(model := networks(), stage=2)
    with pytest.warns(UserWarning, match='No saved optimizer fits "generator"'):
        zero.load(tmp_path / "weights", strict=False)
    torch.testing.assert_close(model.state_dict(), saved.state_dict())
    with pytest.raises(CheckpointError, match=r"teacher\.weight is \(5, 4\) in the model"):
        GANZero({"teacher": nn.Linear(4, 5)}, {}).load(tmp_path / "weights", strict=False)
