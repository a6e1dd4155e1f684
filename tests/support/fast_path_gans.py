"""A small GAN that logs, draws and keeps buffers, and the same training written in plain torch."""

import copy
import logging

import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks_harness import layout
from torch import nn

from gan_zero import GANZeroModule, GANZeroStrategy

WIDTH = 6


class Toy(GANZeroModule):
    def __init__(self, phases, **keys):
        """`keys` go to every phase."""
        super().__init__(schedule={"phases": [keys | phase for phase in phases]})
        torch.manual_seed(0)
        self.generator = nn.Sequential(nn.Linear(WIDTH, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, WIDTH))
        self.discriminator = nn.Sequential(nn.Linear(WIDTH, 8), nn.Tanh(), nn.Linear(8, 1))
        self.generator.register_parameter("unused", nn.Parameter(torch.ones(3)))
        self.register_buffer("noise", torch.tensor(0.5))

    def configure_optimizers(self):
        # Momentum and weight decay show a wrong scale, and a step on a parameter that had no gradient.
        networks = self.generator, self.discriminator
        return [torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01) for net in networks]

    def fake(self, real):
        return self.generator(real.flip(1) + self.noise * torch.randn_like(real))

    def generator_loss(self, real):
        logits = self.discriminator(self.fake(real))
        self.log("fake", logits.mean())
        return F.softplus(-logits).mean()

    def discriminator_loss(self, real):
        logits = self.discriminator(real)
        self.log_dict({"real": logits.mean(), "noise": self.noise})
        return F.softplus(-logits).mean() + F.softplus(self.discriminator(self.fake(real))).mean()

    def halves_loss(self, real):
        yield F.softplus(-self.discriminator(real)).mean()
        yield None
        yield F.softplus(self.discriminator(self.fake(real))).mean()

    def r1_loss(self, real):
        real = real.detach().requires_grad_()
        (gradient,) = self.grad(self.discriminator(real), real)
        return gradient.square().sum(1).mean()


D, G = {"name": "discriminator"}, {"name": "generator"}
R1 = {"name": "r1", "player": "discriminator", "every": 2, "weight": 3}
HALVES = {"name": "halves", "player": "discriminator"}


def batches(sizes):
    generator = torch.Generator().manual_seed(1 + (dist.get_rank() if dist.is_initialized() else 0))
    return [torch.randn(size, WIDTH, generator=generator) for size in sizes]


class History(pl.Callback):
    """Keeps the logged tensors themselves, so that a later replay that overwrote them would show."""

    def __init__(self):
        self.logged = []

    def on_train_batch_end(self, trainer, *args):
        self.logged.append(dict(trainer.callback_metrics))


def fit(module, data, *, stage=1, callbacks=(), ckpt_path=None, device="cpu", **options):
    """The final state and each iteration's logs. `stage` may also be one of Lightning's strategies."""
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    history = History()
    trainer = pl.Trainer(
        accelerator=device,
        **layout(),
        strategy=GANZeroStrategy(stage=stage) if isinstance(stage, int) else stage,
        callbacks=[history, *callbacks],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
        **{"max_epochs": 1} | options,
    )
    torch.manual_seed(7 + trainer.global_rank)
    trainer.fit(
        module, torch.utils.data.DataLoader(data, batch_size=None, generator=torch.Generator()), None, None, ckpt_path
    )
    return {name: tensor.cpu().clone() for name, tensor in module.state_dict().items()}, history.logged


def fit_plainly(module, data, before_iteration=lambda module, iteration: None, device="cpu"):
    """The final state of plain data parallelism. Only the module's networks, losses and optimizers are used."""
    module = copy.deepcopy(module).to(device)
    module.log = lambda *args, **kwargs: None
    optimizers = dict(zip(module.players, module.configure_optimizers(), strict=True))
    torch.manual_seed(7 + dist.get_rank())
    for iteration, batch in enumerate(data):
        before_iteration(module, iteration)
        for phase in module.schedule.due(iteration):
            params = [param for param in getattr(module, phase.player).parameters() if param.requires_grad]
            for _ in range(phase.repeat):
                terms = []
                for part in batch.to(device).tensor_split(phase.micro_batches):
                    result = getattr(module, f"{phase.name}_loss")(part)
                    losses = [result] if result is None or torch.is_tensor(result) else result
                    terms += [loss * phase.weight * len(part) / len(batch) for loss in losses if loss is not None]
                if not terms:
                    continue
                module.zero_grad()
                sum(terms).backward(inputs=params)
                for param in params:
                    if param.grad is not None:
                        dist.all_reduce(param.grad.div_(dist.get_world_size()))
                optimizers[phase.player].step()
    return module.cpu().state_dict()


def assert_same(result, expected):
    torch.testing.assert_close(result, expected, rtol=1e-5, atol=1e-6)


def without_statistics(state):
    """DDP gives all ranks the batch norm statistics of rank 0 at times of its own."""
    return {name: tensor for name, tensor in state.items() if ".running_" not in name}
