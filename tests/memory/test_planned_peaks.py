"""`gan-zero plan` with a batch: the peaks, and the settings that fit."""

import functools
import itertools
import re
import sys
import textwrap
from pathlib import Path
from unittest import mock

import planned_gans
import pytest
import torch
import torch.nn.functional as F
import yaml
from processes import ROOT
from torch._subclasses import FakeTensorMode

import gan_zero
from gan_zero.cli import main
from gan_zero.memory import remedies
from gan_zero.memory.activations.batch import Batch, read_batch
from gan_zero.memory.activations.dry_run import DryRun
from gan_zero.memory.activations.kernels import gpu_kernels
from gan_zero.memory.estimate import Estimator
from gan_zero.memory.meta_model import build
from gan_zero.memory.search import Keys, Planner
from gan_zero.zero.settings import Settings

FIXED = Settings(stage=3)


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)


def plan(capsys, name, *arguments):
    status = main(["plan", f"planned_gans:{name}", "--gpus", "8", *map(str, arguments)])
    captured = capsys.readouterr()
    return captured.err if status else captured.out


def planner(name="Blocks", size=64, precision="32-true", on_gpu=False, **arguments):
    module, optimizers = build(f"planned_gans:{name}", arguments)
    batch = Batch(torch.empty(size, 12, arguments.get("width", 32), device="meta"))
    return Planner(Estimator(module, optimizers), DryRun(module, optimizers, batch, precision, on_gpu=on_gpu))


def highest(planner, stage=0, ranks=8):
    return planner.peaks(Settings(stage=stage), ranks, planner.given)


def measure(cases, size=32, depth=3):
    with mock.patch.object(sys, "path", [*sys.path, str(ROOT / "benchmarks")]):
        from plan import measure_peaks

    module, batch = functools.partial(planned_gans.Blocks, width=128, depth=depth), torch.randn(size, 12, 128)
    batch = batch.to(Settings(**cases[0][1]).weight_dtype)
    return [measure_peaks(module, batch, changes, **settings) for changes, settings in cases]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "stages", "micro_batches"),
    [("32-true", (0, 1, 2, 3), 1), ("32-true", (1,), 4), ("bf16-true", (2,), 1), ("bf16-mixed", (3,), 1)],
)
def test_each_peak_is_within_a_tenth_of_the_measured_one(ranks, precision, stages, micro_batches):
    planned, cases, expected = planner(size=32, precision=precision, width=128, depth=3), [], []
    for stage, recompute in itertools.product(stages, (False, True)):
        keys, settings = (
            dict.fromkeys(planned.given, Keys(recompute, micro_batches)),
            {"stage": stage, "precision": precision},
        )
        cases.append((planned.changes(keys), settings))
        expected.append(planned.peaks(Settings(**settings), 2, keys))
    by_rank = ranks(2).run(measure, cases, timeout=240)
    for case, peaks, *measured in zip(cases, expected, *by_rank, strict=True):
        assert peaks == pytest.approx({phase: max(each[phase] for each in measured) for phase in peaks}, rel=0.1), case


@pytest.mark.slow
def test_stage_3_gathers_less_ahead_in_recomputed_blocks(ranks):
    """The weights outweigh the activations here, and a block is smaller than a window."""
    planned = planner(size=4, width=128, depth=24)
    keys = dict.fromkeys(planned.given, Keys(recompute=True))
    for (measured,) in ranks(2).run(measure, [(planned.changes(keys), {"stage": 3})], size=4, depth=24, timeout=240):
        assert planned.peaks(FIXED, 2, keys) == pytest.approx(measured, rel=0.05)


def test_other_batch_sizes_follow_from_two():
    small, keys = planner(), {"discriminator": Keys(), "r1": Keys(True), "generator": Keys()}
    assert small.peaks(FIXED, 8, keys, 300) == pytest.approx(planner(size=300).peaks(FIXED, 8, keys), rel=0.01)
    looping = planner("Loops", size=4, depth=1)
    direct = highest(planner("Loops", size=16, depth=1))
    assert looping.peaks(Settings(stage=0), 8, looping.given, 16) == pytest.approx(direct, rel=0.1)


