import contextlib
import dataclasses
import gc
import io
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from live_memory import live_bytes
from memory_models import FEATURES, Manual, Scheduled, fit, networks
from stage3_meters import sizes
from torch import nn

import gan_zero
from gan_zero import GANZero, memory_report
from gan_zero.memory import peaks
from gan_zero.memory.allocator import allocated_bytes

pytestmark = [pytest.mark.heap, pytest.mark.slow]

PLAYERS = ("generator", "discriminator")
needs_heap_counts = pytest.mark.skipif(not allocated_bytes(torch.device("cpu"))[0], reason="needs glibc 2.33")


def build(device="cpu", width=96, **options):
    model = nn.ModuleDict(zip(PLAYERS, networks(width), strict=True)).to(device)
    return model, GANZero(model, {name: torch.optim.Adam(model[name].parameters()) for name in PLAYERS}, **options)


def train(model, zero, iterations=2, rows=(4, 4)):
    weight = model.generator[0].weight
    for _ in range(iterations):
        for name, count in zip(PLAYERS, rows, strict=True):
            with zero.phase(name) as optimizer:
                zero.backward(model[name](weight.new_ones(count, FEATURES)).mean())
                optimizer.step()


def trained_report(**options):
    """Stage 3 gathers nothing ahead here, as those weights would come on top of a rank's share."""
    model, zero = build(deepspeed_config=sizes(prefetch_bucket_size=0, max_reuse_distance=0), **options)
    train(model, zero)
    return memory_report(model)


def elements(player):
    return sum(param.numel() for param in networks()[PLAYERS.index(player)].parameters())


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize(("precision", "size", "master"), [("32-true", 4, 0), ("bf16-true", 2, 4)])
def test_bytes_are_those_of_the_zero_paper(ranks, stage, precision, size, master):
    first, second = ranks(2).run(trained_report, stage=stage, precision=precision)
    assert first == second
    for player in PLAYERS:
        per_element = {
            "weights": size / 2 if stage == 3 else size,
            "gradients": 4 / 2 if stage >= 2 else size + master * (stage == 0),  # With its fp32 sum.
            "optimizer": (8 + master) / (2 if stage else 1),
        }
        for kind, count in per_element.items():
            assert first.bytes(player=player, kind=kind) == pytest.approx([count * elements(player)] * 2, rel=0.01)
    assert first.bytes(player="generator", kind="buffers") == [2 * 96 * size + 8] * 2
    assert first.bytes(kind="gradients") == first.bytes(player="generator", kind="gradients")
    assert first.bytes(place="host") == [0, 0]


def test_offloaded_state_is_on_the_host(ranks):
    report = ranks(2).run(trained_report, stage=3, offload_optimizer=True, offload_parameters=True)[0]
    assert report.bytes() == report.bytes(kind="buffers")
    half = sum(map(elements, PLAYERS)) / 2
    assert report.bytes(kind="weights", place="host") == pytest.approx([4 * half] * 2, rel=0.01)
    assert report.bytes(kind="optimizer", place="host") == pytest.approx([12 * half] * 2, rel=0.01)
    assert "host (offloaded)" in str(report)


def reported_and_found(options):
    gc.freeze()  # What earlier tests left is then out of sight, and quick to pass over.
    try:
        model, zero = build(**options)
        train(model, zero)
        report = memory_report(model)
        lasting = [
            report.bytes(place=place)[dist.get_rank()] - report.bytes(place=place, kind="gradients")[dist.get_rank()]
            for place in ("device", "host")
        ]
        return sum(lasting), live_bytes()
    finally:
        gc.unfreeze()


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
@pytest.mark.parametrize(
    "options",
    [
        *({"stage": stage} for stage in range(4)),
        {"stage": 2, "offload_optimizer": True},
        {"stage": 3, "offload_parameters": True},
        {"stage": 3, "offload_optimizer": True, "offload_parameters": True},
    ],
    ids=str,
)
def test_report_adds_up_to_every_tensor_in_the_process(ranks, options, precision):
    for reported, found in ranks(2).run(reported_and_found, {**options, "precision": precision}):
        assert reported == pytest.approx(found, rel=0.01)


