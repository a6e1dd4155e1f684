"""`accumulate`, `simultaneous`, several players, `terms` and `probability`, against loops written by hand."""

import pytest
import pytorch_lightning as pl
import torch
from counted_graphs import counted_graphs
from lightning_support import PLAIN
from parity import assert_same, assert_same_optimizer, assert_same_weights, every_stage
from scheduled_gans import PLAYERS, Module, Own, Separate, Tokenizer, Vocoder, fit, images
from test_compiled_phases import counted_backend


def check_own_loop(kind, stage, precision="32-true", spoilt=None, device="cpu", **options):
    hand, expected = kind.by_hand(8, precision, spoilt, device)
    own = Own(kind, stage, precision, spoilt, device, **options)
    assert_same(own.train_to(8), expected)
    assert_same_weights(own.model, hand.model)
    for name in PLAYERS:
        assert_same_optimizer(own.zero.optimizers[name], hand.optimizers[name])
    assert {name: own.zero.optimizers[name].skipped_steps for name in PLAYERS} == hand.skipped
    assert hand.skipped == {"generator": 0, "encoder": 0, "discriminator": int(spoilt is not None)}
    own.zero.close()


@every_stage
@pytest.mark.parametrize("kind", [Tokenizer, Vocoder, Separate])
def test_zero_run_equals_the_loop_written_by_hand(ranks, kind, stage):
    ranks(2).run(check_own_loop, kind, stage)


@pytest.mark.parametrize(("kind", "stage"), [(Tokenizer, 3), (Vocoder, 1), (Tokenizer, PLAIN), (Vocoder, PLAIN)])
def test_lightning_equals_the_loop_written_by_hand_and_logs_each_term(ranks, kind, stage):
    def job():
        hand, expected = kind.by_hand(8)
        fit(module := Module(kind), stage, images(8))
        assert_same(module.history, expected)
        assert_same_weights(module, hand.model)

    ranks(2).run(job)


QUICK = [(0, "16-true"), (1, "bf16-true"), (2, "16-mixed"), (3, "bf16-mixed")]
PRECISIONS = [
    pytest.param(stage, precision, marks=() if (stage, precision) in QUICK else pytest.mark.slow)
    for precision in ("16-true", "bf16-true", "16-mixed", "bf16-mixed", "64-true")
    for stage in range(4)
]


@pytest.mark.parametrize(("stage", "precision"), PRECISIONS)
def test_one_ranks_overflow_in_the_middle_of_a_sum_skips_that_update_alone(ranks, stage, precision):
    ranks(2).run(check_own_loop, Tokenizer, stage, precision, spoilt=3)
    ranks(2).run(check_own_loop, Vocoder, stage, precision, spoilt=2)


@pytest.mark.parametrize("kind", [Tokenizer, Vocoder])
def test_lightnings_own_scaler_may_change_its_scale_while_gradients_wait(ranks, kind):
    def job():
        hand, _ = kind.by_hand(8, "16-mixed", spoilt=2)
        scaler = torch.amp.GradScaler("cpu")
        plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        fit(module := Module(kind, spoilt=2), PLAIN, images(8), plugins=[plugin])
        assert scaler.get_scale() == 2**15
        assert_same_weights(module, hand.model)

    ranks(2).run(job)


@pytest.mark.parametrize("stage", [1, 3])
def test_compiled_phases_sum_and_ramp_without_compiling_again(ranks, stage):
    def job():
        with counted_backend() as graphs:
            check_own_loop(Separate, stage, keys={"compile": True})
        return len(graphs)

    assert ranks(2).run(job) == [2, 2]


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
def test_compiled_simultaneous_phases_share_a_graph(ranks, stage):
    class Compiled(Vocoder):
        def r1(self, batch):  # No penalty, which can't be compiled.
            return self.model.discriminator(batch[0]).square().mean()

    def job():
        with counted_backend():
            check_own_loop(Compiled, stage, keys={"compile": True})

    ranks(2).run(job, timeout=120)


@pytest.mark.parametrize("kind", [Tokenizer, Vocoder])
def test_a_shared_graph_is_backpropagated_only_as_far_as_a_phases_players(ranks, kind):
    def job():
        own, calls = Own(kind, 2), []
        own.model.generator.register_forward_hook(lambda *args: args[2].register_hook(calls.append) and None)
        own.schedule["phases"][-1]["accumulate"] = 1
        own.train_to(2)
        assert len(calls) == 2 * (3 if kind is Tokenizer else 1)  # The adaptive weight takes two more.

    ranks(1).run(job)


@pytest.mark.gpu
@pytest.mark.parametrize("stage", [0, 2])
def test_a_replayed_graph_adds_to_the_sum_and_follows_the_ramp(ranks, stage):
    def job():
        with counted_graphs() as replays:
            check_own_loop(Separate, stage, device="cuda", keys={"cuda_graph": True})
        return replays

    assert ranks.on("cuda", 2).run(job) == [[6, 6]] * 2
