"""The sums of `accumulate`: what they send, what they take of memory, and their way through checkpoints."""

import sys
import warnings
from pathlib import Path

import memory_models
import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from lightning_support import PLAIN
from parity import assert_same, assert_same_weights, every_stage
from scheduled_gans import Module, Own, Tokenizer, Vocoder, fit, images

import gan_zero
from gan_zero.cli import main
from gan_zero.memory.estimate import Estimator
from gan_zero.memory.meta_model import build
from gan_zero.zero.settings import Settings

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

from zero.traffic import Traffic

STORED = Path(__file__).parents[1] / "checkpoint"


def weights(model):
    with gan_zero.gathered(model):
        return [param.detach().cpu().clone() for param in model.parameters()]


def check_exact_resume(path, kind, stage, *args, **options):
    """The run that it must equal never saves. Both phases of the tokenizer are in the middle of a sum after 4."""
    (straight := Own(kind, stage, *args, **options)).train_to(8)
    (first := Own(kind, stage, *args, **options)).train_to(4 if kind is Tokenizer else 3)
    first.zero.save(path)
    first.train_to(8)
    first.zero.close()
    (second := Own(kind, stage, *args, **options)).zero.load(path)
    second.train_to(8)
    for run in (first, second):
        assert_same(weights(run.model), weights(straight.model), rtol=0, atol=0)
    assert second.zero.optimizers["discriminator"].skipped_steps == (straight.gan.spoilt is not None)


@pytest.mark.parametrize(
    ("kind", "stage", "precision", "spoilt", "options"),
    [
        (Tokenizer, 0, "bf16-true", None, {}),
        (Tokenizer, 1, "16-true", 3, {}),
        (Vocoder, 2, "32-true", None, {"offload_optimizer": True, "async_save": True}),
        (Tokenizer, 3, "32-true", None, {}),
        *(
            pytest.param(Tokenizer, stage, precision, None, {}, marks=pytest.mark.slow)
            for stage in range(4)
            for precision in ("32-true", "bf16-true", "16-true", "16-mixed")
        ),
    ],
)
def test_a_save_in_the_middle_of_a_sum_resumes_bit_for_bit(ranks, tmp_path, kind, stage, precision, spoilt, options):
    ranks(2).run(check_exact_resume, tmp_path / "saved", kind, stage, precision, spoilt, **options)


def test_replicas_resume_their_own_sums_bit_for_bit(ranks, tmp_path):
    ranks(4).run(check_exact_resume, tmp_path / "saved", Tokenizer, 2, shard_size=2)


@pytest.mark.gpu
@pytest.mark.parametrize(("stage", "offload"), [(1, False), (2, True)])
def test_sums_on_a_device_or_offloaded_from_it_resume_bit_for_bit(ranks, tmp_path, stage, offload):
    options = {"device": "cuda", "offload_optimizer": offload}
    ranks.on("cuda", 2).run(check_exact_resume, tmp_path / "saved", Tokenizer, stage, timeout=180, **options)


def test_a_sum_moves_through_every_stage(ranks, tmp_path):
    def job():
        hand, _ = Tokenizer.by_hand(9)
        legs = [(0, {}, 1), (3, {}, 2), (1, {}, 4), (2, {"shard_size": 1}, 5), (2, {}, 7), (0, {}, 9)]
        for stage, options, end in legs:
            own = Own(Tokenizer, stage, **options)
            if end > 1:
                own.zero.load(tmp_path / "saved")
            own.train_to(end)
            own.zero.save(tmp_path / "saved")
        assert_same_weights(own.model, hand.model)

    ranks(2).run(job)


def sum_of_a_line(stage):
    """Weights of zero, whose gradient is the batch. So their one update is minus the mean of all batches."""
    line = torch.nn.Linear(3, 1, bias=False)
    torch.nn.init.zeros_(line.weight)
    zero = gan_zero.GANZero({"line": line}, {"line": torch.optim.SGD(line.parameters(), 1.0)}, stage=stage)
    schedule, losses = {"phases": [{"name": "line", "accumulate": 2}]}, {"line": lambda batch: line(batch).sum()}
    return zero, line, lambda *batch: zero.run(schedule, losses, torch.tensor(batch))


