"""The checkpoint hooks of modules, callbacks and datamodules see and decide what they do under Lightning's own DDP."""

import copy
import shutil

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from lightning_support import PLAIN, add_networks, loader, trainer
from parity import assert_same
from plain_torch import LATENT, WIDTH, adam, batches, d_loss, g_loss, mlp, two_optimizers
from pytorch_lightning.callbacks import BackboneFinetuning, LambdaCallback
from pytorch_lightning.plugins import TorchCheckpointIO
from saved_runs import counting_gathers, tensors_of
from torch import nn
from torch.utils._pytree import tree_map_only

from gan_zero import CheckpointError, gathered, load_metadata
from gan_zero.checkpoint import Reader, to_lightning


class GAN(pl.LightningModule):
    factor = 0.0

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        add_networks(self)

    def configure_optimizers(self):
        return list(two_optimizers(self).values())

    def training_step(self, batch):
        real, z = batch
        losses = [
            lambda: (1 + self.factor) * g_loss(self, self.generator(z)),
            lambda: d_loss(self, real, self.generator(z)),
        ]
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(loss())
                optimizer.step()


def fit(stage, module, epochs, resume=None, save=None, **options):
    run = trainer(stage, max_epochs=epochs, **options)
    run.fit(module, loader(batches(2)), ckpt_path=resume)
    if save:
        run.save_checkpoint(save)
    return tensors_of(module)


def resumed(folder, stages, cls, callbacks=()):
    path = folder / str(stages[0])
    fit(stages[0], cls(), 1, save=path, callbacks=list(callbacks))
    return fit(stages[1], cls(), 2, path, callbacks=list(callbacks))


class FreshOptimizers(GAN):
    def on_load_checkpoint(self, checkpoint):
        checkpoint["optimizer_states"] = checkpoint["optimizer_states"][:1]


class EditedOnLoad(GAN):
    def on_load_checkpoint(self, checkpoint):
        first, second = checkpoint["optimizer_states"]
        first["param_groups"][0]["lr"] = 0.1
        first["param_groups"][0]["tags"] = set([0, 8][:: -1 if self.global_rank else 1])  # Equal, in another order.
        first["state"][0]["exp_avg"].neg_()
        del second["state"][1]
        checkpoint["state_dict"]["generator.0.weight"] *= 2
        self.kept = checkpoint["state_dict"]["generator.2.weight"]

    def on_train_start(self):
        self.factor = getattr(self, "kept", torch.zeros(())).norm().item()


class EditedOnSave(GAN):
    """Only rank 0's edits count, and it reads a weight and an optimizer's state alone."""

    def on_save_checkpoint(self, checkpoint):
        if self.global_rank == 0:
            first = checkpoint["optimizer_states"][0] = copy.deepcopy(checkpoint["optimizer_states"][0])
            first["state"][2]["exp_avg_sq"] *= 9
            checkpoint["size"] = checkpoint["optimizer_states"][1]["state"][0]["momentum_buffer"].norm()
            checkpoint["state_dict"]["generator.0.bias"] = self.generator[0].weight.detach().sum(1)
        checkpoint["sample"] = self.generator(torch.ones(LATENT)).detach()
        if self.global_rank == 0:
            checkpoint["size"] += checkpoint["state_dict"]["discriminator.0.weight"].sum()
        self.trainer.strategy.barrier()
        with gathered(self.generator):
            if self.global_rank == 0:
                checkpoint["size"] += self.generator(torch.ones(LATENT)).detach().sum()
        checkpoint["layer"] = checkpoint["state_dict"]["generator.2.weight"]

    def on_load_checkpoint(self, checkpoint):
        self.factor = (checkpoint["size"] + checkpoint["layer"].norm()).item()


class Mapped(GAN):
    def on_save_checkpoint(self, checkpoint):
        states = checkpoint["optimizer_states"]
        checkpoint["optimizer_states"] = tree_map_only(torch.Tensor, lambda tensor: 2 * tensor, states)


