"""Which of Lightning's hooks a `GANZeroModule` gets, and when: the tables of docs/module.md."""

import re

import pytest
import pytorch_lightning as pl
import torch
from lightning_support import PLAIN, Scheduled, loader, trainer
from parity import assert_same_weights
from plain_torch import Pair, batches, d_loss, g_loss, two_optimizers
from processes import ROOT

# One letter for each hook, in the order of an iteration. Those that get an optimizer add G or D for its player.
LETTERS = {
    "on_train_batch_start": "(",
    "shared_forward": "f",
    "on_before_backward": "<",
    "backward": "b",
    "on_after_backward": ">",
    "on_before_optimizer_step": "s",
    "configure_gradient_clipping": "c",
    "on_before_zero_grad": "z",
    "lr_scheduler_step": "l",
    "on_train_batch_end": ")",
    "toggle_optimizer": "!",
    "untoggle_optimizer": "!",
}
B, D, G = "<b>", "sDcDzD", "sGcGzG"


class Varied(Scheduled):
    def configure_optimizers(self):
        optimizers = super().configure_optimizers()
        return optimizers, [
            {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.9), "interval": "step"}
        ]

    def yielding_loss(self, batch):
        yield self.generator_loss(batch)
        yield self.generator_loss(batch)

    def terms_loss(self, batch):
        return {"one": self.generator_loss(batch), "two": self.generator_loss(batch)}

    def none_loss(self, batch):
        return None

    def nan_loss(self, batch):
        return self.generator_loss(batch) * torch.nan


def recorded(cls, run, calls):
    def recorder(name):
        def hook(self, *args, **kwargs):
            calls.append(LETTERS[name])
            calls.extend("GD"[run.optimizers.index(each)] for each in args if isinstance(each, torch.optim.Optimizer))
            return getattr(cls, name)(self, *args, **kwargs)

        return hook

    return type(cls.__name__, (cls,), {name: recorder(name) for name in LETTERS if hasattr(cls, name)})


def schedule(name="generator", simultaneous=False, **keys):
    phases = [{"name": "discriminator"}, {"name": name, "player": "generator"} | keys]
    return {"phases": phases, "simultaneous": simultaneous}


# A schedule, and the calls between the shared forward and the scheduler in each of two iterations.
CASES = [
    (schedule(), [B + D + B + G] * 2),
    (schedule("terms"), [B + D + B + G] * 2),
    (schedule("nan"), [B + D + B + G] * 2),
    (schedule("none"), [B + D] * 2),
    (schedule("yielding"), [B + D + B + B + G] * 2),
    (schedule(start=1), [B + D, B + D + B + G]),
    (schedule(repeat=2), [B + D + B + G + B + G] * 2),
    (schedule(accumulate=2), [B + D + B, B + D + B + G]),
    (schedule(micro_batches=2), [B + D + B + B + G] * 2),
    (schedule(simultaneous=True), [B + B + D + G] * 2),
    (schedule(simultaneous=True, accumulate=2), [B + B + D, B + B + D + G]),
    ({"phases": [{"name": "generator", "player": ["generator", "discriminator"]}]}, [B + G + D] * 2),
    ({"phases": [{"name": "generator", "start": 5}]}, [""] * 2),
]


@pytest.mark.parametrize("stage", [PLAIN, 0, 3])
def test_the_calls_under_each_key(ranks, stage):
    def job():
        for given, iterations in CASES:
            of_module, of_callback = [], []
            run = trainer(stage)
            run.callbacks.append(recorded(pl.Callback, run, of_callback)())
            run.fit(recorded(Varied, run, of_module)(given), loader(batches(2)))
            expected = "".join(f"(f{calls}l)" for calls in iterations)
            assert "".join(of_module) == expected, given
            assert "".join(of_callback) == re.sub("[fbl]|c.", "", expected), given

    ranks(2).run(job)


def test_the_manual_lists_these_hooks_in_their_order():
    table = (ROOT / "docs/module.md").read_text().split("\n## Lightning's hooks\n")[1].split("\n### ")[0]
    rows = (line.split("|")[1] for line in table.splitlines() if line.startswith("| `"))
    listed = [name for row in rows for name in re.findall(r"`(\w+)`", row)]
    assert listed == [*LETTERS, "optimizer_step", "optimizer_zero_grad"]


class Editing(Scheduled):
    """Each hook changes the result, and so does their order."""

    def on_before_optimizer_step(self, optimizer):
        for param in self.parameters():
            if param.grad is not None:
                param.grad.mul_(3)

    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        if optimizer is self.trainer.optimizers[1]:
            self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def on_before_zero_grad(self, optimizer):
        if optimizer is self.trainer.optimizers[1]:
            self.discriminator[0].weight.data.clamp_(-0.2, 0.2)


@pytest.mark.parametrize("stage", [PLAIN, 1, 2, 3])
def test_hooks_that_edit_equal_a_plain_loop(ranks, stage):
    def by_hand():
        torch.manual_seed(0)
        model = Pair()
        optimizers = two_optimizers(model)
        for real, z in batches():
            for name in ("discriminator", "generator"):
                params, fake = list(getattr(model, name).parameters()), model.generator(z)
                model.zero_grad()
                (g_loss(model, fake) if name == "generator" else d_loss(model, real, fake)).backward()
                for param in params:
                    torch.distributed.all_reduce(param.grad.mul_(3 / 2))
                if name == "discriminator":
                    torch.nn.utils.clip_grad_value_(params, 0.01)
                torch.nn.utils.clip_grad_norm_(params, 0.05)
                optimizers[name].step()
                model.discriminator[0].weight.data.clamp_(-0.2, 0.2)
        return model

    def job():
        module = Editing(schedule() | {"players": {name: {"clip_norm": 0.05} for name in Editing.players}})
        trainer(stage, gradient_clip_val=0.01, gradient_clip_algorithm="value").fit(module, loader(batches()))
        assert_same_weights(module, by_hand())

    ranks(2).run(job)


@pytest.mark.parametrize("hook", ["optimizer_step", "optimizer_zero_grad"])
def test_a_hook_that_would_never_be_called_is_refused(ranks, hook):
    def job():
        module = type("Mine", (Scheduled,), {hook: lambda self, *args: None})()
        with pytest.raises(TypeError, match=f"never calls `{hook}`, so remove it from Mine.*`on_before_zero_grad`"):
            trainer(2).fit(module, loader(batches()))

    ranks(1).run(job, disposable=True)
