"""`cuda_graph: true`."""

import random

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from counted_graphs import counted_graphs
from fast_path_gans import HALVES, R1, D, G, Toy, assert_same, batches, fit, fit_plainly, without_statistics
from torch import nn
from torch.utils.checkpoint import checkpoint

from gan_zero import EMA, ScheduleError

pytestmark = pytest.mark.gpu


@pytest.fixture
def alone(ranks):
    return ranks.on("cuda", 1)


def replays_of_run_like_eager(cls, phases, data, callbacks=list, **options):
    """Checks the weights, the buffers, every logged value and the random state."""
    results = []
    with counted_graphs() as replays:
        for graphed in (False, True):
            result = fit(cls(phases, cuda_graph=graphed), data, device="cuda", callbacks=callbacks(), **options)
            results.append((*result, torch.rand(3, device="cuda")))
    assert_same(results[1], results[0])
    return replays


@pytest.mark.parametrize("stage", [0, 1, 2, "ddp_find_unused_parameters_true"])
def test_two_ranks_train_like_plain_torch(ranks, stage):
    def check():
        data, phases = batches([8] * 8), [HALVES | {"micro_batches": 2}, R1, G | {"repeat": 2}]
        with counted_graphs() as replays:
            state, _ = fit(Toy(phases, cuda_graph=True), data, stage=stage, device="cuda")
        assert replays == [6, 12, 2]
        assert_same(without_statistics(state), without_statistics(fit_plainly(Toy(phases), data, device="cuda")))

    ranks.on("cuda", 2).run(check)


@pytest.mark.parametrize("stage", [0, 1, 2, "ddp_find_unused_parameters_true"])
def test_two_gpus_train_like_eager(ranks, stage):
    def check():
        assert replays_of_run_like_eager(Toy, [D, R1, G], batches([8] * 8), stage=stage) == [6, 6, 2]

    ranks(2, backend="nccl").run(check)


@pytest.mark.parametrize(
    ("stage", "precision"), [(0, "32-true"), (1, "bf16-mixed"), (1, "bf16-true"), (2, "64-true"), ("auto", "32-true")]
)
def test_replays_give_the_weights_buffers_logs_and_draws_of_eager(alone, stage, precision):
    def check():
        data = batches([8] * 8)
        assert replays_of_run_like_eager(Toy, [D, R1, G], data, stage=stage, precision=precision) == [6, 6, 2]

    alone.run(check)


def test_graph_follows_the_loss_scale(alone):
    def check():
        scaler = torch.amp.GradScaler("cuda", init_scale=2.0**17, growth_interval=4)
        results = []
        with counted_graphs() as replays:
            for graphed in (False, True):
                plugin = pl.plugins.MixedPrecision("16-mixed", "cuda", scaler)
                module = Toy([D, R1 | {"every": 1}, G], cuda_graph=graphed)
                results.append(fit(module, batches([8] * 24), plugins=[plugin], device="cuda"))
        assert module.trainer.optimizers[0].skipped_steps > 0
        assert len(replays) > 3
        # An overflowed penalty is logged as NaN, eagerly too.
        assert_same(results[1][0], results[0][0])
        torch.testing.assert_close(results[1][1], results[0][1], rtol=1e-5, atol=1e-6, equal_nan=True)

    alone.run(check)


def test_short_batch_runs_eagerly_and_a_lasting_shape_is_captured(alone):
    def check():
        data = batches([5, 8, 8, 8, 8, 5, 8, 8, 4, 4, 4, 4])
        assert replays_of_run_like_eager(Toy, [D | {"repeat": 3}], data) == [12, 6]

    alone.run(check)


def test_only_the_ranks_with_another_shape_run_eagerly(ranks):
    def check():
        data = batches([8, 8, 8, 8 - torch.distributed.get_rank(), 8])
        return replays_of_run_like_eager(Toy, [D, G], data)

    assert ranks.on("cuda", 2).run(check) == [[3, 3], [2, 2]]


