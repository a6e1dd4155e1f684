"""The losses of DMD2: Yin et al. 2024, "Improved Distribution Matching Distillation for Fast Image Synthesis"."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import mse_loss, softplus

from gan_zero import GANZeroModule

from .diffusion import Diffusion
from .networks import Critic, trainable_copy


class Distillation(GANZeroModule):
    """Distils a teacher into a one-step student.

    A batch is real images, or a seed from which the teacher draws them. `train.py --help` explains the arguments.
    """

    players = ("student", "critic")

    def __init__(
        self,
        teacher: str,
        lora: int = 0,
        timestep: int | None = None,
        lr: float = 1e-5,
        gan_weight: float = 3e-3,
        teacher_steps: int = 25,
        checkpoint_activations: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__(schedule=Path(__file__).with_name("schedule.yaml"))
        self.diffusion = Diffusion(teacher)
        # The last timestep is a poor start. There the teacher draws the mean image whatever the noise, and a UNet that
        # predicts noise has its errors multiplied by sigma / alpha, which is 157 for DDPM.
        timestep = self.diffusion.timestep_at(noise_to_signal=2.5) if timestep is None else timestep
        if not 0 <= timestep < len(self.diffusion.scheduler):
            raise ValueError(f"--timestep must be from 0 to {len(self.diffusion.scheduler) - 1}, not {timestep}.")
        self.save_hyperparameters()
        self.hparams.timestep = timestep
        self.teacher_samples: dict[tuple[int, int], Tensor] = {}

    def configure_model(self) -> None:
        """Load the teacher, and build the other networks. At stage 3, they go straight into shards."""
        if hasattr(self, "teacher"):
            return
        torch.manual_seed(self.hparams.seed)
        self.teacher = self.diffusion.load_unet().requires_grad_(False)  # In eval mode, so no copy has dropout.
        self.student = trainable_copy(self.teacher, self.hparams.lora)
        self.critic = Critic(trainable_copy(self.teacher, self.hparams.lora), self.diffusion)
        if self.hparams.checkpoint_activations:
            self.student.enable_gradient_checkpointing()
            self.critic.unet.enable_gradient_checkpointing()

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        trained = ([p for p in getattr(self, name).parameters() if p.requires_grad] for name in self.players)
        return [torch.optim.Adam(weights, self.hparams.lr, betas=(0.0, 0.99)) for weights in trained]

    def on_train_start(self) -> None:
        if self.global_step == 0:  # Each rank draws its own noise. A resumed run has its generators back already.
            torch.manual_seed((self.hparams.seed << 16) + 1 + self.global_rank)

    def shared_forward(self, batch: Tensor | tuple[int, int]) -> Tensor:
        """The real images. For a seed and a count, the teacher draws them once, and they stay in host memory."""
        if isinstance(batch, Tensor):
            return batch.float()
        if batch not in self.teacher_samples:
            seed, count = batch
            noise = torch.randn(count, *self.diffusion.shape, generator=torch.Generator().manual_seed(seed))
            images = self.diffusion.sample(self.teacher, noise.to(self.device), self.hparams.teacher_steps)
            self.teacher_samples[batch] = images.cpu()
        return self.teacher_samples[batch].to(self.device)

    def forward(self, noise: Tensor) -> Tensor:
        """The student's images, in one step."""
        t = torch.full((len(noise),), self.hparams.timestep, device=noise.device)
        return self.diffusion.to_image(self.diffusion.predict(self.student, noise, t), noise, t)

    def critic_loss(self, real: Tensor) -> Iterator[Tensor]:
        """Denoise the student's samples, and tell them from real images. Each half frees its own activations."""
        fake = self(torch.randn_like(real))
        noisy, noise, t = self.diffuse(fake)
        prediction, logit = self.critic(noisy, t)
        denoising = mse_loss(prediction, self.diffusion.target(fake, noise, t))
        yield denoising + self.hparams.gan_weight * softplus(logit).mean()

        noisy, _, t = self.diffuse(real)
        yield self.hparams.gan_weight * softplus(-self.critic(noisy, t)[1]).mean()

    def student_loss(self, real: Tensor) -> Tensor:
        """Move each sample towards what the teacher makes of it, and away from what the critic does."""
        fake = self(torch.randn_like(real))
        noisy, _, t = self.diffuse(fake, margin=0.02)
        prediction, logit = self.critic(noisy, t)
        with torch.no_grad():
            by_critic = self.diffusion.to_image(prediction, noisy, t)
            by_teacher = self.diffusion.to_image(self.diffusion.predict(self.teacher, noisy, t), noisy, t)
            # The difference of the two scores, which is the gradient of KL(student || teacher) at the sample. Dividing
            # by the teacher's error gives it a like size at every timestep.
            gradient = (by_critic - by_teacher) / (fake - by_teacher).abs().mean((1, 2, 3), keepdim=True)
        matching = mse_loss(fake, fake.detach() - gradient) / 2  # Its gradient is `gradient`, averaged.
        return matching + self.hparams.gan_weight * softplus(-logit).mean()

    def diffuse(self, images: Tensor, margin: float = 0.0) -> tuple[Tensor, Tensor, Tensor]:
        """Noisy images, their noise, and their timesteps, which keep this share of the schedule from either end."""
        count = len(self.diffusion.scheduler)
        t = torch.randint(round(margin * count), count - round(margin * count), (len(images),), device=images.device)
        noise = torch.randn_like(images)
        return self.diffusion.add_noise(images, noise, t), noise, t
