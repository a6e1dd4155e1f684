import itertools
import re
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from live_memory import frozen_heap, live_bytes
from memory_models import FEATURES, Scheduled, Taught, fit
from processes import SUPPORT

from gan_zero import EMA, GANZero, memory_report
from gan_zero.cli import main
from gan_zero.comm import collectives
from gan_zero.memory.estimate import Estimator
from gan_zero.memory.meta_model import build
from gan_zero.memory.remedies import CHOICES
from gan_zero.zero.settings import PRECISIONS, Settings

MODELS = SUPPORT / "memory_models.py"


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)


def measured_without_lightning(precision, device="cpu", **options):
    module = Scheduled()
    module.configure_model()
    module.to(device)._trainer = types.SimpleNamespace(max_steps=1)
    optimizers = [entry["optimizer"] for entry in module.configure_optimizers()]
    zero = GANZero(module, dict(zip(module.players, optimizers, strict=True)), precision=precision, **options)
    losses = {player: getattr(module, f"{player}_loss") for player in module.players}
    zero.run(module.schedule, losses, torch.randn(4, FEATURES, device=device))
    return memory_report(module)


def measured(precision, kind=Scheduled, steps=1, **strategy):
    class Measure(pl.Callback):
        def on_train_end(self, trainer, module):
            self.report = memory_report(module)

    callbacks = [EMA("generator", decay=0.9), measure := Measure()]
    fit(kind(), steps=steps, precision=precision, callbacks=callbacks, **strategy)
    return measure.report


def cases():
    for label, (_, offloads, _) in CHOICES.items():
        yield from ((2, label, p) for p in PRECISIONS if not (offloads and p == "64-true"))
        yield from [(1, label, "32-true"), (1, label, "bf16-true"), (1, label, "16-true"), (4, label, "bf16-true")]


@pytest.mark.slow
@pytest.mark.parametrize(("count", "label", "precision"), sorted(cases()))
def test_plan_is_within_five_percent_of_the_report(ranks, count, label, precision):
    options = dict(zip(("stage", "offload_optimizer", "offload_parameters"), CHOICES[label], strict=True))
    lightning = precision != "16-mixed"  # On the CPU, Lightning would make it bf16.
    report = ranks(count).run(measured if lightning else measured_without_lightning, precision, **options)[0]
    estimator = Estimator(*build("memory_models:Scheduled", {}), ["generator"] if lightning else [])
    assert_close(estimator, Settings(precision=precision, **options), count, report)


@pytest.mark.parametrize(
    ("count", "precision", "options", "title"),
    [
        (4, "bf16-true", {"stage": 1, "shard_size": 2}, "shard_size=2"),
        (2, "32-true", {"stage": 2, "shard_size": 1}, "shard_size=1"),
        (2, "32-true", {"stage": 3, "shard_size": 1}, "shard_size=1"),
        (4, "32-true", {"stage": 3, "shard_size": 2, "keep_whole": ["discriminator"]}, "keep_whole=['discriminator']"),
        (2, "32-true", {"stage": 3, "offload_parameters": ["critic", "teacher"]}, "=['critic', 'teacher']"),
        (2, "bf16-true", {"stage": 3, "offload_parameters": True, "keep_whole": ["generator"]}, "offload_parameters, "),
    ],
    ids=str,
)
def test_plan_and_report_know_where_each_network_is(ranks, count, precision, options, title):
    report = ranks(count).run(measured, precision, Taught, steps=4, **options)[0]
    estimator = Estimator(*build("memory_models:Taught", {}), ["generator"])
    assert_close(estimator, Settings(precision=precision, **options), count, report)
    assert title in str(report).splitlines()[0]


@pytest.mark.gpu
def test_an_offloaded_player_leaves_its_masters_on_the_gpu(ranks):
    options = {"stage": 3, "offload_parameters": ["generator"]}  # On the CPU, its masters would be its weights.
    report = ranks(2, backend="nccl").run(measured_without_lightning, "32-true", "cuda", timeout=120, **options)[0]
    assert_close(Estimator(*build("memory_models:Scheduled", {})), Settings(**options), 2, report)