@pytest.mark.parametrize(("size", "stage"), [(1, 2), (2, 1), (2, 2), (4, 3), (4, 0)])
def test_stored_sums_resume_on_any_number_of_ranks(ranks, size, stage):
    """Each was saved by two ranks after one run of `sum_of_a_line`, on the batches (2, 4, 6) and (6, 12, 18)."""

    def job():
        for saved_at in (1, 2):
            zero, line, run = sum_of_a_line(stage)
            zero.load(STORED / f"format-1-sums-stage-{saved_at}")
            run(2.0, 2.0, 2.0)
            assert weights(line)[0].tolist() == [[-3, -5, -7]]

    ranks(size).run(job)


def test_only_a_save_in_the_middle_of_a_sum_has_one_and_a_load_replaces_it(ranks, tmp_path, capsys):
    def job():
        zero, line, run = sum_of_a_line(2)
        zero.save(tmp_path / "between")
        run(8.0, 8.0, 8.0)
        with warnings.catch_warnings(action="error"):
            zero.save(tmp_path / "within")
        zero.load(tmp_path / "between")
        for _ in range(2):
            run(1.0, 2.0, 3.0)
        assert weights(line)[0].tolist() == [[-1, -2, -3]]

    ranks(2).run(job)
    for name in ("between", "within"):
        assert main(["inspect", str(tmp_path / name)]) == 0
        assert ("accumulated gradients of line" in capsys.readouterr().out) == (name == "within")
        assert list(gan_zero.load_weights(tmp_path / name)) == ["line.weight"]


def test_a_sum_that_does_not_fit_the_model_is_dropped_with_a_warning(ranks):
    def job():
        other = torch.nn.Linear(3, 1)
        zero = gan_zero.GANZero({"other": other}, {"line": torch.optim.SGD(other.parameters())})
        with pytest.warns(UserWarning) as caught:
            zero.load(STORED / "format-1-sums-stage-1", strict=False)
        assert any("the model has no line.weight" in str(each.message) for each in caught)

    ranks(1).run(job)


class SaveAfterFour(pl.Callback):
    def __init__(self, path):
        self.path = path

    def on_train_batch_end(self, trainer, module, *args):
        if trainer.global_step == 4:
            trainer.save_checkpoint(self.path)


@pytest.mark.parametrize(("first", "second"), [(1, 1), (PLAIN, PLAIN), (PLAIN, 3), (2, PLAIN)])
def test_lightning_resumes_a_sum_under_its_own_strategies_and_ours(ranks, tmp_path, first, second):
    def job():
        data, path = images(4), tmp_path / "during.ckpt"
        fit(straight := Module(Tokenizer), first, data, max_epochs=2)
        stopped = fit(Module(Tokenizer), first, data, callbacks=[SaveAfterFour(path)])
        stopped.save_checkpoint(tmp_path / "after.ckpt")
        if (first, second) == (2, PLAIN):
            if dist.get_rank() == 0:
                assert main(["export", str(tmp_path / "after.ckpt"), str(tmp_path / "exported.ckpt"), "--quiet"]) == 0
            dist.barrier()
            paths = ["exported.ckpt"]
        else:
            paths = ["after.ckpt", "during.ckpt"][: 2 if first == second == 1 else 1]
        for name in paths:
            fit(resumed := Module(Tokenizer), second, data, tmp_path / name, max_epochs=2)
            assert len(resumed.history) == 4
            assert_same(weights(resumed), weights(straight), **({"rtol": 0, "atol": 0} if first == second else {}))

    ranks(2).run(job)