class LeftOut(GAN):
    def __init__(self):
        super().__init__()
        self.strict_loading = False

    def state_dict(self):
        return {key: value for key, value in super().state_dict().items() if "discriminator" not in key}

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["optimizer_states"][1]


class Counted(GAN):
    """Its optimizer counts the calls of `state_dict`, and the module reads what that has added."""

    def configure_optimizers(self):
        def count(optimizer, saved):
            self.calls = saved["calls"] = getattr(self, "calls", 0) + 1

        def take(optimizer, saved):
            self.factor += saved["calls"]

        first, second = super().configure_optimizers()
        first.register_state_dict_post_hook(count)
        first.register_load_state_dict_pre_hook(take)
        return first, second

    def on_save_checkpoint(self, checkpoint):
        checkpoint["calls"] = checkpoint["optimizer_states"][0]["calls"]

    def on_load_checkpoint(self, checkpoint):
        self.factor = checkpoint["calls"]


class Rebuilt(GAN):
    def on_train_batch_end(self, *_):
        self.trainer.strategy.setup_optimizers(self.trainer)
        for optimizer in self.trainer.optimizers:
            optimizer.param_groups[0]["lr"] *= self.global_step


@pytest.mark.parametrize("cls", [FreshOptimizers, EditedOnLoad, EditedOnSave, Mapped, LeftOut, Counted])
def test_a_modules_hooks_have_their_say(ranks, tmp_path, cls):
    def check():
        expected = resumed(tmp_path, (PLAIN, PLAIN), cls)
        assert_same(resumed(tmp_path, (3, 3), cls), expected)
        assert_same(fit(2, cls(), 2, tmp_path / PLAIN), expected)
        assert_same(fit(PLAIN, cls(), 2, tmp_path / "3"), expected)

    ranks(2).run(check)


def test_so_have_callbacks_and_datamodules(ranks, tmp_path):
    class Keeper(pl.Callback):
        def setup(self, trainer, module, stage):
            self.module = module

        def state_dict(self):
            return {"layer": self.module.generator[0].state_dict()}

        def load_state_dict(self, state_dict):
            self.module.generator[0].load_state_dict({key: -value for key, value in state_dict["layer"].items()})

        def on_load_checkpoint(self, trainer, module, checkpoint):
            checkpoint["optimizer_states"][0]["state"].clear()

    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            return loader(batches(2))

        def state_dict(self):
            return {"bias": self.trainer.lightning_module.discriminator[0].bias.detach()}

        def load_state_dict(self, state_dict):
            self.trainer.lightning_module.factor = state_dict["bias"].norm().item()

    def twice(stage):
        (run := trainer(stage, callbacks=[Keeper()])).fit(GAN(), Data())
        run.save_checkpoint(path := tmp_path / str(stage))
        trainer(stage, callbacks=[Keeper()], max_epochs=2).fit(module := GAN(), Data(), ckpt_path=path)
        return tensors_of(module)

    ranks(2).run(lambda: assert_same(twice(3), twice(PLAIN)))


def test_a_hook_may_supply_what_a_save_of_the_weights_lacks(ranks, tmp_path):
    class Supplying(GAN):
        def on_load_checkpoint(self, checkpoint):
            checkpoint.update(optimizer_states=[], lr_schedulers=[])

    def twice(stage):
        (run := trainer(stage)).fit(GAN(), loader(batches(2)))
        run.save_checkpoint(tmp_path / str(stage), weights_only=True)
        return fit(stage, Supplying(), 2, tmp_path / str(stage))

    ranks(2).run(lambda: assert_same(twice(2), twice(PLAIN)))


def test_a_save_whose_hooks_read_no_tensor_gathers_nothing(ranks, tmp_path):
    def save(run, module):
        with counting_gathers() as count:
            run.save_checkpoint(tmp_path / "saved")
        module.gathers = count()

    def note(run, module, checkpoint):
        checkpoint["shapes"] = [tuple(value.shape) for value in checkpoint["state_dict"].values()]

    def check():
        fit(3, module := GAN(), 1, callbacks=[LambdaCallback(on_train_epoch_end=save, on_save_checkpoint=note)])
        return module.gathers

    assert ranks(2).run(check) == [0, 0]
    assert load_metadata(tmp_path / "saved")["shapes"][0] == (13, LATENT)


