"""Ordinary Lightning modules under `GANZeroStrategy`, against the same modules under DDP."""

import copy
import gc
import weakref

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from lightning_support import Manual, Scheduled, add_networks, against_ddp, loader, trainer
from parity import assert_same, assert_same_weights, build, every_stage, train
from plain_torch import LATENT, WIDTH, Plain, adam, alternate, batches, d_loss, g_loss, mlp
from torch import nn

import gan_zero


@every_stage
@pytest.mark.parametrize("size", [1, 2])
def test_fit_validate_test_predict_and_fit_again(ranks, size, stage):
    def script(run, module):
        data = loader(batches(3))
        results = [run.validate(module, data, verbose=False)]
        run.fit(module, data, data)
        results += [
            run.validate(module, data, verbose=False),
            run.test(module, data, verbose=False),
            run.predict(module, data),
        ]
        run.fit_loop.max_epochs = 2
        run.fit(module, data, data)
        assert run.global_step == 12
        return results

    ranks(size).run(against_ddp, stage, Manual, script, lambda: {"num_sanity_val_steps": 1})


@every_stage
def test_the_engine_is_released_and_the_model_can_be_freed(ranks, stage):
    def job():
        class Spy(pl.Callback):
            def on_train_start(self, trainer, module):
                engines.append(weakref.ref(trainer.strategy.zero.engine))

        engines = []
        run, module = trainer(stage), Scheduled()
        run.callbacks += [Spy(), gan_zero.EMA("generator", decay=0.5)]
        run.fit(module, loader(batches(2)))
        gc.collect()
        assert engines[0]() is None
        weight = weakref.ref(module.generator[0].weight)
        del run, module
        gc.collect()
        assert weight() is None

    ranks(2).run(job)


class OneAdam(pl.LightningModule):
    """The usual workaround: one optimizer, a group for each network, and `requires_grad` toggled."""

    def __init__(self):
        super().__init__()
        add_networks(self)
        self.generator.insert(1, nn.BatchNorm1d(13))
        self.register_buffer("seen", torch.zeros(()))

    def configure_optimizers(self):
        optimizer = adam([{"params": network.parameters()} for network in self.children()])
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9), "interval": "step"}]

    def training_step(self, batch, index):
        real, z = batch
        self.generator.requires_grad_(index % 3 == 0)
        self.discriminator.requires_grad_(index % 3 != 0)
        loss = d_loss(self, real - self.seen, self.generator(z)) if index % 3 else g_loss(self, self.generator(z))
        self.seen.lerp_(real.mean(), 0.5)  # DDP replaces it by rank 0's before each step.
        return loss


@every_stage
def test_automatic_optimization(ranks, stage):
    ranks(2).run(against_ddp, stage, OneAdam, options=lambda: {"gradient_clip_val": 0.1})


class Regression(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.network = mlp(LATENT, 12, WIDTH)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

    def training_step(self, batch):
        return (self.network(batch[1]) - batch[0]).square().mean()


@every_stage
@pytest.mark.parametrize("precision", ["32-true", "64-true", "16-mixed"])
def test_automatic_optimization_with_accumulation(ranks, stage, precision):
    def options():
        scaled = {"plugins": [pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**20))]}
        return {"accumulate_grad_batches": 2, "max_epochs": 2} | (
            scaled if precision == "16-mixed" else {"precision": precision}
        )

    ranks(2).run(against_ddp, stage, Regression, options=options)


@every_stage
def test_bf16_true_has_half_weights_and_sharded_masters(ranks, stage):
    def job():
        (run := trainer(stage, precision="bf16-true")).fit(module := Scheduled(), loader(batches()))
        model, optimizers = build()
        zero = gan_zero.GANZero(model, optimizers, stage=stage, precision="bf16-true")
        train(
            zero, model, lambda run, model, index, real, z: alternate(run, model, index, real.bfloat16(), z.bfloat16())
        )
        assert_same(dict(gan_zero.full_state_dict(module)), dict(gan_zero.full_state_dict(model)), rtol=0, atol=0)
        assert {p.dtype for p in module.parameters()} == {torch.bfloat16}
        assert {state["exp_avg"].dtype for state in run.optimizers[0].state.values()} == {torch.float32}

    ranks(2).run(job)