@pytest.mark.parametrize(("size", "stage", "shard_size"), [(2, 0, None), (2, 1, None), (4, 2, 2), (4, 3, 2)])
def test_gradients_are_reduced_or_cross_nodes_once_for_each_update(ranks, size, stage, shard_size):
    def sent(own, end):
        with Traffic() as traffic:
            own.train_to(end)
        pairs = ((0, 1), (2, 3)) if shard_size else ()
        return sum(each.bytes * count for each, count in traffic.collectives.items() if each.ranks not in pairs)

    def job():
        counts = {}
        for accumulate in (1, 3):
            own = Own(Tokenizer, stage, shard_size=shard_size)
            own.schedule = {"phases": [own.schedule["phases"][-1] | {"accumulate": accumulate}]}
            own.train_to(3)
            counts[accumulate] = [sent(own, end) for end in (4, 5, 6)]
        assert counts[3] == [0, 0, counts[1][2]] and counts[1][2] > 0

    ranks(size).run(job)


@pytest.mark.parametrize("stage", [0, 2])
def test_hooks_see_the_whole_sum_and_it_survives_a_new_optimizer(ranks, stage):
    def job():
        (zero, line, run), seen = sum_of_a_line(stage), []
        run(*[(2.0, 4.0, 6.0), (6.0, 12.0, 18.0)][dist.get_rank()])
        line.extra = torch.nn.Parameter(torch.zeros(5))
        zero.optimizers["line"] = optimizer = torch.optim.SGD(line.parameters(), 2.0)
        optimizer.register_step_pre_hook(lambda *_: seen.append(line.weight.grad.clone().tolist()))
        run(2.0, 2.0, 2.0)
        assert seen == [[[3, 5, 7]]] and line.weight.tolist() == [[-6, -10, -14]]

    ranks(2).run(job)


@every_stage
def test_a_batch_that_one_rank_skips_restarts_the_sum_on_all(ranks, stage):
    def job():
        zero, line, run = sum_of_a_line(stage)
        for _ in range(2):  # In a sum's first run, and then in its last.
            with gan_zero.skip_on_error(line, RuntimeError) as attempt:
                run(*[9.0] * (3 - dist.get_rank()))
            assert attempt.skipped
            run(9.0, 9.0, 9.0)
        run(1.0, 3.0, 5.0)
        assert zero.iteration == 3
        assert weights(line)[0].tolist() == [[-5, -6, -7]]

    ranks(2).run(job)


@every_stage
def test_an_error_in_a_forward_leaves_the_sum_alone(ranks, stage):
    def job():
        _, line, run = sum_of_a_line(stage)
        run(2.0, 4.0, 6.0)
        with pytest.raises(RuntimeError, match=r"size|shape"):
            run(1.0)
        run(0.0, 0.0, 0.0)
        assert weights(line)[0].tolist() == [[-1, -2, -3]]

    ranks(2).run(job)


@pytest.mark.parametrize(
    ("stage", "precision", "keys"),
    [
        (2, "32-true", {"accumulate": 3}),
        (0, "bf16-true", {"accumulate": 3}),
        (1, "32-true", {"accumulate": 2}),
        (0, "32-true", {}),
    ],
)
def test_the_plan_and_the_memory_report_count_the_gradients_that_wait(ranks, stage, precision, keys):
    schedule = {"phases": [{"name": "discriminator", **keys}, {"name": "generator", **keys}], "simultaneous": not keys}

    def job():
        class Measure(pl.Callback):
            def on_train_end(self, trainer, module):
                self.report = gan_zero.memory_report(module)

        module, measure = memory_models.Scheduled(schedule=schedule), Measure()
        memory_models.fit(module, steps=3, precision=precision, callbacks=[measure], stage=stage)
        return measure.report

    report, settings = ranks(2).run(job)[0], Settings(stage=stage, precision=precision)
    ordinary, planned = (
        Estimator(*build("memory_models:Scheduled", given)).estimate(settings, 2)["device"]["gradients"]
        for given in ({}, {"schedule": schedule})
    )
    assert planned == pytest.approx(max(report.bytes(kind="gradients")), rel=0.05)
    assert planned > 1.2 * ordinary
