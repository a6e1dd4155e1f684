"""`load_weights`, `to_lightning` and the commands, against plain torch and Lightning."""

import argparse
import itertools
import json
import os
import resource
from pathlib import Path
from unittest import mock

import pytest
import pytorch_lightning as pl
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

from gan_zero import CheckpointError, load_metadata, load_weights
from gan_zero.checkpoint import (
    Piece,
    Reader,
    Snapshot,
    Writer,
    buffer_key,
    ema_key,
    optimizer_key,
    to_lightning,
    weight_key,
)
from gan_zero.checkpoint.adapter import write_adapter
from gan_zero.cli import main
from gan_zero.comm.group import Group

FORMAT_1 = Path(__file__).with_name("format-1")
EXACT = {"rtol": 0, "atol": 0}


class Counter(nn.Module):
    count = 0

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


class GAN(pl.LightningModule):
    def __init__(self, width=3):
        super().__init__()
        self.save_hyperparameters()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Linear(width, width))
        self.generator[2].weight = self.generator[0].weight
        self.discriminator = nn.Sequential(nn.utils.spectral_norm(nn.Linear(width, 1)))
        self.discriminator.unused = nn.Parameter(torch.ones(2))
        self.counter = Counter()

    def configure_optimizers(self):
        first, *rest = self.generator.parameters()
        return (
            torch.optim.Adam([{"params": rest, "lr": 0.1}, {"params": [first]}], lr=0.01, amsgrad=True),
            torch.optim.SGD(self.discriminator.parameters(), lr=0.1, momentum=0.9),
        )

    def training_step(self, batch):
        self.counter.count += 1
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(self.discriminator(self.generator(batch)).square().mean())
            optimizer.step()


def fit(steps, ckpt_path=None):
    torch.manual_seed(0)
    model, data = GAN(width=4), torch.utils.data.DataLoader(torch.randn(5, 4), batch_size=5)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(max_epochs=steps, accelerator="cpu", enable_model_summary=False, **quiet)
    trainer.fit(model, data, ckpt_path=ckpt_path)
    return trainer


def to_snapshot(model, checkpoint, emas=("generator",)):
    """Format 1 from an ordinary Lightning checkpoint. The average of `emas[i]` is the weights plus `i + 1`."""
    state_dict, first_names = checkpoint["state_dict"], {p: name for name, p in model.named_parameters()}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    aliases = {name: first_names[p] for name, p in parameters.items() if first_names[p] != name}
    extra = {name: value for name, value in state_dict.items() if not torch.is_tensor(value)}
    tensors = {}
    for name, value in state_dict.items():
        if name not in aliases and name not in extra:
            tensors[weight_key(name) if name in parameters else buffer_key(0, name)] = value
            tensors |= {ema_key(label, name): value + i + 1 for i, label in enumerate(emas) if name.startswith(label)}
    players = {}
    for player, optimizer in zip(("generator", "discriminator"), model.trainer.optimizers, strict=True):
        state = {}
        for parameter, slots in optimizer.state.items():
            name = first_names[parameter]
            state[name] = {slot: value for slot, value in slots.items() if slot == "step"}
            tensors |= {optimizer_key(name, slot): value for slot, value in slots.items() if slot != "step"}
        groups = [group | {"params": [first_names[p] for p in group["params"]]} for group in optimizer.param_groups]
        kind = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
        players[player] = {"class": kind, "param_groups": groups, "state": state, "skipped": 0}
    hyper = {name: checkpoint[name] for name in ("hyper_parameters", "hparams_name")}
    sections = {
        "model": {"keys": list(state_dict), "aliases": aliases, "extra": extra, "metadata": dict(state_dict._metadata)},
        "players": players,
        "trainer": {k: v for k, v in checkpoint.items() if k not in ("state_dict", "optimizer_states", *hyper)},
        "hyper_parameters": hyper,
    }
    return Snapshot([Piece(key, t.shape, 0, t.reshape(-1)) for key, t in tensors.items()], sections, {})


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    trainer, path = fit(2), tmp_path_factory.mktemp("plain") / "plain.ckpt"
    trainer.save_checkpoint(path)
    return trainer.lightning_module, torch.load(path), trainer