def test_only_the_phase_that_needs_it_is_recomputed_and_the_largest_batch_just_fits():
    planned = planner(layer="batch", depth=8)
    room = highest(planned)["discriminator"] * 1.1
    choice = planned.fastest(FIXED, 8, room)
    assert choice.settings == Settings(stage=0)
    assert planned.changes(choice.keys) == {"r1": {"recompute": [f"discriminator.{index}" for index in range(2, 10)]}}
    largest = planned.largest_batch(choice, 8, room)
    fits, overflows = (
        planner(size=n, layer="batch", depth=8).peaks(choice.settings, 8, choice.keys) for n in (largest, largest + 1)
    )
    assert max(fits.values()) <= room < max(overflows.values())


def test_less_memory_climbs_through_every_setting():
    planned, chosen = planner(size=2, width=1024, depth=8, teacher=2), []
    room = max(highest(planned, ranks=32).values())
    while choice := planned.fastest(FIXED, 32, room):
        chosen.append(choice)
        peak = max(planned.peaks(choice.settings, 32, choice.keys).values())
        assert peak <= room
        room = peak * 0.95
    assert [choice.cost for choice in chosen] == sorted(choice.cost for choice in chosen)
    settings = [choice.settings for choice in chosen]
    stages = [each.stage for each in settings if not each.offload_optimizer]
    assert stages == sorted(stages) and {0, 1, 3} <= set(stages)
    assert {8, None} <= {each.shard_size for each in settings if each.stage == 3}
    assert any(each.keep_whole for each in settings) and settings[-1].offload_optimizer


def test_the_lines_to_paste_are_a_strategy_and_a_schedule(capsys):
    text = plan(
        capsys, "Blocks", "layer=stddev", "--batch", "65536x12x32", "--memory", "2GB", "--picture", "a/plan.png"
    )
    assert "The fastest that fits 8 GPUs of 2.0 GB" in text and "800.0 MB is usable" in text
    strategy = eval(re.search(r"strategy = (.*)", text)[1], {"GANZeroStrategy": gan_zero.GANZeroStrategy})
    assert strategy.settings.stage == 0
    schedule = gan_zero.Schedule.load(yaml.safe_load(re.search(r" +phases:\n(?: +- .*\n)+", text)[0]))
    r1 = schedule.by_label["r1"]
    assert (r1.player, r1.every, r1.lazy) == ("discriminator", 16, True) and r1.micro_batches > 1
    assert 'This changes the result of "discriminator", "r1".' in text
    assert re.search(r"The largest batch with these settings is [\d,]+ per GPU", text)
    assert Path("a/plan.png").read_bytes().startswith(b"\x89PNG")


def test_when_nothing_fits_it_gives_the_largest_batch_that_does(capsys):
    text = plan(capsys, "Ordinary", "--batch", "100000x12x32", "--memory", "2GB")
    assert "Nothing fits 8 GPUs of 2.0 GB with this batch. The largest that does is" in text
    module = planned_gans.Ordinary()
    exec(textwrap.dedent(re.search(r" +import re.*\n.*", text)[0]), {"gan_zero": gan_zero, "module": module})
    assert {type(each) for each in module.modules() if "forward" in vars(each)} == {planned_gans.Block}
    assert "not even the smallest batch" in plan(capsys, "Ordinary", "--batch", "8x12x32", "--memory", "1GB")


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        ("batch", "BatchNorm"),
        ("stddev", "# minibatch-stddev"),
        *((name, None) for name in ("instance", "frozen", "centred")),
    ],
)
def test_it_finds_the_layers_that_mix_samples(layer, reason):
    found = {label: each.mixing.reason for label, each in planner(size=8, depth=1, layer=layer).run.surveys.items()}
    assert found.pop("generator") is None
    assert all(each is None if reason is None else reason in each for each in found.values()), found


@pytest.mark.parametrize("loss", planned_gans.LOSSES)
def test_it_warns_of_just_the_losses_whose_gradient_a_split_changes(loss):
    torch.manual_seed(0)
    module, batch = planned_gans.Compares(loss), torch.randn(8, 12, 32)
    whole, split = (
        torch.autograd.grad(sum(map(module.discriminator_loss, parts)) / len(parts), module.discriminator[0].weight)[0]
        for parts in ([batch], batch.chunk(2))
    )
    reason = planner("Compares", size=8, loss=loss).run.surveys["discriminator"].mixing.reason
    assert (reason is None) == ((whole - split).norm() < 1e-5 * whole.norm()), reason
    assert reason is None or f'`"{loss}": lambda' in reason


