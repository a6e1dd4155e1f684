"""`GANZeroModule` against the same alternation written out in plain torch."""

import math
import warnings

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning_support import PLAIN, Scheduled, loader, r1, trainer
from parity import STAGES, assert_same, assert_same_optimizer, assert_same_weights, build, every_stage, train
from plain_torch import Plain, adam, alternate, batches, d_loss, g_loss, two_optimizers, update
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import lr_scheduler

import gan_zero

every_strategy = pytest.mark.parametrize("stage", [*STAGES, PLAIN])
some_strategies = pytest.mark.parametrize("stage", [1, 3, PLAIN])


def check(stage, module, loop, optimizers=two_optimizers, count=5, epochs=1, autocast=None, **options):
    """`loop` gets the iteration, counted across epochs."""
    plain_model, plain_optimizers = build(optimizers=optimizers)
    plain = Plain(plain_model, plain_optimizers, autocast)
    for index, batch in enumerate(batches(count) * epochs):
        loop(plain, plain_model, index, *batch)
    run = trainer(stage, max_epochs=epochs, **options)
    run.fit(module := module(), loader(batches(count)))
    assert run.global_step == count * epochs
    assert_same_weights(module, plain_model)
    for optimizer, plain_optimizer in zip(run.optimizers, plain_optimizers.values(), strict=True):
        assert_same_optimizer(optimizer, plain_optimizer)
    return run


@every_strategy
@pytest.mark.parametrize("size", [1, 2, 3])
def test_with_no_schedule_players_run_last_to_first(ranks, size, stage):
    ranks(size).run(lambda: bool(check(stage, Scheduled, alternate)))


@some_strategies
def test_the_setup_hook_may_replace_the_schedule(ranks, stage):
    class Late(Scheduled):
        def setup(self, stage):
            self.schedule = None

    ranks(2).run(lambda: bool(check(stage, lambda: Late({"phases": [{"name": "generator", "every": 2}]}), alternate)))


@every_strategy
def test_bf16_mixed(ranks, stage):
    ranks(2).run(lambda: bool(check(stage, Scheduled, alternate, autocast=torch.bfloat16, precision="bf16-mixed")))


@every_strategy
def test_every_key_of_a_schedule(ranks, stage):
    schedule = {
        "phases": [
            {"name": "discriminator", "repeat": 2, "micro_batches": 4, "stop": 7},
            {"name": "r1", "player": "discriminator", "every": 3, "offset": [0, 2], "weight": 5},
            {"name": "generator", "every": 2, "offset": 1, "start": 2},
            {"name": "discriminator", "every": 4},
        ],
        "players": {"generator": {"clip_value": 0.01}, "discriminator": {"clip_norm": 0.3}},
    }

    def loop(run, model, index, real, z):
        losses = [lambda: d_loss(model, real, model.generator(z))] * 2 * (index < 7)
        losses += [lambda: 5 * r1(model, real)] * (index % 3 != 1)
        losses += [None] * (index % 2 == 1 and index >= 2)
        losses += [lambda: d_loss(model, real, model.generator(z))] * (index % 4 == 0)
        for loss in losses:
            with run.phase("discriminator" if loss else "generator") as optimizer:
                run.backward(loss() if loss else g_loss(model, model.generator(z)))
                clip_grad_norm_(model.discriminator.parameters(), 0.3) if loss else clip_grad_value_(
                    model.generator.parameters(), 0.01
                )
                optimizer.step()

    ranks(2).run(lambda: bool(check(stage, lambda: Scheduled(schedule), loop, epochs=2)))


