"""What a run is about to do, what about it the user may not have meant, and what to try if it does not fit."""

from collections.abc import Iterator

import numpy as np
import torch

from .config import Config
from .discriminator import Discriminator
from .generator import Generator
from .hardware import Hardware
from .plan import Plan


def describe(plan: Plan, hardware: Hardware) -> str:
    """Return the summary that is printed before a run starts."""
    config = plan.config
    with torch.device("meta"):
        generator, discriminator = Generator(config), Discriminator(config)
    discriminator.freeze(config.freezed)
    sizes = [sum(parameter.numel() for parameter in network.parameters()) for network in (generator, discriminator)]
    if not config.cond:
        labels = "no labels"
    else:
        labels = f"labels of size {config.label_dim}" if plan.dataset.classes is None else f"{config.label_dim} classes"
    return (
        f"Data: {len(plan.dataset):,} {'grey' if config.image_channels == 1 else 'colour'} images at "
        f"{config.resolution} x {config.resolution}, {labels}\n"
        f"Networks: {sizes[0]:,} parameters in G, {sizes[1]:,} in D, {config.precision}\n"
        f"Training: {plan.done.images / 1000:g} to {config.kimg:g} kimg, batch {config.batch}, "
        f"{hardware.ranks} x {'GPU' if hardware.gpu else 'CPU'}, ZeRO stage {hardware.stage}"
        f"{', with recomputation' if hardware.recompute else ''}"
    ) + "".join(f"\nWarning: {doubt}" for doubt in _doubts(plan, hardware))


def memory_advice(config: Config, hardware: Hardware) -> str:
    """Return the option to try after running out of memory. Those that keep the result come first."""
    images = config.images_at_once(hardware.ranks)
    if not hardware.recompute:
        return "In this trainer, first add --recompute. It gives the same result in much less memory."
    if hardware.recompute < images:
        return f"In this trainer, try --recompute {images}, which recomputes one image at a time."
    if images > 1:
        return f"In this trainer, try a higher --stage on several GPUs, or else --micro-batch {images // 2}."
    return "In this trainer, try --stage 3 on several GPUs, or else a lower --resolution."


def _doubts(plan: Plan, hardware: Hardware) -> Iterator[str]:
    config, dataset = plan.config, plan.dataset
    yield from dataset.source.warnings
    if (group := config.stddev_group(hardware.ranks)) < config.mbstd_group:
        yield (
            f"a rank runs {config.images_at_once(hardware.ranks)} images at once, so the minibatch-stddev group is "
            f"{group} and not {config.mbstd_group}{', which turns that layer off' if group == 1 else ''}. "
            f"Make --batch a multiple of {config.mbstd_group * hardware.ranks}, and --micro-batch one of "
            f"{config.mbstd_group}."
        )
    if dataset.channels < dataset.source.channels:
        yield "the colour images will be turned grey. To keep their colour, start a run with --channels 3."
    if dataset.classes is not None and (empty := dataset.label_dim - len(np.unique(dataset.classes))):
        yield f"{empty:,} of the {dataset.label_dim:,} classes have no image. Number the labels from 0, without gaps."
    if plan.before is not None and plan.before.images not in (0, config.images):
        yield (
            f"the run has trained on {plan.before.images:,} images and now has {config.images:,}, so their order "
            "changes. To carry the weights over to other data, use --init in place of --resume."
        )