def test_pairs_of_samples_are_not_interpolated():
    planned, settings = planner("Compares", loss="distances"), Settings(stage=0)
    assert planned.peaks(settings, 8, planned.given, 32) == highest(planner("Compares", size=32, loss="distances"))
    largest = planned.largest_batch(planned.fastest(FIXED, 8, 1e8), 8, 1e8)
    assert largest > 64 and max(highest(planner("Compares", size=largest, loss="distances")).values()) <= 1e8


@pytest.mark.parametrize("layer", ["stddev", "flat"])
def test_the_parts_of_a_split_batch_and_the_largest_batch_run(layer):
    planned, module, parts = planner(size=8, depth=2, layer=layer), planned_gans.Blocks(depth=0, layer=layer), set()
    room = 2 * max(highest(planned, ranks=1).values())
    while choice := planned.fastest(FIXED, 1, room := room * 0.9):
        for size in (8, planned.largest_batch(choice, 1, room)):
            for part in torch.randn(size, 12, 32).tensor_split(choice.keys["r1"].micro_batches):
                module.r1_loss(part)
                parts.add(len(part))
    assert min(parts) == 2


def test_a_cuda_graph_rules_out_stage_3():
    graphed, plain = (planner(name, size=2, width=1024, depth=1) for name in ("Graphed", "Blocks"))
    room = max(highest(plain, stage=3).values())
    assert plain.fastest(FIXED, 8, room).settings.stage == 3
    assert (choice := graphed.fastest(FIXED, 8, room)) is None or choice.settings.stage < 3


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(("layer", "tensors"), [("weight_norm", 1), ("recurrent", 5)])
def test_layers_that_hold_references_to_their_weights_are_counted(layer, tensors):
    with_it, without = (highest(planner(size=256, depth=1, layer=each))["discriminator"] for each in (layer, "none"))
    assert with_it - without >= tensors * 256 * 12 * 32 * 4


def test_a_training_step_has_the_peaks_of_the_same_schedule():
    scheduled = highest(planner(), stage=2)
    expected = {"optimizer_0": scheduled["discriminator"], "optimizer_1": scheduled["generator"]}
    assert highest(planner("Ordinary"), stage=2) == pytest.approx(expected, rel=0.01)


def test_a_shared_forward_is_recomputed_by_a_call_and_late_terms_count():
    planned = planner("Shares")
    peaks = highest(planned)
    assert peaks["generator"] > 1.3 * peaks["shared_forward"]  # The ramp's term has run.
    assert [survey.can_split for survey in planned.run.surveys.values()] == [False, False, True]
    choice = planned.fastest(FIXED, 8, peaks["shared_forward"])
    assert all(keys.everywhere for keys in choice.keys.values())
    assert all(pattern.startswith("generator.") for pattern in planned.run.loose_patterns())


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        *(
            ([text], "8x3x4")
            for text in ("8x3x4", "8X3X4", "8,3,4", "(8, 3, 4)", "[8,3,4]", "8 x 3 x 4", "8*3*4", "8 3 4")
        ),
        (["8x3:uint8,8:long"], ["8x3:uint8", "8:int64"]),
        (["(8,3),(8,):torch.int32"], ["8x3", "8:int32"]),
        (["8,3:bf16", "8:int"], ["8x3:bfloat16", "8:int64"]),
        (["image=8x3 mask=8:bool"], {"image": "8x3", "mask": "8:bool"}),
        (["x=8,3", "y=8"], {"x": "8x3", "y": "8"}),
        (["planned_gans:examples"], "5x12x32"),
        (["planned_gans:examples", "9"], "9x12x32"),
        ([], ["6x12x32", "6:int64"]),
        (["16"], ["16x12x32", "16:int64"]),
    ],
    ids=str,
)
def test_a_batch_may_be_written_in_many_ways(words, expected):
    def describe(shape, dtype):
        return f"{'x'.join(map(str, shape))}:{dtype}".replace("torch.", "").removesuffix(":float32")

    batch = read_batch(words, planned_gans.Loads())
    assert batch.resized(batch.size, describe) == expected


def test_the_modules_own_loader_is_used_if_it_works(capsys):
    assert "batch 6x12x32,6:int64" in plan(capsys, "Loads")
    text = plan(capsys, "LacksData", "--memory", "80GB")
    assert "Model state per GPU" in text and "no such folder" in text and "fits" not in text


