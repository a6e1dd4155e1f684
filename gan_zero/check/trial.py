"""A small GAN with a gradient penalty, trained under one setting and in plain PyTorch."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.optim import Optimizer

from gan_zero.checkpoint import CheckpointError
from gan_zero.comm.errors import CollectiveError
from gan_zero.comm.group import Group
from gan_zero.core import GANZero
from gan_zero.zero.full_weights import gathered

TOLERANCE = 1e-3  # Rounding gives about 1e-6, and one lost update about 0.1.
_TIMEOUT_SECONDS = 20.0
_ITERATIONS, _SAVED_AFTER = 6, 3
_ROWS, _FEATURES, _WIDTH = 8, 9, 61  # Odd sizes, so that partitions cut through tensors.
_SEVERAL_BUCKETS = {"zero_optimization": {"reduce_bucket_size": 2048}}


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What one rank found under one setting."""

    distance: float  # From plain PyTorch's weights, over the distance that training moved them.
    resumed_exactly: bool | None  # None if nothing was saved.
    save_error: str | None


class Trials:
    """Trains the GAN once in plain PyTorch, and compares each setting with that."""

    def __init__(self, group: Group, device: torch.device) -> None:
        """Make the plain run. It takes all ranks' batches at once, so that it relies on no collective."""
        self._group, self._device = group, device
        model, optimizers = self._build(seed=0)
        self._start = _flattened(model)
        for iteration in range(_ITERATIONS):
            for player, loss in _phases(model, self._batches(iteration).flatten(1, 2)):
                model.zero_grad()
                loss().backward()
                optimizers[player].step()
        self._expected = _flattened(model)

    def run(self, settings: dict[str, Any], checkpoint: Path | None) -> Outcome:
        """Train under these settings. Given a path, also save halfway, and resume from there. Collective."""
        model, zero = self._shard(settings, seed=0)
        self._train(model, zero, range(_SAVED_AFTER))
        save_error = None
        try:
            if checkpoint is not None:
                zero.save(checkpoint)
        except CheckpointError as error:
            checkpoint, save_error = None, str(error)
        weights = self._finish(model, zero)
        distance = float((weights - self._expected).norm() / (self._expected - self._start).norm())
        if checkpoint is None:
            return Outcome(distance, None, save_error)
        model, zero = self._shard(settings, seed=1)
        try:
            zero.load(checkpoint)
        except OSError as error:
            return Outcome(distance, False, str(error))
        except CollectiveError as error:  # Another rank could not read it.
            if error.missing:
                raise
            return Outcome(distance, False, str(error))
        return Outcome(distance, torch.equal(self._finish(model, zero), weights), None)

    def _build(self, seed: int) -> tuple[nn.ModuleDict, dict[str, Optimizer]]:
        """Make the networks, one with Adam and one with SGD: Adam hides a wrong scale, and SGD has no step count."""
        torch.manual_seed(seed)
        model = nn.ModuleDict({"generator": _network(_FEATURES), "discriminator": _network(1)}).to(self._device)
        return model, {
            "generator": torch.optim.Adam(model["generator"].parameters(), 1e-2, (0.5, 0.99), eps=1e-3),
            "discriminator": torch.optim.SGD(model["discriminator"].parameters(), 0.05, momentum=0.9),
        }

    def _shard(self, settings: dict[str, Any], seed: int) -> tuple[nn.ModuleDict, GANZero]:
        model, optimizers = self._build(seed)
        options = {"deepspeed_config": _SEVERAL_BUCKETS, "collective_timeout": _TIMEOUT_SECONDS, **settings}
        return model, GANZero(model, optimizers, **options)

    def _batches(self, iteration: int) -> Tensor:
        """All ranks' data for an iteration, shaped [real or latent, rank, row, feature]."""
        random = torch.Generator().manual_seed(iteration)
        return torch.randn(2, self._group.size, _ROWS, _FEATURES, generator=random).to(self._device)

    def _train(self, model: nn.ModuleDict, zero: GANZero, iterations: range) -> None:
        for iteration in iterations:
            for player, loss in _phases(model, self._batches(iteration)[:, self._group.rank]):
                with zero.phase(player) as optimizer:
                    zero.backward(loss())
                    optimizer.step()

    def _finish(self, model: nn.ModuleDict, zero: GANZero) -> Tensor:
        """Train the second half, close, and return the flat weights."""
        self._train(model, zero, range(_SAVED_AFTER, _ITERATIONS))
        with gathered(model):
            weights = _flattened(model)
        zero.close()
        return weights


def _network(outputs: int) -> nn.Module:
    layers = nn.Linear(_FEATURES, _WIDTH), nn.Tanh(), nn.Linear(_WIDTH, _WIDTH), nn.Tanh(), nn.Linear(_WIDTH, outputs)
    return nn.Sequential(*layers)


def _phases(model: nn.ModuleDict, batch: Tensor) -> list[tuple[str, Callable[[], Tensor]]]:
    generator, discriminator, real, latents = model["generator"], model["discriminator"], batch[0] + 1, batch[1]

    def discriminator_loss() -> Tensor:
        logits = discriminator(real.requires_grad_())
        (slope,) = torch.autograd.grad(logits.sum(), real, create_graph=True)
        fakes = softplus(discriminator(generator(latents).detach()))
        return (fakes + softplus(-logits)).mean() + slope.square().sum(1).mean()

    def generator_loss() -> Tensor:
        return softplus(-discriminator(generator(latents))).mean()

    return [("discriminator", discriminator_loss), ("generator", generator_loss)]


def _flattened(model: nn.Module) -> Tensor:
    return torch.cat([param.detach().flatten() for param in model.parameters()])