@pytest.fixture
def model(trained):
    return trained[0]


@pytest.fixture
def save(trained, tmp_path):
    def save(emas=("generator",), **sections):
        snapshot = to_snapshot(*trained[:2], emas)
        state = {name: value for name, value in (snapshot.state | sections).items() if value is not None}
        Writer(Group()).save(tmp_path / "last.ckpt", Snapshot(snapshot.pieces, state, {}))
        return tmp_path / "last.ckpt"

    return save


def plus(state_dict, amount):
    return {name: value + amount for name, value in state_dict.items()}


def command(*arguments):
    return main([str(argument) for argument in arguments])


@pytest.mark.parametrize("submodule", [None, "generator", "generator.2", "discriminator", "counter"])
def test_load_weights_equals_the_state_dict(model, save, submodule):
    loaded, expected = load_weights(save(), submodule=submodule), model.get_submodule(submodule or "").state_dict()
    assert list(loaded) == list(expected) and loaded._metadata == expected._metadata
    assert_close(loaded, expected, **EXACT)


def test_tied_weights_stay_one_tensor(save):
    loaded = load_weights(save())
    assert loaded["generator.0.weight"] is loaded["generator.2.weight"]


def test_averages_replace_what_they_cover_and_no_more(model, save):
    path = save()
    assert_close(load_weights(path, submodule="generator", ema=True), plus(model.generator.state_dict(), 1), **EXACT)
    assert_close(load_weights(path, submodule="generator.2", ema=True), plus(model.generator[2].state_dict(), 1))
    averaged = plus(model.generator.state_dict(prefix="generator."), 1)
    assert_close(load_weights(path, ema=True), model.state_dict() | averaged, **EXACT)
    both = load_weights(save(("generator", "discriminator")), ema=True)
    assert_close(both, model.state_dict() | averaged | plus(model.discriminator.state_dict(prefix="discriminator."), 2))


def test_overlapping_averages_must_be_told_apart(model, save):
    path = save(("generator", ""))
    with pytest.raises(CheckpointError, match='EMAs of "generator" and "" both average'):
        load_weights(path, submodule="generator", ema=True)
    assert_close(load_weights(path, submodule="generator", ema=""), plus(model.generator.state_dict(), 2))
    assert_close(load_weights(path, submodule="discriminator", ema=True), plus(model.discriminator.state_dict(), 2))


@pytest.mark.parametrize(
    ("emas", "request_", "message"),
    [
        ((), {"ema": True}, "has no EMA"),
        (("generator",), {"ema": True, "submodule": "discriminator"}, 'has EMAs of "generator"'),
        (("generator",), {"ema": "critic"}, 'Name one that it has: "generator"'),
        ((), {"submodule": "gen"}, "Choose from counter, discriminator, generator"),
        ((), {"submodule": "generator.7.x"}, "Choose from generator.0, generator.1, generator.2"),
    ],
)
def test_what_is_not_there_is_refused(save, emas, request_, message):
    with pytest.raises(CheckpointError, match=message):
        load_weights(save(emas), **request_)


def test_to_lightning_gives_back_lightnings_own_checkpoint(trained, save):
    actual, expected = to_lightning(Reader(save())), dict(trained[1])
    average = actual["callbacks"].pop("EMA(generator)")["weights"]
    averaged = load_weights(save(), ema=True)
    assert average
    torch.testing.assert_close(average, {name: averaged[name] for name in average}, **EXACT)
    for key in ("state_dict", "optimizer_states"):
        assert_close_or_equal(actual.pop(key), expected.pop(key))
    assert actual == expected


