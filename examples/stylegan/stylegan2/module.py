"""StyleGAN2-ADA as a `GANZeroModule`: one loss for each phase of `schedule.yaml`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import yaml
from torch import Tensor, nn

from gan_zero import EMA, GANZeroModule

from .augment import Augment
from .config import Config
from .data import Batch
from .discriminator import Discriminator
from .generator import Generator
from .losses import mixed_styles, path_length_penalty, r1_penalty

SCHEDULE = Path(__file__).with_name("schedule.yaml")
AGREE_EVERY = 4  # iterations


def build_schedule(
    config: Config, *, ranks: int = 1, compiled: bool = False, graphed: bool = False, recomputed: bool = False
) -> dict[str, Any]:
    """`schedule.yaml` with the penalties' weights, the micro-batches, the fast paths and recomputation filled in."""
    schedule = yaml.safe_load(SCHEDULE.read_text())
    penalties = {"path_length": config.path_length_weight, "r1": config.gamma}
    schedule["phases"] = [phase for phase in schedule["phases"] if penalties.get(phase["name"]) != 0]
    for phase in schedule["phases"]:
        phase["micro_batches"] = config.micro_batches(ranks)
        if phase["name"] in penalties:
            phase["weight"] = penalties[phase["name"]]
        elif compiled:  # the penalties are second-order, which the compiler rejects
            phase["compile"] = True
        if graphed:
            phase["cuda_graph"] = True
        if recomputed:
            phase["recompute"] = large_blocks(config)
    return schedule


def large_blocks(config: Config) -> list[str]:
    networks = "generator.synthesis", "discriminator"
    return [f"{network}.b{resolution}" for network in networks for resolution in config.large_resolutions]


def generator_ema(config: Config) -> EMA:
    return EMA("generator", half_life=config.ema_kimg * 1000 / config.batch, ramp_up=config.ema_ramp_up)


class StyleGAN(GANZeroModule):
    """The two networks and their losses.

    `settings` are the fields of `Config`, as plain data so that a checkpoint can hold them. The other arguments are
    those of `Hardware`.
    """

    path_length_mean: Tensor
    real_signs: Tensor

    def __init__(
        self,
        settings: Mapping[str, Any],
        *,
        ranks: int = 1,
        compiled: bool = False,
        graphed: bool = False,
        recompute: int = 0,
    ) -> None:
        config, parts = Config(**settings), max(recompute, 1)
        super().__init__(
            schedule=build_schedule(config, ranks=ranks, compiled=compiled, graphed=graphed, recomputed=recompute > 0)
        )
        self.save_hyperparameters("settings", logger=False)
        self.config, self.recompute = config, recompute
        self.micro_batch = config.images_at_once(ranks)
        self.generator, self.discriminator = Generator(config, parts), Discriminator(config, parts)
        self.discriminator.freeze(config.freezed)
        self.augment = nn.Identity() if config.aug == "noaug" else Augment(config.p, config.augpipe, parts)
        self.register_buffer("path_length_mean", torch.zeros(()))
        self.register_buffer("real_signs", torch.zeros(2))  # the sum of the signs of D(real), and their count
        self.images_seen = 0
        self.restored_lr = config.lr

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, torch.optim.Optimizer]:
        def adam(network: nn.Module, correction: float) -> torch.optim.Optimizer:
            trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
            return torch.optim.Adam(trained, lr=self.config.lr * correction, betas=(0.0, 0.99**correction), fused=True)

        # A penalty that is off has no phase, but keeps its lazy correction, as in the paper's CIFAR-10 runs.
        return (
            adam(self.generator, 1.0 if self.config.path_length_weight else 4 / 5),
            adam(self.discriminator, 1.0 if self.config.gamma else 16 / 17),
        )

    def generator_loss(self, batch: Batch) -> Tensor:
        return F.softplus(-self._fake_logits(batch.generator_labels)).mean()

    def path_length_loss(self, batch: Batch) -> Tensor:
        labels = batch.path_length_labels
        ws = mixed_styles(self.generator, labels[: max(len(labels) // 2, 1)], self.config.style_mixing)
        return path_length_penalty(self.generator.synthesis(ws), ws, self.path_length_mean)

    def discriminator_loss(self, batch: Batch) -> Tensor:
        fake = self._fake_logits(batch.discriminator_labels)
        real = self._real_logits(batch.images / 127.5 - 1, batch.labels)
        return (F.softplus(fake) + F.softplus(-real)).mean()

    def r1_loss(self, batch: Batch) -> Tensor:
        images = (batch.images / 127.5 - 1).requires_grad_()
        return r1_penalty(self._real_logits(images, batch.labels), images)

    def _fake_logits(self, labels: Tensor) -> Tensor:
        images = self.generator.synthesis(mixed_styles(self.generator, labels, self.config.style_mixing))
        return self.discriminator(self.augment(images), labels)

    def _real_logits(self, images: Tensor, labels: Tensor) -> Tensor:
        logits = self.discriminator(self.augment(images), labels)
        signs = logits.detach().sign().nan_to_num()
        self.real_signs.add_(torch.stack([signs, torch.ones_like(signs)]).sum(1))
        return logits

    def setup(self, stage: str) -> None:
        if self.trainer.precision != "32-true":
            raise ValueError(
                "These networks choose a number format for each block themselves. "
                'Leave the Trainer\'s precision at "32-true", and put `precision: bf16` in the settings.'
            )
        # The ranks start from the same weights, but must not draw the same latents.
        entropy = [self.config.seed, self.global_rank, self.images_seen]
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        # Not at the end of a batch: callbacks save checkpoints there before the module's own hook runs.
        if self.global_step and self.global_step % AGREE_EVERY == 0:
            self._agree()
        self.images_seen += self.config.batch

    def _agree(self) -> None:
        """Averages the running statistics over the ranks in one collective, and steers ADA's p by them."""
        statistics = self.real_signs, self.path_length_mean, self.generator.mapping.w_avg
        means = self.trainer.strategy.reduce(torch.cat([each.flatten() for each in statistics]), reduce_op="mean")
        for each, mean in zip(statistics, means.split([each.numel() for each in statistics]), strict=True):
            each.copy_(mean.view_as(each))
        overfitting = self.real_signs[0] / self.real_signs[1].clamp(min=1)
        self.real_signs.zero_()
        logged = {
            "kimg": self.images_seen / 1000,
            "real_sign": overfitting,
            "path_length": self.path_length_mean.clone(),
        }
        if isinstance(self.augment, Augment):
            if self.config.aug == "ada":
                step = AGREE_EVERY * self.config.batch / (self.config.ada_kimg * 1000)
                self.augment.p.add_((overfitting - self.config.target).sign(), alpha=step).clamp_(0, 1)
            logged["augment_p"] = self.augment.p.clone()
        self.log_dict({f"progress/{name}": value for name, value in logged.items()}, batch_size=1)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["images_seen"] = self.images_seen

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.images_seen = checkpoint["images_seen"]
        self.restored_lr = checkpoint["hyper_parameters"]["settings"]["lr"]

    def on_train_start(self) -> None:
        # A resumed run has just restored its old learning rates and its old p.
        for optimizer in self.trainer.optimizers:
            for group in optimizer.param_groups:
                group["lr"] *= self.config.lr / self.restored_lr
        self.restored_lr = self.config.lr
        if isinstance(self.augment, Augment) and self.config.aug == "fixed":
            self.augment.p.fill_(self.config.p)