def assert_close(estimator, settings, count, report):
    estimate = estimator.estimate(settings, count)
    # Between two passes, stage 3 keeps any part of its budget whole. The plan counts all of that, in the peaks.
    ahead = max(report.bytes(kind="weights")) - estimate["device"].get("weights", 0)
    estimate["device"]["weights"] = estimate["device"].get("weights", 0) + min(
        max(ahead, 0), estimator.gathered(settings, count)
    )
    for place, kinds in estimate.items():
        assert sum(kinds.values()) == pytest.approx(max(report.bytes(place=place)), rel=0.05), (place, kinds, report)
        for kind in ("weights", "gradients", "buffers"):
            assert kinds.get(kind, 0) == pytest.approx(max(report.bytes(place=place, kind=kind)), rel=0.05), kind


def plan(capsys, *arguments):
    status = main(["plan", *map(str, arguments)])
    captured = capsys.readouterr()
    return captured.err if status else captured.out


PLAIN = """
from torch import nn

def pair(width, bias=True):
    return nn.ModuleDict({name: nn.Linear(width, width, bias=bias) for name in "abcdefghij"})
"""


def test_a_model_larger_than_any_machine_is_tabulated(capsys):
    Path("huge.py").write_text(PLAIN)
    arguments = ["huge.py:pair", "width=100_000", "bias=false", "--gpus", "1,1000", "--precision", "32-true"]
    text = plan(capsys, *arguments, "--memory", "540GB")
    # 1e11 parameters: 4 bytes of weight, 8 of Adam, and a tenth of them with 4 of gradient.
    assert re.search(r"stage 0 +1.2 TB +1.2 TB\n", text)
    assert re.search(r"stage 1 +1.2 TB +440.8 GB\n", text)
    assert re.search(r"stage 3 +1.2 TB +1.2 GB\n", text)
    # Of the usable 485 GB, after a packed layer of 40 GB.
    assert "1000 GPUs of 540.0 GB, stage 1 is the lowest to leave any room for activations: 4.2 GB" in text
    assert "1 GPU of 540.0 GB, stage 2, offload optimizer is" in text and "fits" not in text
    assert "Activations come on top" in text and "Adam (assumed)" in text
    # The shards would fit, but not one whole layer and its gradient.
    assert "1000 GPUs of 25.8 GB, no setting" in plan(capsys, *arguments, "--memory", "24GiB")


def test_placing_options_reach_the_table(capsys):
    Path("huge.py").write_text(PLAIN)
    arguments = ["huge.py:pair", "width=100_000", "bias=false", "--gpus", "1,10,1000", "--precision", "32-true"]
    text = plan(capsys, *arguments, "--shard-size", 10, "--keep-whole", "a", "--offload-parameters", "b")
    assert re.search(r"stage 1 +1.2 TB +520.0 GB +520.0 GB\n", text)
    # A tenth of 1240 GB, and 40 GB whole. The 4 GB that move to the host leave a master behind.
    assert re.search(r"stage 3 +1.2 TB +40.0 GB +164.0 GB +4.0 GB +164.0 GB +4.0 GB\n", text)


@pytest.mark.parametrize("widths", [[1500, 1500, 1], [1100] * 4], ids=["one large layer", "several"])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_what_fits_has_room_for_the_buckets_in_flight(ranks, stage, widths):
    def network():
        model = torch.nn.Sequential(*(torch.nn.Linear(*pair) for pair in itertools.pairwise(widths)))
        return model, {"only": torch.optim.Adam(model.parameters(), fused=True)}

    def fullest():
        def measuring(group, rows, dtype):
            readings.append(live_bytes())
            done = dist.all_reduce(rows, async_op=True)  # In place, as on a GPU, where gloo's path takes a copy.
            return lambda: done.wait() and rows[dist.get_rank()].to(dtype, copy=True)

        with frozen_heap():
            model, optimizers = network()
            zero, readings = GANZero(model, optimizers, stage=stage), []
            with mock.patch.object(collectives, "start_reduce_scatter", measuring):
                for _ in range(2):
                    with zero.phase("only") as optimizer:
                        zero.backward(model(torch.ones(widths[0])).sum())
                        optimizer.step()
        return max(readings)

    estimator, settings = Estimator(*network()), Settings(stage=stage)
    state = sum(estimator.estimate(settings, 2)["device"].values())
    for measured_bytes in ranks(2).run(fullest):
        assert state < measured_bytes <= state + estimator.in_flight(settings, 2) < 1.5 * measured_bytes