def test_gathered_weights_and_pending_gradients_are_seen(ranks):
    def reports():
        model, zero = build(stage=3)
        before = memory_report(model)
        with gan_zero.gathered(model.generator):
            inside = memory_report(model.generator)
        batch = torch.ones(4, FEATURES)
        zero.backward(model.discriminator(model.generator(batch)).mean())
        return before, inside, memory_report(model)

    before, inside, pending = ranks(2).run(reports)[0]
    assert inside.bytes()[0] - before.bytes()[0] == pytest.approx(4 * elements("generator"), rel=0.01)
    assert pending.bytes(kind="gradients")[0] == pytest.approx(2 * sum(map(elements, PLAYERS)), rel=0.01)
    assert "Not stepped yet, so more is to come: generator, discriminator." in str(before)


@needs_heap_counts
def test_each_phase_has_its_own_peak(ranks):
    def run():
        # We read the whole heap, where the matrix library keeps the buffers of the largest product so far.
        train(*build(stage=2), rows=(4, 20_000))
        gc.collect()
        model, zero = build(stage=2)
        train(model, zero, rows=(4, 4))
        small = memory_report(model).peaks
        train(model, zero, rows=(4, 20_000))
        return small, memory_report(model).peaks

    small, large = ranks(2).run(run)[0]
    activation = 20_000 * 192 * 4  # Tanh's backward holds its output, the gradient that comes, and the one it makes.
    assert 2.9 * activation < large["discriminator"][0] - small["discriminator"][0] < 3.5 * activation
    assert abs(large["generator"][0] - small["generator"][0]) < 0.2 * activation


@needs_heap_counts
def test_manual_loops_have_peaks_by_player(ranks):
    class Lopsided(Manual):
        def loss(self, player, batch):
            return super().loss(player, batch.repeat(5000, 1) if player == "discriminator" else batch)

    def run():
        fit(module := Lopsided(), steps=3)
        return memory_report(module).peaks

    found = ranks(2).run(run)[0]
    assert found["discriminator"][0] - found["generator"][0] > 2.5 * 20_000 * 192 * 4


def test_allocator_record_counts_only_for_the_phase_that_set_it(ranks):
    def run():
        gauge = {"now": 100, "record": 5000}
        with mock.patch.object(peaks, "allocated_bytes", lambda device: (gauge["now"], gauge["record"])):
            model, zero = build()
            for name, now, record in [("generator", 300, 9000), ("discriminator", 700, 9000)]:
                with zero.phase(name) as optimizer:
                    gauge.update(now=now, record=record)
                    zero.backward(model[name](torch.ones(4, FEATURES)).mean())
                    gauge.update(now=100)
                    optimizer.step()
            return memory_report(model).peaks

    assert ranks(2).run(run)[0] == {"generator": [9000, 9000], "discriminator": [700, 700]}


@pytest.mark.parametrize("kind", [Scheduled, Manual])
def test_later_iterations_take_no_readings(ranks, kind):
    def readings(steps):
        with mock.patch.object(peaks, "allocated_bytes", wraps=allocated_bytes) as gauge:
            fit(kind(), steps=steps)
        return gauge.call_count

    assert ranks(2).run(readings, 4)[0] == ranks(2).run(readings, 9)[0] > 0


@needs_heap_counts
def test_a_deep_backward_takes_few_readings_and_still_finds_its_peak(ranks):
    large = 2**24

    def run(depth, elements):
        model = nn.Linear(1, 1)
        zero = GANZero(model, {"only": torch.optim.SGD(model.parameters())})
        with (
            mock.patch.object(peaks, "allocated_bytes", wraps=allocated_bytes) as gauge,
            zero.phase("only") as optimizer,
        ):
            value = model(torch.ones(1))
            for index in range(depth):
                # The backward of `neg` makes a whole gradient, and the very next node frees it.
                value = value.expand(elements if index == 101 else 1).neg().sum(0, keepdim=True)
            zero.backward(value.sum())
            optimizer.step()
        return gauge.call_count, memory_report(model).peaks["only"][0]

    run_on = ranks(1).run
    (shallow, _), (_, without), (deep, peak) = (run_on(run, *each)[0] for each in [(200, 1), (2000, 1), (2000, large)])
    assert deep <= shallow + 3 < 30
    assert peak - without == pytest.approx(4 * large, rel=0.1)


def printed(kind=Scheduled, schedule=None, **options):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        fit(kind(schedule=schedule) if schedule else kind(), **options)
    return output.getvalue()


