"""The metrics that are logged of each player, and the warning of skipped updates."""

import math
import warnings

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from lightning_support import PLAIN, Manual, Scheduled, loader, trainer
from parity import assert_same, both, build, every_stage, shard
from plain_torch import Plain, adam, batches, d_loss, g_loss, sgd, two_optimizers
from processes import EMULATED

PLAYERS = "discriminator", "generator"
CLIPPED = {"phases": [{"name": name} for name in PLAYERS], "players": {name: {"clip_norm": 0.01} for name in PLAYERS}}


def losses_of(model):
    return {
        "discriminator": lambda batch: d_loss(model, batch[0], model.generator(batch[1])),
        "generator": lambda batch: g_loss(model, model.generator(batch[1])),
    }


def plain_norms(clip, count=3):
    """Each iteration's norms before clipping, in plain torch."""
    model, optimizers = build()
    plain, found = Plain(model, optimizers), []
    for batch in batches(count):
        found.append({})
        for player, loss in losses_of(model).items():
            with plain.phase(player) as optimizer:
                plain.backward(loss(batch))
                params = list(getattr(model, player).parameters())
                found[-1][f"grad_norm/{player}"] = torch.nn.utils.get_total_norm([param.grad for param in params])
                found[-1][f"skipped/{player}"] = torch.tensor(0.0)
                clip(params)
                optimizer.step()
    return found


class Logger(pl.loggers.Logger):
    name, version = "test", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_hyperparams(self, *args, **kwargs):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append(metrics)


def logged(stage, module, count=3, **options):
    """What the callbacks see after each batch, losses aside. Rank 0's logger must get the same."""
    seen, logger = [], Logger()
    keep = pl.callbacks.LambdaCallback(on_train_batch_end=lambda run, *_: seen.append(dict(run.callback_metrics)))
    trainer(stage, callbacks=[keep], logger=logger, log_every_n_steps=1, **options).fit(module, loader(batches(count)))
    for row, metrics in zip(logger.rows, seen, strict=dist.get_rank() == 0):
        assert_same({name: torch.tensor(row[name]) for name in metrics}, metrics, rtol=0, atol=0, equal_nan=True)
    return [{name: value for name, value in each.items() if not name.startswith("loss/")} for each in seen]


@every_stage
def test_lightning_and_zero_run_give_the_norms_before_clipping(ranks, stage):
    def job():
        expected = plain_norms(lambda params: torch.nn.utils.clip_grad_norm_(params, 0.01))
        assert_same(logged(stage, Scheduled(CLIPPED)), expected)
        zero, model = shard(stage)
        assert zero.metrics == {}
        for batch, norms in zip(batches(3), expected, strict=True):
            assert tuple(zero.run(CLIPPED, losses_of(model), batch)) == PLAYERS
            assert_same({name: value for name, value in zero.metrics.items() if not name.startswith("loss/")}, norms)
        zero.close()

    ranks(2).run(job)


def test_under_lightnings_own_strategies_the_same_is_logged(ranks):
    def job():
        expected = plain_norms(lambda params: torch.nn.utils.clip_grad_norm_(params, 0.01))
        assert_same(logged(PLAIN, Scheduled(CLIPPED)), expected)

    ranks(2).run(job)


@pytest.mark.parametrize("schedule", [CLIPPED, None])
def test_lightnings_own_scaler_warns_of_no_search_and_a_fused_optimizer_gets_true_norms(ranks, schedule):
    class Overflowing(Scheduled):
        def configure_optimizers(self):
            return [sgd(net.parameters(), fused=self.fused) for net in (self.generator, self.discriminator)]

        def discriminator_loss(self, batch):
            return super().discriminator_loss(batch) * (math.inf if self.global_step == 1 else 1)

    def job():
        found, weights = [], []
        for fused in (False, True):
            module = Overflowing(schedule)
            module.fused = fused
            plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 64))
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "Skipped")
                found.append(logged(PLAIN, module, plugins=[plugin])[-1])
            weights.append(module.state_dict())
        assert (found[0]["skipped/discriminator"], found[0]["loss_scale/generator"]) == (1, 32)
        assert_same(*found)
        assert_same(*weights)

    ranks(1).run(job)


@pytest.mark.parametrize("stage", [0, 2])
def test_the_norm_precedes_the_users_own_clipping_of_some_parameters(ranks, stage):
    def job():
        def clip(params):
            torch.nn.utils.clip_grad_norm_(params[:2], 0.001, math.inf)
            torch.nn.utils.clip_grad_value_(params[1:4], 0.001)

        expected = plain_norms(clip)
        zero, model = shard(stage)
        for batch, norms in zip(batches(3), expected, strict=True):
            for player, loss in losses_of(model).items():
                params = list(getattr(model, player).parameters())
                with zero.phase(player) as optimizer:  # These gradients are dropped, and so is their norm.
                    zero.backward(100 * loss(batch))
                    optimizer.clip_grad_norm_(1)
                with zero.phase(player) as optimizer:
                    zero.backward(loss(batch))
                    optimizer.clip_grad_norm_(0.001, math.inf, parameters=params[:2])
                    optimizer.clip_grad_value_(0.001, parameters=params[1:4])
                    optimizer.step()
            assert_same(zero.metrics, norms)
        zero.close()

    ranks(2).run(job)