def test_metadata_is_lightnings_checkpoint_less_its_tensors(trained, save):
    expected = {key: value for key, value in trained[1].items() if key not in ("state_dict", "optimizer_states")}
    assert load_metadata(save()) == expected
    assert expected["global_step"] == 4 and expected["hyper_parameters"] == {"width": 4}


def assert_close_or_equal(actual, expected):
    if isinstance(expected, dict | list):
        keys = list(expected) if isinstance(expected, dict) else range(len(expected))
        assert len(actual) == len(expected)
        for key in keys:
            assert_close_or_equal(actual[key], expected[key])
    else:
        assert torch.equal(actual, expected) if torch.is_tensor(expected) else actual == expected


def test_an_exported_checkpoint_resumes_under_plain_lightning(save, tmp_path):
    assert command("export", save(), tmp_path / "plain.ckpt") == 0
    resumed, unbroken = fit(4, tmp_path / "plain.ckpt"), fit(4)
    assert resumed.global_step == unbroken.global_step
    assert_close(resumed.lightning_module.state_dict(), unbroken.lightning_module.state_dict(), **EXACT)


def test_format_1_still_opens_and_resumes(tmp_path):
    """The committed checkpoint holds two steps of `fit`. It must never be written again."""
    reader = Reader(FORMAT_1)
    reader.verify()
    assert reader.version == 1
    torch.save(to_lightning(reader), tmp_path / "plain.ckpt")
    resumed = fit(4, tmp_path / "plain.ckpt")
    assert [int(state["step"]) for state in resumed.optimizers[0].state.values()] == [4] * 5
    assert resumed.lightning_module.counter.count == 4
    weight = load_weights(FORMAT_1, submodule="generator")["2.weight"]
    assert weight[0].tolist() == pytest.approx([0.016082, 0.248465, -0.431154, -0.387646], abs=1e-6)
    assert_close(load_weights(FORMAT_1, submodule="generator", ema=True)["0.weight"], weight + 1)


@pytest.mark.parametrize("absent", ["players", "trainer"])
def test_load_from_checkpoint_takes_the_export_of_a_partial_checkpoint(model, save, tmp_path, absent):
    assert command("export", save(**{absent: None}), tmp_path / "plain.ckpt") == 0
    assert ("optimizer_states" in torch.load(tmp_path / "plain.ckpt")) == (absent != "players")
    assert_close(GAN.load_from_checkpoint(tmp_path / "plain.ckpt").state_dict(), model.state_dict(), **EXACT)


@pytest.mark.parametrize(("name", "load"), [("g.safetensors", safetensors.torch.load_file), ("g.pt", torch.load)])
def test_export_of_an_averaged_submodule(model, save, tmp_path, capsys, name, load):
    assert command("export", save(), tmp_path / "out" / name, "--submodule", "generator", "--ema") == 0
    assert_close(load(tmp_path / "out" / name), plus(model.generator.state_dict(), 1), **EXACT)
    assert "100%" in capsys.readouterr().err and os.listdir(tmp_path / "out") == [name]


def test_export_says_what_safetensors_leaves_out(model, save, tmp_path, capsys):
    assert command("export", save(), tmp_path / "all.safetensors", "--quiet") == 0
    assert "left out: counter._extra_state" in capsys.readouterr().err
    assert set(model.state_dict()) - set(safetensors.torch.load_file(tmp_path / "all.safetensors")) == {
        "counter._extra_state"
    }