class Deferred(Scheduled):
    def __init__(self):
        gan_zero.GANZeroModule.__init__(self)

    def configure_model(self):
        if not hasattr(self, "generator"):
            add_networks(self)
            self.sharded = [hasattr(p, "ds_tensor") for p in self.parameters()]


@every_stage
def test_configure_model(ranks, stage):
    def job():
        plain_model, optimizers = build()
        train(Plain(plain_model, optimizers), plain_model)
        trainer(stage).fit(module := Deferred(), loader(batches()))
        assert_same_weights(module, plain_model)
        assert module.sharded == [stage == 3] * 10 + [False] * 2  # The last layer is still being built.

    ranks(2).run(job)


@every_stage
def test_summary_and_learning_rate_monitor(ranks, stage, tmp_path):
    class Summary(pl.Callback):
        def on_train_start(self, trainer, module):
            summary = pl.utilities.model_summary.ModelSummary(module)
            self.sizes = summary.param_nums, summary.trainable_parameters, summary.in_sizes

    def job():
        module, monitor, summary = Scheduled(), pl.callbacks.LearningRateMonitor("step"), Summary()
        module.example_input_array, module.forward = torch.ones(2, LATENT), module.generator.__call__
        sizes = [sum(p.numel() for p in network.parameters()) for network in module.children()]
        options = {"logger": pl.loggers.CSVLogger(tmp_path), "log_every_n_steps": 1, "enable_model_summary": True}
        trainer(stage, callbacks=[monitor, summary], **options).fit(module, loader(batches(2)))
        assert summary.sizes == (sizes, sum(sizes), [[2, LATENT], "?"])
        assert monitor.lrs == {"lr-Adam/generator": [0.01] * 2, "lr-SGD/discriminator": [0.05] * 2}

    ranks(2).run(job)


def test_players_without_names_are_numbered(ranks):
    def job():
        (run := trainer("gan_zero_stage_1")).fit(Manual(), loader(batches(1)))
        return list(run.strategy.zero.optimizers)

    assert ranks(1).run(job) == [["optimizer_0", "optimizer_1"]]


def test_stochastic_weight_averaging(ranks):
    def options():
        return {"max_epochs": 3, "callbacks": [pl.callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=2)]}

    def job():
        against_ddp(2, Regression, options=options)
        with pytest.raises(ValueError, match=r"Use `gan_zero\.EMA`"):
            trainer(3, **options()).fit(Regression(), loader(batches()))

    ranks(2).run(job)


def test_the_other_namespace(ranks):
    def job():
        import lightning.pytorch as unified

        from gan_zero import lightning as names

        model = Scheduled

        class UnifiedScheduled(names.GANZeroModule):
            def __init__(self):
                super().__init__()
                add_networks(self)

            configure_optimizers = model.configure_optimizers
            generator_loss, discriminator_loss = model.generator_loss, model.discriminator_loss

        plain_model, optimizers = build()
        train(Plain(plain_model, optimizers), plain_model)
        module = UnifiedScheduled()
        trainer("gan_zero_stage_3", unified, callbacks=[names.EMA("generator", decay=0.5)]).fit(
            module, loader(batches())
        )
        assert_same_weights(module, plain_model)
        assert dir(names) == dir(gan_zero)
        with pytest.raises(ValueError, match=r"import it from `gan_zero\.lightning`"):
            trainer(2, unified)

    ranks(2).run(job)


def test_a_module_can_be_copied_after_fit(ranks):
    def job():
        trainer(3).fit(module := Scheduled(), loader(batches(1)))
        twin = copy.deepcopy(module)
        assert_same_weights(module, twin, rtol=0, atol=0)
        return twin.generator(batches()[0][1]).shape if dist.get_rank() == 0 else None

    assert ranks(2).run(job) == [(6, WIDTH), None]


def test_buffers_are_not_broadcast_while_gradients_accumulate(ranks):
    class Centred(Regression):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(WIDTH))

        def training_step(self, batch):
            return super().training_step((batch[0] - self.centre.lerp_(batch[0].mean(0), 0.5), batch[1]))

    ranks(2).run(against_ddp, 1, Centred, options=lambda: {"accumulate_grad_batches": 2})
