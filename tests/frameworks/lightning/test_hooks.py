"""Every hook of Lightning's, and its callbacks that reach into the weights or the optimizers, against DDP."""

import inspect

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from lightning_support import PLAIN, Manual, Scheduled, against_ddp, loader, trainer
from parity import assert_same_weights, every_stage
from plain_torch import LATENT, WIDTH, adam, batches, mlp, sgd
from pytorch_lightning import callbacks
from pytorch_lightning.core import hooks
from pytorch_lightning.tuner import Tuner

OVERRIDABLE = ["backward", "optimizer_step", "optimizer_zero_grad", "lr_scheduler_step", "configure_callbacks"]
OVERRIDABLE += ["configure_gradient_clipping", "toggle_optimizer", "untoggle_optimizer", "train", "zero_grad"]


class Automatic(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.backbone, self.head, self.lr = mlp(WIDTH, 13, 7), mlp(7, LATENT), 0.01

    def configure_optimizers(self):
        optimizer = adam((p for p in self.parameters() if p.requires_grad), lr=self.lr)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]

    def training_step(self, batch):
        return F.mse_loss(self.head(self.backbone(batch[0])), batch[1])

    def validation_step(self, batch):
        return self.training_step(batch)

    test_step = predict_step = validation_step


def public_methods(*classes):
    return [
        name for cls in classes for name, member in vars(cls).items() if inspect.isfunction(member) and name[0] != "_"
    ]


def recording(cls, names, calls):
    def recorder(name):
        def method(self, *args, **kwargs):
            calls.append(f"{cls.__name__}.{name}")
            return getattr(cls, name)(self, *args, **kwargs)

        return method

    return type(cls.__name__, (cls,), {name: recorder(name) for name in names})


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("cls", [Automatic, Manual, Scheduled])
def test_every_hook_is_called_as_under_ddp(ranks, tmp_path, stage, cls):
    def called(strategy):
        calls = []
        names = public_methods(hooks.ModelHooks, hooks.DataHooks, hooks.CheckpointHooks) + OVERRIDABLE
        names = [name for name in names if not name.endswith("_dataloader") and name != "configure_sharded_model"]
        if cls is Scheduled:  # It refuses these.
            names = [name for name in names if name not in ("optimizer_step", "optimizer_zero_grad")]
        data, path = loader(batches(2)), tmp_path / f"{strategy}.ckpt"
        for epochs in (1, 2):
            module, watcher = (
                recording(cls, names, calls)(),
                recording(pl.Callback, public_methods(pl.Callback), calls)(),
            )
            run = trainer(strategy, max_epochs=epochs, callbacks=[watcher])
            run.fit(module, data, None if cls is Scheduled else data, ckpt_path=path if epochs == 2 else None)
            run.save_checkpoint(path)
        if cls is not Scheduled:
            for evaluate in (run.validate, run.test, run.predict):
                evaluate(module, data, ckpt_path=path)
        return calls

    def job():
        assert called(stage) == called(PLAIN)

    ranks(2).run(job)


class Deciding(Automatic):
    def backward(self, loss):
        (2 * loss).backward()

    def on_after_backward(self):
        self.head[0].bias.grad = None

    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        self.clip_gradients(optimizer, 0.1, "value" if self.global_step % 2 else "norm")

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 + batch_idx)
        optimizer_closure() if batch_idx == 2 else optimizer.step(closure=optimizer_closure)

    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        optimizer.zero_grad(set_to_none=False)

    def on_before_zero_grad(self, optimizer):
        self.backbone[0].weight.data.clamp_(-0.2, 0.2)


@every_stage
def test_hooks_that_decide(ranks, stage):
    ranks(2).run(against_ddp, stage, Deciding)


class Rebuilding(pl.Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            trainer.strategy.setup_optimizers(trainer)


class Assigning(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.optimizers = [sgd(each.param_groups[0]["params"]) for each in trainer.optimizers]


CALLBACKS = {
    "rebuilding": Rebuilding,
    "assigning": Assigning,
    "pruning": lambda: callbacks.ModelPruning("l1_unstructured", amount=0.2),
    "finetuning": lambda: callbacks.BackboneFinetuning(unfreeze_backbone_at_epoch=1),
    "accumulation": lambda: callbacks.GradientAccumulationScheduler({0: 2, 1: 3}),
}
CASES = [(Automatic, name) for name in CALLBACKS]
CASES += [(cls, name) for cls in (Manual, Scheduled) for name in ("rebuilding", "assigning", "pruning")]


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize(("cls", "name"), CASES)
def test_callbacks_that_change_the_training(ranks, stage, cls, name):
    size = 1 if name == "finetuning" else 2  # DDP never averages the gradients of what was frozen at its start.
    ranks(size).run(against_ddp, stage, cls, options=lambda: {"callbacks": [CALLBACKS[name]()], "max_epochs": 3})


class Retreating(torch.optim.SGD):
    @torch.no_grad()
    def retreat(self):
        for p, state in self.state.items():
            p.add_(state["momentum_buffer"], alpha=0.01)


class UsingAMethod(Automatic):
    def configure_optimizers(self):
        return Retreating(self.parameters(), lr=0.05, momentum=0.5)

    def on_train_batch_start(self, *_):
        self.wrapper = [self.optimizers()]

    def on_train_batch_end(self, *_):
        self.wrapper[0].retreat()


@pytest.mark.parametrize("stage", [2, 3])
def test_lightnings_wrapper_of_a_new_optimizer_has_its_sharded_methods(ranks, stage):
    ranks(2).run(against_ddp, stage, UsingAMethod, options=lambda: {"callbacks": [Rebuilding()], "max_epochs": 2})


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("name", ["finetuning", "accumulation"])
def test_resuming_after_a_callback_has_changed_the_training(ranks, tmp_path, stage, name):
    def finish(strategy):
        for epochs in (2, 3):
            run, module = trainer(strategy, max_epochs=epochs, callbacks=[CALLBACKS[name]()]), Automatic()
            run.fit(module, loader(batches()), ckpt_path=tmp_path / f"{strategy}" if epochs == 3 else None)
            run.save_checkpoint(tmp_path / f"{strategy}")
        return module

    ranks(1).run(lambda: assert_same_weights(finish(stage), finish(PLAIN)))


@pytest.mark.parametrize("stage", [2, 3])
def test_the_learning_rate_finder(ranks, tmp_path, stage):
    def script(run, module):
        found = Tuner(run).lr_find(module, loader(batches(16)), num_training=16, max_lr=0.1, early_stop_threshold=None)
        run.fit(module, loader(batches()))
        return found.results["loss"], module.lr

    ranks(2).run(against_ddp, stage, Automatic, script, lambda: {"default_root_dir": tmp_path})
