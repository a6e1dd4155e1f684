"""Buffers and the first broadcast under accelerate, Fabric and the `Trainer`, beside each one's own DDP."""

import contextlib
import functools

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from accelerate import DistributedDataParallelKwargs
from accelerate_scripts import forget_accelerate, make  # noqa: F401
from codebooks import Quantiser, accumulate, inner, networks, train, values
from lightning_fabric import Fabric
from lightning_fabric.strategies import DDPStrategy
from lightning_support import loader, trainer
from parity import SMALL, assert_same
from plain_torch import LATENT, WIDTH, batches, mlp

import gan_zero


def under_accelerate(stage, **options):
    """Return the arguments of `train`, and the framework's `no_sync` and barrier."""
    handlers = [DistributedDataParallelKwargs(**options)]
    accelerator = make(stage or "stock", gradient_accumulation_steps=1, kwargs_handlers=handlers)
    return (*accelerator.prepare(*networks()), accelerator.backward), accelerator.no_sync, accelerator.wait_for_everyone


def under_fabric(stage, **options):
    ours = functools.partial(gan_zero.FabricStrategy, stage=stage, deepspeed_config=SMALL)
    fabric = Fabric(accelerator="cpu", devices=2, strategy=(ours if stage else DDPStrategy)(**options))
    fabric.launch()
    g, d, opt_g, opt_d = networks()
    (g, opt_g), (d, opt_d) = fabric.setup(g, opt_g), fabric.setup(d, opt_d)
    return (g, d, opt_g, opt_d, fabric.backward), fabric.no_backward_sync, fabric.barrier


every_framework = pytest.mark.parametrize("start", [under_accelerate, under_fabric], ids=["accelerate", "fabric"])


@every_framework
@pytest.mark.parametrize(("stage", "options"), [(1, {}), (3, {}), (2, {"broadcast_buffers": False})], ids=str)
def test_buffers_are_broadcast_when_ddp_would(ranks, start, stage, options):
    def script(stage):
        arguments, no_sync, _ = start(stage, **options)
        found = [train(*arguments), train(*arguments, fakes=contextlib.nullcontext)]
        g, _, opt_g, _, backward = arguments
        return *found, accumulate(g, opt_g, backward, lambda: no_sync(g))

    ranks(2).run(lambda: assert_same(script(stage), script(None)))


@every_framework
def test_rank_0_samples_while_the_others_wait_in_the_frameworks_barrier(ranks, start):
    def script(stage):
        arguments, _, barrier = start(stage)

        def sample(g, z):
            with torch.no_grad():
                for _ in range(50 * (dist.get_rank() == 0)):
                    (g if stage else inner(g))(z)
            barrier()

        return train(*arguments, between=sample)

    ranks(2).run(lambda: assert_same(script(2), script(None)))


def test_fabrics_inner_module_has_no_broadcast(ranks):
    def script(stage):
        return train(*under_fabric(stage)[0], between=torch.no_grad()(lambda g, z: g.module(z)))

    ranks(2).run(lambda: assert_same(script(2), script(None)))


def distil(stage, device="cpu", *, is_late=False, seed=None, **options):
    """Each rank has its own teacher, whose buffers change, and a student with a buffer far from any parameter."""
    accelerator = make(stage, gradient_accumulation_steps=1, cpu=device == "cpu")
    torch.manual_seed(dist.get_rank() if seed is None else seed)
    first, teacher, student = mlp(LATENT, 3), Quantiser().requires_grad_(device == "cpu"), Quantiser()
    if is_late:
        first, optimizer = accelerator.prepare(first, torch.optim.SGD(first.parameters(), 0.1))
        accelerator.backward(first(torch.ones(LATENT)).sum())
        optimizer.step()
    teacher = accelerator.prepare_model(teacher, **options)
    student, optimizer = accelerator.prepare(student, torch.optim.SGD(student.parameters(), 0.1))
    start = values(student)
    for _, z in batches(3, device=accelerator.device):
        accelerator.backward((student(z) - teacher(z).detach()).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    return start, values(student, teacher)


@pytest.mark.parametrize("is_late", [False, True])
def test_a_model_that_accelerate_would_not_wrap_stays_each_ranks_own(ranks, is_late):
    def job():
        script = functools.partial(distil, is_late=is_late, evaluation_mode=True)
        assert_same(script(2), script("stock"))
        assert_same(script(3, seed=0), script("stock", seed=0))
        with pytest.raises(ValueError, match=r"different values of model_\d.layers.0.weight.*use stage 2"):
            script(3)

    ranks(2).run(job)


@pytest.mark.gpu
def test_on_gpus_so_does_a_frozen_model(ranks):
    ranks.on("cuda", 2).run(lambda: assert_same(distil(2, "cuda"), distil("stock", "cuda")), disposable=True)


class Module(pl.LightningModule):
    def __init__(self, automatic):
        super().__init__()
        torch.manual_seed(0)
        self.network, self.automatic_optimization = Quantiser(LATENT, WIDTH), automatic

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def on_train_start(self):
        self.network.codes.add_(self.global_rank)

    def training_step(self, batch):
        loss = (self.network(batch[1]) + self.network(batch[1]) - batch[0]).square().mean()
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def validation_step(self, batch):
        self.network.codes.add_(batch[1][0, 0])


@pytest.mark.parametrize(
    ("automatic", "options"), [(True, {}), (False, {}), (True, {"broadcast_buffers": False})], ids=str
)
def test_the_trainer(ranks, automatic, options):
    def script(strategy):
        run = trainer(
            2, strategy_class=lambda **_: strategy, val_check_interval=3, accumulate_grad_batches=1 + automatic
        )
        run.fit(module := Module(automatic), loader(batches(7)), loader(batches(2)))
        fitted = values(module)
        run.validate(module, loader(batches(1)), verbose=False)
        return fitted, values(module)

    def job():
        assert_same(script(gan_zero.GANZeroStrategy(**options)), script(pl.strategies.DDPStrategy(**options)))

    ranks(2).run(job)