CHANGES = {
    "learning rate": (lambda m: m.trainer.optimizers[0].param_groups[0].update(lr=0.3), [7]),
    "buffer in place": (lambda m: m.noise.fill_(2.0), [7]),
    "buffer replaced": (lambda m: setattr(m, "noise", m.noise + 2), [2, 3]),
    "frozen": (lambda m: m.generator[0].requires_grad_(False), [2, 3]),
    "thawed": (lambda m: m.generator[3].bias.requires_grad_(True), [2, 3]),
    "eval": (lambda m: m.generator.eval(), [2, 3]),
    "data replaced": (lambda m: setattr(m.discriminator[0].weight, "data", m.discriminator[0].weight.data * 2), [2, 3]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changes_between_iterations_take_effect(alone, change):
    class Changing(Toy):
        def on_train_batch_start(self, batch, index):
            if index == 0:
                self.generator[3].bias.requires_grad_(False)
            if index == 4:
                CHANGES[change][0](self)

    def check():
        assert replays_of_run_like_eager(Changing, [G], batches([8] * 9)) == CHANGES[change][1]

    alone.run(check)


def test_current_epoch_stays_current(alone):
    class Annealed(Toy):
        def generator_loss(self, real):
            return super().generator_loss(real) / (1 + self.current_epoch)

    def check():
        assert replays_of_run_like_eager(Annealed, [G], batches([8] * 5), max_epochs=2) == [2, 3]

    alone.run(check)


def test_average_applied_between_replays_and_resume(alone, tmp_path):
    class Sampling(pl.Callback):
        def __init__(self, ema):
            self.ema = ema

        def on_train_batch_end(self, trainer, module, *args):
            with self.ema.applied():
                module.log("average", module.generator[0].weight.sum())

        def on_train_epoch_end(self, trainer, module):
            trainer.save_checkpoint(tmp_path / str(trainer.current_epoch))

    def callbacks():
        return [ema := EMA("generator", decay=0.5), Sampling(ema)]

    def check():
        data, phases = batches([8] * 5), [D, G]
        assert replays_of_run_like_eager(Toy, phases, data, callbacks, max_epochs=2) == [8, 8]
        with counted_graphs() as replays:
            whole, resumed = (
                fit(Toy(phases, cuda_graph=True), data, device="cuda", callbacks=callbacks(), max_epochs=2, ckpt_path=p)
                for p in (None, tmp_path / "0")
            )
        assert replays == [8, 8, 3, 3]
        torch.testing.assert_close(resumed[0], whole[0], rtol=0, atol=0)

    alone.run(check)


def test_hooks_see_each_gradient_once_and_may_keep_it(alone):
    class Watched(Toy):
        def on_train_start(self):
            self.kept = []
            self.discriminator[0].weight.register_hook(lambda gradient: gradient * 3)

        def on_after_backward(self):
            if self.discriminator[0].weight.requires_grad:
                self.kept.append(self.discriminator[0].weight.grad)

        def on_train_batch_end(self, *args):
            self.log("kept", torch.stack(self.kept).sum())

    def check():
        assert replays_of_run_like_eager(Watched, [D, G], batches([8] * 6), stage="auto") == [4, 4]

    alone.run(check)


def test_norm_hooks_ties_checkpointing_and_edits_of_the_batch(alone):
    class Awkward(Toy):
        def __init__(self, *args, **keys):
            super().__init__(*args, **keys)
            first, second = nn.Linear(8, 8), nn.Linear(8, 8)
            second.weight = first.weight
            self.discriminator.insert(1, nn.Sequential(first, nn.Tanh(), second, nn.Dropout(0.2)))
            nn.utils.weight_norm(self.discriminator[0])
            nn.utils.spectral_norm(self.generator[3])
            self.listed = [first.bias]

        def discriminator_loss(self, real):
            hidden = self.discriminator[:2](real.mul_(0.5)) + self.listed[0]
            logits = checkpoint(self.discriminator[2:], hidden, use_reentrant=True, preserve_rng_state=False)
            return F.softplus(-logits).mean()

    def check():
        class Fresh(list):
            def __getitem__(self, index):
                return super().__getitem__(index).clone()

        assert replays_of_run_like_eager(Awkward, [D, G], Fresh(batches([8] * 6))) == [4, 4]

    alone.run(check)


def test_compiled_phase_is_captured_without_compiling_again(alone):
    def check():
        from test_compiled_phases import counted_backend

        data = batches([8] * 5)
        with counted_backend() as graphs, counted_graphs() as replays:
            result = fit(Toy([D, G], compile=True, cuda_graph=True), data, device="cuda")
        assert (len(graphs), replays) == (2, [3, 3])
        assert_same(result, fit(Toy([D, G]), data, device="cuda"))

    alone.run(check)


def test_batch_that_keeps_changing_runs_eagerly_with_a_warning(alone):
    class Named(Toy):
        def discriminator_loss(self, batch):
            return super().discriminator_loss(batch["images"]) * batch["weight"]

    def check():
        data = [{"images": images, "weight": 1 / (1 + index)} for index, images in enumerate(batches([8] * 22))]
        with pytest.warns(UserWarning, match=r""""discriminator" keeps running eagerly, because batch\['weight'\]"""):
            assert replays_of_run_like_eager(Named, [D], data) == []

    alone.run(check)


FAULTS = {
    "its capture failed": lambda module, loss: loss * loss.item(),
    "it reads `self.global_step`": lambda module, loss: loss * module.global_step,
    "it draws from Python's `random`": lambda module, loss: loss * random.random(),
    "it assigns to `self.noise`": lambda module, loss: setattr(module, "noise", loss.detach()) or loss,
    "it assigns to `self.n`": lambda module, loss: setattr(module, "n", getattr(module, "n", 0) + 1) or loss,
    'it logs "rate"': lambda module, loss: module.log("rate", 0.5) or loss,
    "it gave None": lambda module, loss: None,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_phase_that_cannot_be_captured_is_named(alone, fault):
    class Faulty(Toy):
        def generator_loss(self, real):
            return FAULTS[fault](self, super().generator_loss(real))

    def check():
        module = Faulty([D, G], cuda_graph=True)
        params = list(module.parameters())
        with counted_graphs(), pytest.raises(ScheduleError, match=f'"generator" can.t be a CUDA graph: {fault}'):
            fit(module, batches([8] * 4), device="cuda")
        assert all(a is b and a.requires_grad for a, b in zip(module.parameters(), params, strict=True))

    # A failed capture may leave CUDA's generator unusable.
    alone.run(check, disposable=fault == "its capture failed")


def test_graphs_share_one_pool(ranks):
    class Hungry(Toy):
        def discriminator_loss(self, real):
            return super().discriminator_loss(real) + torch.zeros(2**26, device=real.device).sum()

        def generator_loss(self, real):
            return super().generator_loss(real) + torch.zeros(2**26, device=real.device).sum()

        def on_train_end(self):
            segments = [segment for segment in torch.cuda.memory_snapshot() if segment["segment_pool_id"] != (0, 0)]
            assert 2**28 <= sum(segment["total_size"] for segment in segments) < 2**29

    ranks(1, backend="nccl").run(lambda: fit(Hungry([D, G], cuda_graph=True), batches([8] * 4), device="cuda") and None)


def test_recapturing_one_graph_leaves_the_other_intact(alone):
    class Annealed(Toy):
        def generator_loss(self, real):
            return super().generator_loss(real) / (1 + self.current_epoch)

    def check():
        assert replays_of_run_like_eager(Annealed, [D, G], batches([8] * 5), max_epochs=3) == [13, 2, 3, 3]

    alone.run(check)


class Recurrent(Toy):
    def __init__(self, *args, **keys):
        super().__init__(*args, **keys)
        self.discriminator.append(nn.RNN(1, 3))
        bias = self.discriminator[0].bias
        self.shifted = lambda x: x + bias.sum()

    def discriminator_loss(self, real):
        return self.discriminator(real)[0].square().mean()

    def closure_loss(self, real):
        return F.softplus(self.discriminator[:3](self.shifted(real))).mean()


@pytest.mark.parametrize(
    ("phase", "stage"),
    [("discriminator", 1), ("discriminator", 2), ("discriminator", "ddp_find_unused_parameters_true"), ("closure", 2)],
)
def test_parameters_that_a_loss_reaches_past_their_module(ranks, phase, stage):
    def check():
        phases = [{"name": phase, "player": "discriminator"}]
        assert replays_of_run_like_eager(Recurrent, phases, batches([8] * 5), stage=stage) == [3]

    ranks.on("cuda", 2).run(check)
