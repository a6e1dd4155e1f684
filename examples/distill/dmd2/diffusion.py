"""What a diffusers model is made of, and the arithmetic of its noise."""

import contextlib
from typing import Any

import torch
from diffusers import DDIMScheduler, DDPMPipeline, DDPMScheduler, UNet2DModel
from torch import Tensor, nn


class Diffusion:
    """A pipeline or a bare UNet, by its name on the Hub or its folder. This reads only the configs.

    At timestep t, an image x becomes `alpha * x + sigma * noise`.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.subfolder, unet = find_config(UNet2DModel, name, "unet")
        if not unet:
            raise ValueError(f"Found no UNet in {name}. Give the folder or Hub name of a diffusers model.")
        conditional = unet.get("num_class_embeds") or unet.get("class_embed_type")
        if unet.get("_class_name") != "UNet2DModel" or conditional:
            raise ValueError(f"{name} is not an unconditional UNet2DModel, and this example passes no condition.")
        if not (size := unet.get("sample_size")) or not unet.get("mid_block_type", "default"):
            raise ValueError(f"The UNet of {name} needs a sample_size and a mid block.")
        self.shape = (unet["in_channels"], *((size, size) if isinstance(size, int) else size))
        self.is_latent = bool({"vae", "vqvae"} & find_config(DDPMPipeline, name)[1].keys())

        _, config = find_config(DDIMScheduler, name, "scheduler")
        self.has_scheduler = bool(config)
        if config and "beta_schedule" not in config:
            raise ValueError(f"{name} has a {config.get('_class_name')}. This example needs betas, as DDPM has.")
        with torch.device("cpu"):  # Also when `gan-zero plan` builds on the meta device.
            betas = DDPMScheduler.from_config(config).betas.tolist()  # It knows more beta schedules than DDIM does.
            options = {"trained_betas": betas, "rescale_betas_zero_snr": False, "timestep_spacing": "trailing"}
            self.scheduler = DDIMScheduler.from_config(config, **options)
        self.prediction_type = self.scheduler.config.prediction_type
        self.alphas, self.sigmas = self.scheduler.alphas_cumprod.sqrt(), (1 - self.scheduler.alphas_cumprod).sqrt()

    def load_unet(self) -> UNet2DModel:
        return UNet2DModel.from_pretrained(self.name, subfolder=self.subfolder)

    def timestep_at(self, noise_to_signal: float) -> int:
        return int((self.sigmas / self.alphas - noise_to_signal).abs().argmin())

    def add_noise(self, image: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        alpha, sigma = self._scales(t)
        return alpha * image + sigma * noise

    def predict(self, unet: nn.Module, noisy: Tensor, t: Tensor) -> Tensor:
        """Return the UNet's prediction in fp32, without the variance that some UNets predict too."""
        return unet(noisy.to(unet.dtype), t).sample[:, : self.shape[0]].float()

    def target(self, image: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        """What the UNet should predict."""
        alpha, sigma = self._scales(t)
        return {"epsilon": noise, "v_prediction": alpha * noise - sigma * image, "sample": image}[self.prediction_type]

    def to_image(self, prediction: Tensor, noisy: Tensor, t: Tensor) -> Tensor:
        """The clean image that a prediction implies."""
        alpha, sigma = self._scales(t)
        if self.prediction_type == "epsilon":
            return (noisy - sigma * prediction) / alpha
        return alpha * noisy - sigma * prediction if self.prediction_type == "v_prediction" else prediction

    @torch.no_grad()
    def sample(self, unet: nn.Module, noise: Tensor, steps: int) -> Tensor:
        self.scheduler.set_timesteps(steps)
        for t in self.scheduler.timesteps:
            noise = self.scheduler.step(self.predict(unet, noise, t), t, noise).prev_sample
        return noise

    def one_step_scheduler(self, timestep: int) -> DDIMScheduler:
        """The teacher's schedule, cut off so that a pipeline's single step starts at `timestep`."""
        betas = self.scheduler.betas[: timestep + 1].tolist()
        options = {"prediction_type": self.prediction_type, "timestep_spacing": "trailing", "clip_sample": False}
        return DDIMScheduler(num_train_timesteps=len(betas), trained_betas=betas, **options)

    def _scales(self, t: Tensor) -> tuple[Tensor, Tensor]:
        # These are no buffers, because bf16-true would round buffers.
        self.alphas, self.sigmas = self.alphas.to(t.device), self.sigmas.to(t.device)
        return self.alphas[t].view(-1, 1, 1, 1), self.sigmas[t].view(-1, 1, 1, 1)


def find_config(kind: Any, name: str, subfolder: str | None = None) -> tuple[str | None, dict[str, Any]]:
    """Return a part's subfolder and config. A pipeline has subfolders; older ones and bare UNets have none."""
    for place in dict.fromkeys([subfolder, None]):
        with contextlib.suppress(OSError):
            return place, kind.load_config(name, subfolder=place)
    return None, {}
