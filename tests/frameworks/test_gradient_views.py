"""What `p.grad` shows under accelerate, Fabric and Lightning, beside their own DDP."""

import contextlib
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from accelerate_scripts import forget_accelerate, make  # noqa: F401
from gradient_norms import every_norm
from lightning_fabric import Fabric
from lightning_support import Manual, against_ddp, loader, trainer
from parity import SMALL, STAGES, assert_same
from plain_torch import WIDTH, batches, g_loss, mlp, sgd
from torch.nn.utils import clip_grad_norm_

import gan_zero
from gan_zero.comm import watcher

REFUSAL = r"between micro-batches.*`if accelerator\.sync_gradients:`.*stage 1"


class Loop:
    """A network and its optimizer under accelerate or Fabric. The stage "stock" is the framework's own DDP."""

    def __init__(self, framework, stage):
        torch.manual_seed(0)
        optimizer = sgd((network := mlp(WIDTH, 13, 1)).parameters())
        if framework == "accelerate":
            self.owner = owner = make(stage, gradient_accumulation_steps=1)
            self.network, self.optimizer = owner.prepare(network, optimizer)
            self.no_sync, self.barrier = lambda: owner.no_sync(self.network), owner.wait_for_everyone
            self.clip = lambda: owner.clip_grad_norm_(network.parameters(), 0.3)
        else:
            strategy = "ddp" if stage == "stock" else gan_zero.FabricStrategy(stage=stage, deepspeed_config=SMALL)
            self.owner = owner = Fabric(accelerator="cpu", devices=2, strategy=strategy)
            owner.launch()
            self.network, self.optimizer = owner.setup(network, optimizer)
            self.no_sync, self.barrier = lambda: owner.no_backward_sync(self.network), owner.barrier
            self.clip = lambda: owner.clip_gradients(self.network, self.optimizer, max_norm=0.3)
        self.plain, self.backward, self.stage = network, owner.backward, stage

    def loss(self, real):
        return self.network(real).square().mean()

    def update(self, set_to_none=True):
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none)
        return self.weights()

    def weights(self):
        return [p.detach().clone() for p in self.plain.parameters()]


def compare(script, framework, stages=STAGES, refusing=()):
    expected = script(Loop(framework, "stock"))
    for stage in stages:
        with pytest.raises(RuntimeError, match=REFUSAL) if stage in refusing else contextlib.nullcontext():
            assert_same(script(Loop(framework, stage)), expected)


both_frameworks = pytest.mark.parametrize("framework", ["accelerate", "fabric"])


@both_frameworks
@pytest.mark.parametrize("use", ["the framework's clipping", "torch's clipping", "reading"])
def test_no_sync_shows_this_ranks_own_gradient_or_refuses(ranks, framework, use):
    def script(loop):
        seen = []
        for index, (real, _) in enumerate(batches(6)):
            with contextlib.nullcontext() if index % 3 == 2 else loop.no_sync():
                (loop.backward if index < 3 else torch.Tensor.backward)(loop.loss(real))
            if use == "reading":
                seen.append([p.grad.clone() for p in loop.plain.parameters()])
            else:
                seen.append(clip_grad_norm_(loop.plain.parameters(), 0.3) if "torch" in use else loop.clip())
            if index % 3 == 2:
                seen.append(loop.update(set_to_none=False))
        return seen

    ranks(2).run(compare, script, framework, refusing=(2, 3))


def test_no_sync_counts_only_if_the_forward_is_inside(ranks):
    def script(loop):
        loss = loop.loss(batches(1)[0][0])
        with loop.no_sync():
            loop.backward(loss)
            return loop.clip(), loop.update()

    ranks(2).run(compare, script, "accelerate")


def test_trigger_sync_in_backward(ranks):
    def script(loop):
        with loop.no_sync():
            first, second = (loop.loss(real) for real, _ in batches(2))
            loop.backward(first)
            with loop.owner.trigger_sync_in_backward(loop.network):
                loop.backward(second)
            return clip_grad_norm_(loop.plain.parameters(), 0.3), loop.update()

    ranks(2).run(compare, script, "accelerate")


def test_no_sync_is_for_one_network(ranks):
    def script(loop):
        optimizer = sgd((other := mlp(WIDTH, WIDTH)).parameters())
        other, optimizer = loop.owner.prepare(other, optimizer)
        (first, _), (second, _) = batches(2)
        with loop.no_sync():
            loop.backward(loop.loss(other(first)))
        loop.backward(other(second).square().mean())
        return clip_grad_norm_(other.parameters(), 0.3), loop.clip()

    ranks(2).run(compare, script, "accelerate", (0, 1))


@both_frameworks
def test_rank_0_logs_norms_and_makes_a_backward_alone(ranks, framework):
    def script(loop):
        seen = []
        for index, (real, _) in enumerate(batches(2)):
            loop.backward(loop.loss(real))
            seen.append(every_norm(loop.plain) if dist.get_rank() == 0 and index else None)
            loop.optimizer.step()
            seen.append(every_norm(loop.plain) if dist.get_rank() == 0 else None)
            loop.optimizer.zero_grad()
            if loop.stage in (0, 1, 2) and dist.get_rank() == 0:
                (loop.backward if index else torch.Tensor.backward)(loop.plain(real).sum())
                loop.optimizer.zero_grad()
            if index:
                loop.barrier()
        return seen, loop.weights()

    def job():
        with mock.patch.object(watcher, "_STALL_SECONDS", 0.2):
            compare(script, framework)

    ranks(2).run(job)


class Automatic(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.network = mlp(WIDTH, 13, 1)

    def configure_optimizers(self):
        return sgd(self.parameters())

    def training_step(self, batch):
        return self.network(batch[0]).square().mean()


class ClipsEachMicroBatch(Automatic):
    def on_after_backward(self):
        clip_grad_norm_(self.parameters(), 0.3)


def test_lightnings_accumulation_is_no_sync(ranks):
    def job():
        for stage in (0, 1):
            against_ddp(stage, ClipsEachMicroBatch, options=lambda: {"accumulate_grad_batches": 2})
        with pytest.raises(RuntimeError, match=REFUSAL):
            trainer(2, accumulate_grad_batches=2).fit(ClipsEachMicroBatch(), loader(batches()))

    ranks(2).run(job, disposable=True)


@pytest.mark.parametrize("stage", STAGES)
def test_lightning_callbacks_on_rank_0(ranks, stage):
    class Demo(pl.Callback):
        def on_before_optimizer_step(self, run, module, optimizer):
            if run.is_global_zero and optimizer.param_groups[0]["params"][0] is module.generator[0].weight:
                module.seen.append(every_norm(module.generator))

        def on_train_batch_end(self, run, module, *_):
            if run.is_global_zero:
                module.seen.append(every_norm(module.generator))
                if stage < 3 and isinstance(run.strategy, gan_zero.GANZeroStrategy):
                    for _ in range(2):
                        g_loss(module, module.generator(batches(1)[0][1])).backward()
                        module.zero_grad()

    def script(run, module):
        module.seen = []
        run.fit(module, loader(batches(3)))
        return module.seen

    ranks(2).run(against_ddp, stage, Manual, script, lambda: {"callbacks": [Demo()]})