@pytest.mark.parametrize(
    "start", ["pl.Trainer(max_steps=1).fit(Scheduled(), [0])", "GANZero(torch.nn.Linear(1, 1), {})"]
)
def test_a_script_with_no_guard_is_not_left_to_train(capsys, start):
    imports = "import torch, pytorch_lightning as pl\nfrom gan_zero import GANZero\nfrom memory_models import Scheduled"
    Path("unguarded.py").write_text(f"{imports}\n{start}")
    assert "it began to train. Put the code that trains under `if __name__" in plan(capsys, "unguarded.py:Scheduled")


def test_arguments_may_follow_options_and_fp64_is_not_offloaded(capsys):
    text = plan(capsys, "memory_models:Scheduled", "--precision", "64-true", "width=10")
    assert re.search(r"discriminator +SGD +521 parameters", text)
    assert "stage 3" in text and "offload" not in text


def test_parameters_that_may_thaw_are_named(capsys):
    Path("thawing.py").write_text(
        "import torch\nclass Late(torch.nn.Linear):\n    def configure_optimizers(self):\n"
        "        self.weight.requires_grad_(False)\n        return torch.optim.Adam(self.parameters())"
    )
    assert '12 parameters of "optimizer_0" are frozen' in plan(
        capsys, "thawing.py:Late", "in_features=3", "out_features=4"
    )


def test_file_and_package_names_give_the_same_plan(capsys):
    Path("planned_package").mkdir()
    Path("planned_package/__init__.py").touch()
    Path("planned_package/nets.py").write_text(MODELS.read_text())
    Path("planned_package/gan.py").write_text("from .nets import Scheduled")
    targets = [f"{MODELS}:Scheduled", "planned_package.gan:Scheduled", "planned_package/gan.py:Scheduled"]
    texts = {plan(capsys, target, "width=10") for target in targets}
    assert len(texts) == 1
    assert re.search(r"discriminator +SGD +521 parameters", texts.pop())


FAULTY = """
import torch
from torch import nn

class Factored(nn.Linear):
    def configure_optimizers(self):
        return torch.optim.Adafactor(self.parameters())

class Reads(nn.Module):
    def __init__(self):
        torch.ones(1).item()

def lazy():
    return nn.LazyLinear(3)
"""


def test_an_optimizer_that_needs_whole_tensors_is_named(capsys):
    Path("faulty.py").write_text(FAULTY)
    text = plan(capsys, "faulty.py:Factored", "in_features=1000", "out_features=1000", "--precision", "32-true")
    assert re.search(r"stage 0 +8.0 MB", text)
    assert "stage 3" in text and "keeps each tensor's state on one GPU" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["faulty.py"], "train.py:MyGAN"),
        (["absent.py:GAN"], "There is no file absent.py"),
        (["absent.module:GAN"], "ModuleNotFoundError"),
        (["faulty.py:Factord"], "Its classes are: Factored, Reads"),
        (["faulty.py:Factored"], "'in_features' and 'out_features'. Give the constructor's arguments"),
        (["faulty.py:Factored", "512"], "NAME=VALUE"),
        (["faulty.py:Reads"], 'device="cpu"'),
        (["faulty.py:lazy"], "Give it its input size"),
        (["faulty.py:nn.Identity"], "has no parameters"),
        (["builtins:dict"], "gave a dict"),
        (["exits.py:GAN"], "__main__"),
        (["memory_models:Scheduled", "--ema-of", "G"], "generator, discriminator, critic"),
        (["memory_models:Scheduled", "--gpus", "0"], "from 1 up"),
        (["memory_models:Scheduled", "--shard-size", "node"], "the 8 GPUs of a node"),
        (["memory_models:Scheduled", "--shard-size", "3"], "does not divide 8 GPUs"),
        (["memory_models:Scheduled", "--keep-whole", "critik"], 'Did you mean "critic"'),
        (["memory_models:Scheduled", "--memory", "80"], "with its unit"),
    ],
)
def test_bad_input_names_the_fix(capsys, arguments, message):
    Path("faulty.py").write_text(FAULTY)
    Path("exits.py").write_text("raise SystemExit(2)")
    text = plan(capsys, *arguments)
    assert text.startswith("gan-zero: ") and message in text
