"""Finds the style and the noise for which a generator gives an image (Karras et al., 2020, appendix D)."""

import copy
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import trange

from .generator import Generator
from .latents import Projection, noise_maps

STYLE_SAMPLES = 10_000
LEARNING_RATE = 0.1
JITTER = 0.05  # of the styles' spread
# Against the distance's logarithm, so that one weight suits any features. The paper's 1e5 is against LPIPS itself;
# with pixels it drowns the distance's gradient, and the noise stays as it was drawn.
NOISE_WEIGHT = 10.0


def learning_rate(progress: float) -> float:
    """Return the learning rate. It rises linearly in the first twentieth, and falls by a cosine in the last quarter."""
    fall = (1 - math.cos(math.pi * min((1 - progress) / 0.25, 1))) / 2
    return LEARNING_RATE * min(progress / 0.05, 1) * fall


def noise_penalty(noise: Tensor) -> Tensor:
    """The squared correlation of neighbours, at each scale down to 8 x 8. It keeps the picture out of the noise."""
    noise, penalty = noise[None], noise.new_zeros(())
    while True:
        penalty = penalty + sum((noise * noise.roll(1, axis)).mean().square() for axis in (1, 2))
        if noise.shape[1] <= 8:
            return penalty
        noise = F.avg_pool2d(noise, 2) * 2  # which keeps the variance at 1


def sample_styles(generator: Generator, label: Tensor | None) -> Tensor:
    """Return random styles [STYLE_SAMPLES, latent_dim]. Without a label, they come from all classes."""
    architecture, device = generator.architecture, generator.mapping.w_avg.device
    parts = []
    for z in torch.randn(STYLE_SAMPLES, architecture.latent_dim, device=device).split(500):
        if label is not None:
            labels = label.expand(len(z), -1)
        elif size := architecture.label_dim:
            labels = F.one_hot(torch.randint(size, (len(z),), device=device), size).float()
        else:
            labels = None
        parts.append(generator.mapping(z, labels))
    return torch.cat(parts)


def project(
    generator: Generator, distance: Callable[[Tensor], Tensor], *, steps: int = 1000, label: Tensor | None = None
) -> Projection:
    """Fit the noise and a style to the target. All layers share the style, as in the generator's own images."""
    generator = copy.deepcopy(generator).requires_grad_(False)
    styles = sample_styles(generator, label)
    w = styles.mean(0)
    spread = (styles - w).square().sum(1).mean().sqrt()
    noise = noise_maps(generator)
    for each in noise.values():
        each.normal_()
    optimizer = torch.optim.Adam([each.requires_grad_() for each in (w, *noise.values())])
    shape = 1, generator.architecture.num_ws, -1

    for step in (bar := trange(steps, desc="Projecting", unit="step", delay=1)):
        progress = (step + 0.5) / steps
        optimizer.param_groups[0]["lr"] = learning_rate(progress)
        # Shaking the style during the first three quarters helps it out of poor minima.
        jitter = torch.randn_like(w) * (JITTER * spread * max(1 - progress / 0.75, 0) ** 2)
        error = distance(generator.synthesis((w + jitter).expand(shape), "const"))
        optimizer.zero_grad()
        ((error + 1e-6).log() + NOISE_WEIGHT * sum(map(noise_penalty, noise.values()))).backward()
        optimizer.step()
        with torch.no_grad():
            for each in noise.values():
                each.sub_(each.mean()).div_(each.square().mean().sqrt())
        bar.set_postfix(distance=f"{error.item():.4f}", refresh=False)
    return Projection(w.detach().expand(shape).clone(), {name: each.detach() for name, each in noise.items()})
