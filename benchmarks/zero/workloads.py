"""The models, with their losses and data. Every contender trains exactly these."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PLAYERS = ("generator", "discriminator")
_EXAMPLE = str(Path(__file__).parents[2] / "examples" / "stylegan")


class Step(NamedTuple):
    """One loss and one update of one player."""

    name: str
    player: str
    every: int = 1


class Workload(nn.Module):
    generator: nn.Module
    discriminator: nn.Module
    steps: tuple[Step, ...]
    penalties: tuple[str, ...] = ()  # The steps whose loss runs a backward of its own.
    adam: dict[str, Any]
    batch_shape: tuple[int, ...]

    def due(self, iteration: int) -> list[Step]:
        return [step for step in self.steps if iteration % step.every == 0]

    def loss(self, step: Step, real: Tensor) -> Tensor:
        return getattr(self, f"{step.name}_loss")(real)

    def group_layers(self, player: str, layers: int) -> list[Any]:
        """Units for FSDP to gather, each of this many layers: modules, or lists of modules."""
        raise NotImplementedError

    def optimizer(self, player: str) -> torch.optim.Optimizer:
        return torch.optim.Adam(getattr(self, player).parameters(), **self.adam)

    def train_only(self, player: str) -> None:
        for name in PLAYERS:
            for param in self._lists[name]:
                param.requires_grad = name == player

    def list_parameters(self) -> None:
        """Call again after anything that replaces the parameters."""
        self._lists = {name: list(getattr(self, name).parameters()) for name in PLAYERS}

    def real(self, device: torch.device, rank: int) -> Tensor:
        """This rank's batch. It also seeds this rank's latents, so call it last before training."""
        torch.manual_seed(1 + rank)
        return torch.randn(self.batch_shape, device=device)


class Stack(Workload):
    """G and D are each 24 linear layers with leaky ReLU."""

    steps = (Step("discriminator", "discriminator"), Step("generator", "generator"))

    def __init__(self, width: int, batch: int, depth: int = 24) -> None:
        super().__init__()
        self.generator, self.discriminator = _stack([width] * (depth + 1)), _stack([width] * depth + [1])
        self.adam = {"lr": 1e-5, "betas": (0.5, 0.999), "fused": True}
        self.batch_shape = batch, width

    def discriminator_loss(self, real: Tensor) -> Tensor:
        fake = self.generator(torch.randn_like(real))
        return F.softplus(self.discriminator(fake)).mean() + F.softplus(-self.discriminator(real)).mean()

    def generator_loss(self, real: Tensor) -> Tensor:
        return F.softplus(-self.discriminator(self.generator(torch.randn_like(real)))).mean()

    def group_layers(self, player: str, layers: int) -> list[Any]:
        """As real blocks, since FSDP hooks every module of a list."""
        blocks = [nn.Sequential(*block) for block in _runs(list(getattr(self, player)), 2 * layers)]
        setattr(self, player, nn.Sequential(*blocks))
        return blocks


def _runs(modules: list[nn.Module], length: int) -> list[list[nn.Module]]:
    return [modules[start : start + length] for start in range(0, len(modules), length)]


def _stack(widths: list[int]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for index in range(1, len(widths)):
        layer = nn.Linear(widths[index - 1], widths[index])
        nn.init.kaiming_normal_(layer.weight, 0.2)  # With the default, the first layers' gradients would vanish.
        layers += [layer, nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers[:-1])


class StyleGAN(Workload):
    """The example's networks and four phases, eagerly, with no augmentation and no average."""

    steps = (
        Step("generator", "generator"),
        Step("path_length", "generator", 4),
        Step("discriminator", "discriminator"),
        Step("r1", "discriminator", 16),
    )
    penalties = ("path_length", "r1")
    path_length_mean: Tensor

    def __init__(self, preset: str, resolution: int, batch: int, precision: str) -> None:
        super().__init__()
        if _EXAMPLE not in sys.path:
            sys.path.append(_EXAMPLE)
        from stylegan2 import losses, networks  # type: ignore[import-not-found, unused-ignore]

        self._path_length, self._r1 = losses.path_length_penalty, losses.r1_penalty
        generator, self.discriminator = networks.build_networks(preset, resolution, precision=precision, mbstd_group=4)
        self.generator = _Sampler(generator, losses.mixed_styles)
        self.register_buffer("path_length_mean", torch.zeros(()))
        self.adam = {"lr": 0.002, "betas": (0.0, 0.99), "fused": True}
        self.batch_shape = batch, 3, resolution, resolution

    def generator_loss(self, real: Tensor) -> Tensor:
        return F.softplus(-self.discriminator(self.generator(real)[0])).mean()

    def path_length_loss(self, real: Tensor) -> Tensor:
        return 4 * 2 * self._path_length(*self.generator(real[: len(real) // 2]), self.path_length_mean)

    def discriminator_loss(self, real: Tensor) -> Tensor:
        return (F.softplus(self.discriminator(self.generator(real)[0])) + F.softplus(-self.discriminator(real))).mean()

    def r1_loss(self, real: Tensor) -> Tensor:
        real = real.detach().requires_grad_()
        return 16 * self._r1(self.discriminator(real), real)

    def group_layers(self, player: str, layers: int) -> list[Any]:
        """Here a layer is the mapping network, or the block of one resolution."""
        network: Any = self.generator.network
        blocks = [network.mapping, *network.synthesis.children()]
        if player == "discriminator":
            blocks = list(self.discriminator.children())
        return [unit if unit[1:] else unit[0] for unit in _runs(blocks, layers)]


class _Sampler(nn.Module):
    """Gives the generator a single entry, which the peers need for their hooks."""

    def __init__(self, network: Any, mixed_styles: Callable[..., Tensor]) -> None:
        super().__init__()
        self.network, self._mixed_styles = network, mixed_styles

    def forward(self, like: Tensor) -> tuple[Tensor, Tensor]:
        styles = self._mixed_styles(self.network, like.new_zeros(len(like), 0), 0.9)
        return self.network.synthesis(styles), styles


class Recipe(NamedTuple):
    make: Callable[..., Workload]
    arguments: tuple[Any, ...]
    block: int  # Iterations that are timed together: a whole number of the schedule's periods.


RECIPES = {
    "tiny": {"cpu": Recipe(Stack, (8, 2), 1), "cuda": Recipe(Stack, (8, 2), 1)},  # To rehearse the benchmark itself.
    "small": {"cpu": Recipe(Stack, (128, 16), 4), "cuda": Recipe(Stack, (512, 64), 8)},
    "large": {"cpu": Recipe(Stack, (512, 32), 1), "cuda": Recipe(Stack, (4096, 256), 4)},
    "stylegan": {
        "cpu": Recipe(StyleGAN, ("tiny", 16, 4, "fp32"), 16),
        "cuda": Recipe(StyleGAN, ("paper256", 256, 16, "bf16"), 16),
    },
}


def build(model: str, device: torch.device) -> Workload:
    """The same weights on every rank, and for every contender."""
    recipe = RECIPES[model][device.type]
    torch.manual_seed(0)
    with device:
        workload = recipe.make(*recipe.arguments)
    workload.list_parameters()
    return workload.to(device)