@pytest.mark.parametrize(("kind", "steps"), [(Scheduled, 1), (Scheduled, 4), (Manual, 4)])
def test_rank_zero_prints_it_once_with_optimizer_state(ranks, kind, steps):
    first, second = ranks(2).run(printed, kind, steps=steps, summary=True)
    assert first.count("Memory on 2 ranks: stage 2") == 1
    assert first.count(" optimizer ") == 2
    assert "Memory" not in second


@pytest.mark.parametrize(
    ("kind", "start", "batch"), [(Manual, None, 1), (Scheduled, 0, 1), (Scheduled, 3, 4), (Scheduled, 1000, 16)]
)
def test_it_prints_as_soon_as_every_player_has_stepped(ranks, kind, start, batch):
    def run():
        class Marks(pl.Callback):
            def on_train_batch_end(self, *_):
                print("<end of batch>")

        phases = [{"name": "generator"}, {"name": "discriminator", "start": start}]
        schedule = None if start is None else {"phases": phases}
        return printed(kind, schedule, steps=18 if start else 6, summary=True, callbacks=[Marks()])

    before, after = ranks(2).run(run)[0].split("Memory on 2 ranks")
    assert before.count("<end of batch>") == batch
    assert "<end of batch>" in after


@pytest.mark.parametrize(("start", "waits"), [(3, True), (1000, False)])
def test_printing_waits_a_little_for_a_late_player(ranks, start, waits):
    schedule = {"phases": [{"name": "generator"}, {"name": "discriminator", "start": start}]}
    text = ranks(2).run(printed, schedule=schedule, steps=20, summary=True)[0]
    assert text.count(" optimizer ") == 1 + waits
    assert ("more is to come: discriminator" in text) != waits


def test_no_model_summary_means_no_report(ranks):
    assert "Memory" not in ranks(2).run(printed, summary=False)[0]


def test_calling_it_on_one_rank_names_the_other(ranks):
    def run():
        model, _zero = build(collective_timeout=0.5)
        try:
            return None if dist.get_rank() else memory_report(model)
        except gan_zero.CollectiveError as error:
            return str(error)

    assert "Rank 1 did not reach gan_zero.memory_report(module)" in ranks(2).run(run)[0]


def test_misuse_names_the_fix(ranks):
    with pytest.raises(ValueError, match="gan-zero plan"):
        memory_report(nn.Linear(1, 1))
    with pytest.raises(TypeError, match="module that is being trained"):
        memory_report("model")
    with pytest.raises(ValueError, match=r"no player 'critic'. Use one of: generator, discriminator"):
        ranks(2).run(trained_report)[0].bytes(player="critic")


def test_table_and_picture_stay_readable_with_64_ranks(ranks, tmp_path):
    from matplotlib.image import imread

    from gan_zero.memory.picture import draw

    small, large = (ranks(2).run(trained_report, width=width)[0] for width in (96, 128))
    report = dataclasses.replace(small, _ranks=small._ranks[:1] * 37 + large._ranks[:1] + small._ranks[:1] * 26)
    lines = str(report).splitlines()
    assert len(lines) < 25 and max(map(len, lines)) <= 80
    assert next(line for line in lines if "model state" in line).split()[-3] == "37"

    bars = draw(report).axes[0].containers
    assert {len(bar) for bar in bars} == {64}
    assert max(bar[37].get_y() + bar[37].get_height() for bar in bars) == large.bytes()[0]
    report.save(tmp_path / "memory.png")
    assert imread(tmp_path / "memory.png").std() > 0.1


@pytest.mark.gpu
def test_gpu_peaks_match_the_allocator_and_leave_its_record_alone(ranks):
    def run():
        torch.empty(2**30, dtype=torch.uint8, device="cuda")
        record = torch.cuda.max_memory_allocated()
        model, zero = build("cuda", stage=2, offload_optimizer=True)
        train(model, zero, rows=(4, 100_000))
        report, kept = memory_report(model), torch.cuda.max_memory_allocated() == record
        torch.cuda.reset_peak_memory_stats()
        train(model, zero, rows=(4, 100_000))
        return report, kept, torch.cuda.max_memory_allocated()

    report, kept, exact = ranks(1, backend="nccl").run(run, timeout=120)[0]
    assert kept
    assert report.peaks["discriminator"][0] == pytest.approx(exact, rel=0.1)
    assert report.bytes(kind="optimizer") == [0]
    assert report.bytes(kind="optimizer", place="host")[0] == pytest.approx(12 * sum(map(elements, PLAYERS)), rel=0.01)