def test_a_module_with_a_fixed_batch_size_is_planned_for_that_alone(capsys):
    text = plan(capsys, "FixedSize", "--batch", "8x12x32", "--memory", "2GB")
    assert "The fastest that fits" in text and "largest" not in text
    assert re.search(r"can't split or resize the batch.*torch.randn\(8, 12, 32\)", text)


def test_a_number_for_the_logs_is_made_up_and_named(capsys):
    assert re.search(
        r"1.0 was read at .*planned_gans.py, line \d+: `self.log\(", plan(capsys, "Logs", "--batch", "8x12x32")
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Branches", "--batch", "8x12x32"], r'Phase "generator" .*planned_gans.py, line \d+: `if real.sum\(\) > 0:`'),
        (
            ["Blocks", "--batch", "8x12x31"],
            r"line \d+: `return self.discriminator.*\n.*\nCheck that the batch, 8x12x31,",
        ),
        (["Blocks", "layer=attention", "--batch", "8x12x32"], "no second derivative.*\n.*the phase's `recompute`"),
        (["Gathers", "--batch", "8x12x32"], r"self.all_gather.*\n.*\nIf it needs a trainer"),
        (["Blocks", "--batch", "8"], "has no `train_dataloader`, so `--batch` needs the shapes"),
        (["LacksData", "--batch", "8"], "no such folder. Give `--batch` the shapes instead"),
        (["Blocks", "--batch", "0x3"], "Write 8x3x256x256"),
        (["Blocks", "--batch", "8x3:floaty"], "no dtype"),
        (["Blocks", "--batch", "a=8x3,8"], "a name of its own"),
        (["Blocks", "--batch", "x".join(["999999999"] * 3)], "a smaller shape"),
        (["Block", "width=4", "--batch", "8x4"], "has no losses"),
        (["Blocks", "--picture", "plan.png"], "needs a batch"),
    ],
)
def test_a_batch_that_cannot_run_names_the_fix(capsys, arguments, message):
    text = plan(capsys, *arguments)
    assert text.startswith("gan-zero: ") and re.search(message, text), text


def test_without_a_gpu_the_cpu_gets_the_rules_of_cuda():
    def saved(device):
        found = []
        x = torch.empty(2, 4, 64, 8, device=device, dtype=torch.bfloat16, requires_grad=True)
        before = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
        torch.set_autocast_enabled(device, True)
        torch.set_autocast_dtype(device, torch.bfloat16)
        try:
            with torch.autograd.graph.saved_tensors_hooks(lambda tensor: found.append(tensor.dtype), lambda _: None):
                results = F.dropout(x), F.group_norm(x, 2), F.layer_norm(x, [8]), x.softmax(1), x**2, x.exp(), x.sum(1)
        finally:
            torch.set_autocast_enabled(device, before[0])
            torch.set_autocast_dtype(device, before[1])
        return found, [result.dtype for result in results]

    with FakeTensorMode():
        with gpu_kernels(torch.device("cpu")):
            ours, x = saved("cpu"), torch.empty(2, 4, 64, 8, requires_grad=True)
            assert "Flash" in F.scaled_dot_product_attention(x, x, x, dropout_p=0.1).grad_fn.name()
        assert ours == saved("cuda") != saved("cpu")


def test_the_advice_after_an_error_follows_the_same_costs():
    names = [remedy.name for remedy in (*remedies.STAGES, remedies.OFFLOAD_OPTIMIZER, remedies.OFFLOAD_PARAMETERS)]
    planned, ladder = planner(depth=1), remedies.listed_settings(FIXED).values()
    ladder = [each for each in ladder if each.stage == 3 or not each.offload_optimizer]
    assert sorted(ladder, key=lambda each: planned._cost(each, 8)) == ladder
    for settings, name in zip(ladder, names[1:], strict=False):
        assert remedies.next_setting(settings, 8, shards=8, on_host=False, has_gpu=True).startswith(name)


@pytest.mark.gpu
def test_with_a_gpu_the_fake_tensors_are_on_it(ranks):
    def run():
        planned = planner(precision="bf16-mixed", on_gpu=True, layer="batch")
        return planned.run.device.type, highest(planned), planned.run.surveys["r1"].mixing.reason

    [(device, peaks, mixing)] = ranks(1, backend="nccl").run(run, timeout=120)
    [(_, without, _)] = ranks(1).run(run, timeout=120)
    assert device == "cuda" and "BatchNorm" in mixing and peaks == pytest.approx(without, rel=0.05)