@every_strategy
def test_lazy_regularisation_on_top_of_schedulers(ranks, stage):
    def optimizers(model):
        return {name: adam(network.parameters()) for name, network in model.named_children()}

    class Lazy(Scheduled):
        def configure_optimizers(self):
            opt_g, opt_d = optimizers(self).values()
            cosine = {"scheduler": lr_scheduler.CosineAnnealingLR(opt_d, 8, eta_min=0.004), "interval": "step"}
            return {"optimizer": opt_g, "lr_scheduler": lr_scheduler.ExponentialLR(opt_g, 0.5)}, {
                "optimizer": opt_d,
                "lr_scheduler": cosine,
            }

    def loop(run, model, index, real, z):
        def rate(step):
            return 0.004 + 0.006 * (1 + math.cos(math.pi * step / 8)) / 2

        c = 4 / 5
        run.optimizers["discriminator"].param_groups[0].update(lr=rate(index) * c, betas=(0.5**c, 0.99**c))
        run.optimizers["generator"].param_groups[0]["lr"] = 0.01 * 0.5 ** (index // 3)
        alternate(run, model, index, real, z)
        if index % 4 == 0:
            update(run, "discriminator", lambda: 4 * r1(model, real))
        run.optimizers["discriminator"].param_groups[0].update(lr=pytest.approx(rate(index + 1)), betas=(0.5, 0.99))
        run.optimizers["generator"].param_groups[0]["lr"] = 0.01 * 0.5 ** ((index + 1) // 3)

    lazy = {"name": "r1", "player": "discriminator", "every": 4, "lazy": True}
    schedule = {"phases": [{"name": "discriminator"}, {"name": "generator"}, lazy]}
    ranks(2).run(lambda: bool(check(stage, lambda: Lazy(schedule), loop, optimizers, count=3, epochs=2)))


@every_strategy
def test_a_penalty_on_the_wrong_player_is_warned_of_once(ranks, stage):
    def run():
        phases = [{"name": "discriminator"}, {"name": "generator"}, {"name": "r1", "player": "generator"}]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            check(stage, lambda: Scheduled({"phases": phases}), alternate)
        return [str(warning.message) for warning in caught if "trained nothing" in str(warning.message)]

    for (message,) in ranks(2).run(run):
        assert message.startswith('`r1_loss` gave no parameter of "generator" a gradient')


def test_a_plateau_scheduler_sees_the_same_metric_on_all_ranks(ranks):
    class Plateau(Scheduled):
        def configure_optimizers(self):
            opt_g, opt_d = super().configure_optimizers()
            return [opt_g, opt_d], [
                {"scheduler": lr_scheduler.ReduceLROnPlateau(opt_g, patience=0), "monitor": "score"}
            ]

        def generator_loss(self, batch):
            self.log("score", self.current_epoch * (-1.0, 3.0)[self.global_rank])
            return super().generator_loss(batch)

    def job():
        (run := trainer(2, max_epochs=3)).fit(Plateau(), loader(batches(1)))
        return run.optimizers[0].param_groups[0]["lr"]

    assert ranks(2).run(job) == pytest.approx([1e-4, 1e-4])


@every_strategy
def test_yielded_and_skipped_losses(ranks, stage):
    class Pieces(Scheduled):
        def discriminator_loss(self, batch):
            yield F.softplus(self.discriminator(self.generator(batch[1]))).mean()
            yield F.softplus(-self.discriminator(batch[0])).mean()

        def generator_loss(self, batch):
            loss = super().generator_loss(batch)
            return loss if self.global_step % 2 else None

    def loop(run, model, index, real, z):
        run.last = d_loss(model, real, model.generator(z))
        update(run, "discriminator", lambda: d_loss(model, real, model.generator(z)))
        if index % 2:
            update(run, "generator", lambda: g_loss(model, model.generator(z)))
        losses.append(run.last.detach())

    def job():
        logged = check(stage, Pieces, loop).callback_metrics
        assert {name for name in logged if name.startswith("loss/")} == {"loss/generator", "loss/discriminator"}
        assert_same(logged["loss/discriminator"], losses[-1])

    losses = []
    ranks(2).run(job)


@every_stage
def test_ranks_that_disagree_about_none_stop_with_the_cause(ranks, stage):
    class Divided(Scheduled):
        def generator_loss(self, batch):
            return super().generator_loss(batch) if self.global_rank else None

    def job():
        with pytest.raises(gan_zero.CollectiveError, match="`generator_loss` gave None, which it must on all ranks"):
            trainer(stage).fit(Divided(), loader(batches()))

    ranks(2).run(job)


@some_strategies
def test_only_the_player_is_trainable_and_frozen_stays_frozen(ranks, stage):
    class Watching(Scheduled):
        def generator_loss(self, batch):
            self.seen = [name for name, p in self.named_parameters() if p.requires_grad]
            return super().generator_loss(batch)

    def job():
        module = Watching()
        module.generator[:4].requires_grad_(False)
        module.gain = torch.nn.Parameter(torch.ones(()))
        before = [p.requires_grad for p in module.parameters()]
        trainer(stage, max_steps=2).fit(module, loader(batches()))
        assert module.seen == ["generator.4.weight", "generator.4.bias"]
        assert [p.requires_grad for p in module.parameters()] == before
        assert module.global_step == 2

    ranks(2).run(job)


class Vocoder(Scheduled):
    def shared_forward(self, batch):
        return {"real": batch[0], "fake": self.generator(batch[1])}

    def discriminator_loss(self, batch):
        assert not batch["fake"].requires_grad
        return d_loss(self, batch["real"], batch["fake"])

    def generator_loss(self, batch):
        yield g_loss(self, batch["fake"])
        yield F.l1_loss(batch["fake"], batch["real"])


@every_strategy
def test_shared_forward(ranks, stage):
    def loop(run, model, index, real, z):
        fake = model.generator(z)
        update(run, "discriminator", lambda: d_loss(model, real, fake))
        update(run, "generator", lambda: g_loss(model, fake) + F.l1_loss(fake, real))

    ranks(2).run(lambda: bool(check(stage, Vocoder, loop)))


@pytest.mark.parametrize("key", ["repeat", "micro_batches"])
def test_a_shared_graph_cant_be_used_twice(ranks, key):
    def job():
        module = Vocoder({"phases": [{"name": "discriminator", key: 2}, {"name": "generator", key: 2}]})
        with pytest.raises(gan_zero.ScheduleError, match=f'(?s)phase "generator" gets a graph.*Remove `{key}`'):
            trainer(2).fit(module, loader(batches()))
        assert_same_weights(module, build()[0], rtol=0, atol=0)

    ranks(1).run(job)


class Poisoned(Scheduled):
    """One element of one gradient, on the last rank."""

    bad_steps = (1, 2)
    fused = False

    def configure_optimizers(self):
        return adam(self.generator.parameters(), fused=self.fused), two_optimizers(self)["discriminator"]

    def generator_loss(self, batch):
        return super().generator_loss(batch) + poison(self, self.global_step in self.bad_steps)


def poison(model, now):
    return model.generator[0].bias[0] * (math.nan if now and dist.get_rank() == dist.get_world_size() - 1 else 0.0)


@every_strategy
@pytest.mark.parametrize(("rule", "fused"), [("skip", False), ("skip", True), ("zero", False)])
def test_nonfinite_gradients(ranks, stage, rule, fused):
    def module():
        made = Poisoned(
            {
                "phases": [{"name": "discriminator"}, {"name": "generator"}],
                "players": {"generator": {"nonfinite": rule}},
            }
        )
        made.fused = fused
        return made

    def optimizers(model):
        return two_optimizers(model) | {"generator": adam(model.generator.parameters(), fused=fused)}

    def loop(run, model, index, real, z):
        update(run, "discriminator", lambda: d_loss(model, real, model.generator(z)))
        with run.phase("generator") as optimizer:
            run.backward(g_loss(model, model.generator(z)) + poison(model, index in (1, 2)))
            model.generator[0].bias.grad.nan_to_num_(0.0)
            if rule == "zero" or index not in (1, 2):
                optimizer.step()

    def job():
        run = check(stage, module, loop, optimizers)
        assert stage == PLAIN or [o.skipped_steps for o in run.optimizers] == [2 * (rule == "skip"), 0]

    ranks(2).run(job)


@some_strategies
@pytest.mark.parametrize(("rule", "message"), [("error", "are not finite"), ("skip", "50 updates in a row")])
def test_nonfinite_gradients_can_stop_training(ranks, stage, rule, message):
    def job():
        module = Poisoned({"phases": [{"name": "generator"}], "players": {"generator": {"nonfinite": rule}}})
        module.bad_steps, module.fused = range(100), stage == 1
        with pytest.raises(FloatingPointError, match=f'"generator".* {message}'):
            trainer(stage).fit(module, loader(batches(60)))
        assert_same_weights(module, build()[0], rtol=0, atol=0)

    ranks(2).run(job)


@every_stage
def test_fp16_gives_each_player_its_own_scale(ranks, stage):
    class Penalised(Scheduled):
        def discriminator_loss(self, batch):
            real = batch[0].clone().requires_grad_()
            (slope,) = self.grad(self.discriminator(real), real)
            return 8 * (super().discriminator_loss(batch) + slope.square().sum(1).mean())

    def loop(run, model, index, real, z):
        def critic_loss(scaler):
            x = real.clone().requires_grad_()
            scores = model.discriminator(x)
            with torch.autocast("cpu", enabled=False):
                (slope,) = torch.autograd.grad(scaler.scale(scores.float().sum()), x, create_graph=True)
            return 8 * (d_loss(model, real, model.generator(z)) + (slope / scaler.get_scale()).square().sum(1).mean())

        for player, loss in (
            ("discriminator", critic_loss),
            ("generator", lambda _: g_loss(model, model.generator(z))),
        ):
            scaler = scalers.setdefault(player, torch.amp.GradScaler("cpu", growth_interval=2))
            with run.phase(player) as optimizer:
                run.backward(scaler.scale(loss(scaler).float()))
            scaler.step(optimizer)
            scaler.update()

    def job():
        plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", growth_interval=2))
        check(stage, Penalised, loop, count=7, autocast=torch.float16, plugins=[plugin])
        assert scalers["generator"].get_scale() != scalers["discriminator"].get_scale()

    scalers = {}
    ranks(2).run(job)


@every_stage
def test_hooks_see_the_true_gradients(ranks, stage):
    class Logging(Scheduled):
        def on_before_optimizer_step(self, optimizer):
            seen.append(next(p.grad.clone() for p in self.parameters() if p.grad is not None))

    def loop(run, model, index, real, z):
        alternate(run, model, index, real, z)
        expected.extend(network[0].weight.grad.clone() for network in (model.discriminator, model.generator))

    def job():
        check(stage, Logging, loop, count=2)
        assert_same(seen, expected)

    seen, expected = [], []
    ranks(2).run(job)


class Swapped(Scheduled):
    def configure_optimizers(self):
        return super().configure_optimizers()[::-1]


class Three(Scheduled):
    players = ("generator", "discriminator", "r1")


class Unreduced(Scheduled):
    def discriminator_loss(self, batch):
        return self.discriminator(batch[0])


@pytest.mark.parametrize("stage", [2, PLAIN])
@pytest.mark.parametrize(
    ("module", "error", "message"),
    [
        (lambda: Scheduled({"phases": [{"name": "r1"}]}), gan_zero.ScheduleError, 'phase "r1" has no player'),
        (lambda: Scheduled({"phases": [{"name": "r2", "player": "generator"}]}), gan_zero.ScheduleError, "r2_loss"),
        (Swapped, ValueError, "Return the optimizers in the order generator, discriminator"),
        (Three, ValueError, "returned 2 optimizer"),
        (Unreduced, TypeError, r"`discriminator_loss` gave a tensor of shape \(6, 1\)"),
        (
            lambda: Scheduled({"phases": [{"name": "discriminator", "player": "generator"}]}),
            RuntimeError,
            'parameter of "generator"',
        ),
    ],
)
def test_mistakes_are_refused_before_any_update(ranks, stage, module, error, message):
    def job():
        with pytest.raises(error, match=message):
            trainer(stage).fit(made := module(), loader(batches()))
        assert_same_weights(made, build()[0], rtol=0, atol=0)

    ranks(1).run(job)


@every_strategy
@pytest.mark.parametrize(
    ("options", "decay"),
    [
        ({"decay": 0.7}, lambda index: 0.7),
        ({"half_life": 3, "ramp_up": 1.0}, lambda index: 0.5 ** (1 / min(3, index + 1e-9))),
        ({"decay": 0.7, "start": 3}, lambda index: 0.7 * (index >= 3)),
    ],
)
def test_ema(ranks, stage, options, decay):
    def job():
        plain_model, optimizers = build()
        average = build()[0].generator

        def loop(run, model, index, real, z):
            alternate(run, model, index, real, z)
            for slow, fast in zip(average.parameters(), model.generator.parameters(), strict=True):
                slow.data = decay(index) * slow.data + (1 - decay(index)) * fast.data

        train(Plain(plain_model, optimizers), plain_model, loop, count=6)
        module = Scheduled()
        ema, z = gan_zero.EMA(module.generator, **options), batches()[0][1]

        class Sampling(pl.Callback):
            def on_train_batch_end(self, *_):
                with ema.applied():
                    self.sample = module.generator(z) if dist.get_rank() == 0 else average(z)

        trainer(stage, callbacks=[ema, sampling := Sampling()]).fit(module, loader(batches(6)))
        assert_same(sampling.sample, average(z))
        with ema.applied():
            assert_same_weights(module.generator, average)
        assert_same_weights(module, plain_model)
        return sum(t.numel() for t in ema._average.tensors.values()) / sum(p.numel() for p in average.parameters())

    shares = ranks(2).run(job)
    if stage == 3:  # Each tensor is cut at a multiple of eight elements.
        counts = [p.numel() for p in build()[0].generator.parameters()]
        first = sum(math.ceil(count / 16) * 8 for count in counts) / sum(counts)
        assert shares == pytest.approx([first, 1 - first])
    else:
        assert shares == pytest.approx([1, 1] if stage == PLAIN else [0.5, 0.5], abs=0.05)


@pytest.mark.parametrize("stage", [0, 1])
def test_a_loss_method_sees_true_gradients_between_its_yields(ranks, stage):
    class Looking(Scheduled):
        def generator_loss(self, batch):
            yield super().generator_loss(batch)
            self.seen = self.generator[0].weight.grad.clone()

    def job():
        modules = Looking(), Looking()
        for strategy, module in zip((stage, PLAIN), modules, strict=True):
            trainer(strategy).fit(module, loader(batches(1)))
        assert_same(modules[0].seen, modules[1].seen)

    ranks(2).run(job)
