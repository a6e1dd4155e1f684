"""The two gradient penalties and style mixing."""

import torch
from torch import Tensor

from .generator import Generator
from .ops import input_gradients_only

PATH_LENGTH_RATE = 0.01


def mixed_styles(generator: Generator, labels: Tensor, probability: float) -> Tensor:
    """Styles of fresh latents. With that probability, a second latent takes over from a random layer on."""
    count, layers, device = len(labels), generator.architecture.num_ws, labels.device
    sets = 2 if probability else 1
    z = torch.randn(sets * count, generator.architecture.latent_dim, device=device)
    w = generator.mapping(z, labels.repeat(sets, 1))
    generator.mapping.track(w[:count])
    if not probability:
        return w[:, None].repeat(1, layers, 1)
    # The coin stays on the device, so that the phase can be captured in a CUDA graph.
    mixing = torch.rand((), device=device) < probability
    late = torch.arange(layers, device=device) >= torch.randint(1, layers, (), device=device)
    return torch.where((mixing & late)[:, None], w[count:, None], w[:count, None])


def r1_penalty(logits: Tensor, images: Tensor) -> Tensor:
    """Half the squared gradient of the logits with respect to the images (Mescheder et al., 2018)."""
    with input_gradients_only():
        (gradient,) = torch.autograd.grad(logits.sum(), images, create_graph=True)
    # The last bias does not affect the gradient. As in the paper's runs it gets zeros, so its Adam state ages too.
    return gradient.square().sum((1, 2, 3)).mean() / 2 + 0 * logits.sum()


def path_length_penalty(images: Tensor, ws: Tensor, running_mean: Tensor) -> Tensor:
    """How far the length of the styles' Jacobian is from `running_mean`, which this updates."""
    direction = torch.randn(images.shape, device=images.device) / images.shape[2]
    with input_gradients_only():
        (gradient,) = torch.autograd.grad((images * direction).sum(), ws, create_graph=True)
    lengths = gradient.square().sum(2).mean(1).sqrt()
    mean = running_mean.clone().lerp(lengths.mean(), PATH_LENGTH_RATE)
    # One overflow in half precision would otherwise stay in the mean for the rest of the run.
    running_mean.copy_(torch.where(mean.isfinite(), mean.detach(), running_mean))
    return (lengths - mean).square().mean() + 0 * images[:, 0, 0, 0].sum()  # zeros for the image biases, as above