def test_a_module_of_the_users_is_logged_too_and_keeps_names_that_it_logs_itself(ranks):
    class Own(Manual):
        players = "generator", "discriminator"

        def training_step(self, batch):
            self.log("skipped/generator", 7.0, prog_bar=True)
            super().training_step(batch)
            self.log("skipped/discriminator", 8.0, reduce_fx="max")

    class Automatic(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(4))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

        def training_step(self, batch):
            return 3 * self.weight.sum()

    def job():
        (found,), (expected,) = logged(2, Own(), 1), plain_norms(lambda params: None, 1)
        assert_same(found["grad_norm/discriminator"], expected["grad_norm/discriminator"])
        assert (found["skipped/generator"], found["skipped/discriminator"]) == (7, 8)
        found = logged(2, Automatic(), 2, gradient_clip_val=0.1, max_epochs=2)
        assert found == [{"grad_norm/optimizer_0": 6, "skipped/optimizer_0": 0}] * 4

    ranks(2).run(job)


def skip_updates(is_bad, count, **options):
    """Returns the warnings, and the metrics after each iteration. Rank 1's gradients are NaN in the bad ones."""
    zero, model = shard(2, **options)
    losses, found = losses_of(model), []
    healthy = losses["discriminator"]

    def faulty(batch):
        loss = healthy(batch)
        loss.register_hook(lambda grad: grad * (math.nan if is_bad(zero.iteration) and dist.get_rank() else 1))
        return loss

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for batch in batches(count):
            zero.run(
                CLIPPED, losses | {"discriminator": faulty}, [each.to(next(model.parameters()).dtype) for each in batch]
            )
            found.append({name: value.item() for name, value in zero.metrics.items()})
    zero.close()
    return [str(each.message) for each in caught if "not finite" in str(each.message)], found


@pytest.mark.parametrize("optimizers", [two_optimizers, both(lambda params: adam(params, fused=True))])
def test_the_first_skipped_update_warns_and_so_do_more(ranks, optimizers):
    (said, found), (others, _) = ranks(2).run(skip_updates, lambda index: index % 2, 9, optimizers=optimizers)
    assert [each["skipped/discriminator"] for each in found] == [0, 1, 1, 2, 2, 3, 3, 4, 4]
    assert [math.isnan(each["grad_norm/discriminator"]) for each in found[:3]] == [False, True, False]
    assert found[-1]["skipped/generator"] == 0 and "loss_scale/generator" not in found[-1]
    starts = ['Skipped an update of "discriminator"', 'Skipped 4 of the last 8 updates of "discriminator"']
    assert [text.split(",")[0] for text in said] == starts and others == []


@pytest.mark.parametrize(
    ("fp16", "scales", "warnings"),
    [
        ({"initial_scale_power": 8, "hysteresis": 1}, [128, 64, 32, 32], 0),
        ({"initial_scale_power": 2, "hysteresis": 1, "min_loss_scale": 0.01}, [2, 1, 0.5, 0.5], 1),
        ({"loss_scale": 128}, [128] * 4, 1),
    ],
)
def test_fp16_warns_only_of_skips_that_no_smaller_scale_would_avoid(ranks, fp16, scales, warnings):
    options = {"deepspeed_config": {"fp16": {"enabled": True, **fp16}}}
    said, found = ranks(2).run(skip_updates, lambda index: index < 3, 4, **options)[0]
    assert [each["loss_scale/discriminator"] for each in found] == scales
    assert found[-1]["loss_scale/generator"] == fp16.get("loss_scale", 2 ** fp16.get("initial_scale_power", 0))
    assert (found[-1]["skipped/discriminator"], len(said)) == (3, warnings)


def test_lightning_logs_a_scale_that_fp16_cannot_hold(ranks):
    class Faint(Scheduled):
        def generator_loss(self, batch):
            return super().generator_loss(batch).float() * 1e-3

    (found,) = ranks(1).run(lambda: logged(2, Faint(), 1, precision="16-true"))[0]
    assert (found["loss_scale/generator"], found["skipped/generator"]) == (2**16, 0)


@pytest.mark.gpu
@pytest.mark.skipif(not EMULATED, reason="reads the emulator's counters")
def test_logging_does_not_wait_for_the_device(ranks):
    class Fused(Manual):
        def configure_optimizers(self):
            optimizers = [adam(net.parameters(), fused=True) for net in (self.generator, self.discriminator)]
            return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8) for optimizer in optimizers]

    def job():
        from cuda_emulator import counters

        syncs, module = [], Fused()
        count = lambda *_: syncs.append(counters().host_syncs)  # noqa: E731
        watch = pl.callbacks.LambdaCallback(on_train_batch_start=count, on_train_batch_end=count)
        (run := trainer(2, accelerator="cuda", callbacks=[watch])).fit(module, loader(batches(4)))
        assert syncs[-2] == syncs[-1] and run.callback_metrics["grad_norm/optimizer_0"] > 0

    ranks.on("cuda", 2).run(job, timeout=120)