def test_export_overwrites_only_when_forced(save, tmp_path, capsys):
    output = tmp_path / "plain.ckpt"
    output.write_text("mine")
    assert command("export", save(), output) == 1
    assert "--force" in capsys.readouterr().err and output.read_text() == "mine"
    assert command("export", save(), output, "--force", "--no-optimizers") == 0
    assert {"state_dict", "optimizer_states"} & set(torch.load(output)) == {"state_dict"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["weights.bin"], "End it in .safetensors"),
        (["g.ckpt", "--submodule", "generator"], "holds the whole module"),
        (["last.ckpt", "--force"], "is a directory"),
        (["g.pt", "--ema-of", "critic"], "no EMA of"),
    ],
)
def test_a_refused_export_writes_nothing(save, tmp_path, capsys, arguments, message):
    assert command("export", save(), tmp_path / arguments[0], *arguments[1:]) == 1
    assert message in capsys.readouterr().err and os.listdir(tmp_path) == ["last.ckpt"]


@pytest.mark.parametrize("name", ["out.ckpt", "out.safetensors"])
def test_an_export_onto_a_full_disk_keeps_the_old_file(ranks, tmp_path, name):
    big = Piece(weight_key("w"), (10**6,), 0, torch.ones(10**6))
    Writer(Group()).save(tmp_path / "c", Snapshot([big], {"model": {"keys": ["w"]}}))
    (tmp_path / name).write_text("old")

    def work():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        return command("export", tmp_path / "c", tmp_path / name, "--force", "--quiet")

    assert ranks(1).run(work, disposable=True) == [1]
    assert sorted(os.listdir(tmp_path)) == ["c", name] and (tmp_path / name).read_text() == "old"


def test_exotic_hyperparameters_need_trust_only_where_they_are_used(save, tmp_path, capsys):
    path = save(hyper_parameters={"hyper_parameters": {"args": argparse.Namespace(a=1)}})
    assert command("inspect", path) == command("verify", path) == command("export", path, tmp_path / "w.pt") == 0
    assert command("export", path, tmp_path / "all.ckpt") == 1
    assert "--trust" in capsys.readouterr().err
    assert command("export", path, tmp_path / "all.ckpt", "--trust") == 0
    assert torch.load(tmp_path / "all.ckpt", weights_only=False)["hyper_parameters"]["args"].a == 1


def test_inspect_describes_the_run(save, capsys):
    assert command("inspect", save(), "--tensors") == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {
        "saved by 1 rank",
        "global_step 4",
        "weights of generator 5 32 128 B float32",
        "generator Adam 5 0.1, 0.01 2 0",
        "weights/generator.0.weight [4, 4] float32",
    } <= set(lines)


def test_verify_lists_every_bad_file(save, capsys):
    path = save()
    assert command("verify", path) == 0
    output = capsys.readouterr()
    assert "is intact" in output.out and "100%" in output.err
    shard, state = next(path.rglob("*.safetensors")), next(path.rglob("state-0.pt"))
    shard.write_bytes(shard.read_bytes()[:-4] + b"oops")
    state.unlink()
    assert command("verify", path) == 1
    errors = capsys.readouterr().err
    assert f"{shard} is damaged" in errors and f"{state} is missing" in errors
    assert command("inspect", path) == 1
    assert str(state) in capsys.readouterr().err


@pytest.mark.parametrize("renames", [0, 1])
def test_an_adapter_export_that_fails_never_leaves_new_weights_beside_an_old_config(tmp_path, renames):
    def write(value, alpha):
        adapter = {"config": json.dumps({"lora_alpha": alpha}), "component": None, "tensors": {"a": "a"}}
        write_adapter(adapter, {"a": torch.tensor([value])}, tmp_path, overwrite=True)

    def fail(value, alpha):
        def replace(*paths, original=os.replace):
            if next(counter) >= renames:
                raise OSError("out of order")
            original(*paths)

        counter = itertools.count()
        with mock.patch("os.replace", replace), pytest.raises(CheckpointError, match="out of order"):
            write(value, alpha)
        return sorted(os.listdir(tmp_path))

    write(1, alpha=8)
    assert fail(2, alpha=8) == ["adapter_config.json", "adapter_model.safetensors"]
    assert fail(3, alpha=16) == ["adapter_model.safetensors"]
    write(4, alpha=16)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["lora_alpha"] == 16