def test_optimizers_that_were_replaced_just_before_a_save_are_the_ones_saved(ranks, tmp_path):
    def save(stage):
        saver = LambdaCallback(on_train_epoch_end=lambda run, _: run.save_checkpoint(tmp_path / str(stage)))
        fit(stage, Rebuilt(), 1, callbacks=[saver])

    ranks(2).run(lambda: (save(2), save(PLAIN)))
    found = to_lightning(Reader(tmp_path / "2"))["optimizer_states"]
    assert found == torch.load(tmp_path / PLAIN)["optimizer_states"] and found[0]["param_groups"][0]["lr"] == 0.04


def test_an_old_file_has_its_keys_renamed_by_torchs_hook_and_its_integer_steps_converted(ranks, tmp_path):
    def as_old_torch(run, module, checkpoint):
        checkpoint["optimizer_states"] = copy.deepcopy(checkpoint["optimizer_states"])
        for state in checkpoint["optimizer_states"][0]["state"].values():
            state["step"] = int(state["step"])

    def normed(weight_norm):
        weight_norm((module := GAN()).generator[0])
        return module

    def check():
        old, new = nn.utils.weight_norm, nn.utils.parametrizations.weight_norm
        fit(PLAIN, normed(old), 1, save=tmp_path / "old", callbacks=[LambdaCallback(on_save_checkpoint=as_old_torch)])
        assert_same(fit(3, normed(new), 2, tmp_path / "old"), fit(PLAIN, normed(new), 2, tmp_path / "old"))

    ranks(2).run(check)


@pytest.mark.parametrize("stage", [0, 3])
def test_a_group_that_joined_during_the_run_resumes_with_its_masters(ranks, tmp_path, stage):
    class Thawed(pl.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.backbone, self.head = mlp(WIDTH, 13, 7), mlp(7, LATENT)

        def configure_optimizers(self):
            return adam(self.head.parameters())

        def on_train_epoch_start(self):
            self.backbone.requires_grad_(self.current_epoch > 0)  # After a resume, the callback leaves it frozen.

        def training_step(self, batch):
            return (self.head(self.backbone(batch[0])) - batch[1]).square().mean()

    def masters(epochs, resume=None):
        path = tmp_path / f"{epochs}-{bool(resume)}"
        thawing = BackboneFinetuning(unfreeze_backbone_at_epoch=1)
        fit(stage, Thawed(), epochs, resume, path, precision="bf16-true", callbacks=[thawing])
        return path, dict(to_lightning(Reader(path))["state_dict"])

    def check():
        path, saved = masters(2)
        assert not torch.equal(saved["backbone.0.weight"], saved["backbone.0.weight"].bfloat16().float())
        assert_same(masters(3, path)[1], masters(3)[1], rtol=0, atol=0)

    ranks(2).run(check)


def test_ranks_must_resume_the_same_contents_from_whatever_paths(ranks, tmp_path):
    def check():
        rank = dist.get_rank()
        fit(PLAIN, GAN(), 1, save=tmp_path / "first")
        expected = fit(PLAIN, GAN(), 2, tmp_path / "first", tmp_path / "second")
        assert_same(fit(2, GAN(), 2, shutil.copy(tmp_path / "first", tmp_path / f"copy-{rank}")), expected)
        with pytest.raises(CheckpointError, match="would load different checkpoints"):
            fit(2, GAN(), 3, tmp_path / ("first", "second")[rank])
        with pytest.raises(CheckpointError, match="Only some ranks have a checkpoint"):
            fit(2, GAN(), 3, tmp_path / "first" if rank else None)

    ranks(2).run(check, disposable=True)


def test_a_checkpoint_plugin_is_refused_by_name_before_training(ranks):
    class Uploading(TorchCheckpointIO):
        pass

    def check():
        with pytest.raises(ValueError, match="CheckpointIO plugin Uploading"):
            fit(2, GAN(), 1, plugins=[Uploading()])

    ranks(1).run(check)
