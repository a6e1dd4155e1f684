"""The tokenizer, and the two networks that judge its copies. Images are [N, C, H, W], from -1 to 1."""

from itertools import pairwise
from pathlib import Path
from typing import Self

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from .config import Architecture


def conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, padding=(kernel - 1) // 2)


def activated_conv(inputs: int, outputs: int, kernel: int = 3) -> list[nn.Module]:
    return [nn.GroupNorm(4, inputs), nn.SiLU(), conv(inputs, outputs, kernel)]


class Residual(nn.Sequential):
    """Two convolutions, added to their input."""

    def __init__(self, width: int) -> None:
        super().__init__(*activated_conv(width, width), *activated_conv(width, width))

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Codebook(nn.Module):
    """Replaces each vector by the nearest code. Both have few dimensions and length 1, which keeps codes in use."""

    def __init__(self, codes: int, dim: int) -> None:
        super().__init__()
        self.codes = nn.Parameter(F.normalize(torch.randn(codes, dim), dim=1))

    def forward(self, latents: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Return the codes [N, D, h, w], their indices [N, h, w], and the two terms that draw them to the latents."""
        with torch.autocast(latents.device.type, enabled=False):  # bf16 can't tell neighbouring codes apart.
            latents = F.normalize(latents.float(), dim=1)
            indices = torch.einsum("ndhw,kd->nhwk", latents.detach(), F.normalize(self.codes.detach(), dim=1)).argmax(3)
        codes = self.look_up(indices)
        terms = {"codebook": F.mse_loss(codes, latents.detach()), "commitment": F.mse_loss(latents, codes.detach())}
        return codes.detach() + (latents - latents.detach()), indices, terms  # The gradient passes straight through.

    def look_up(self, indices: Tensor) -> Tensor:
        return F.normalize(F.embedding(indices, self.codes), dim=3).permute(0, 3, 1, 2)


class Tokenizer(nn.Module):
    """Turns images into grids of indices and back. Any height and width that are multiples of the stride will do."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        channels, widths, dim = architecture.channels, architecture.widths, architecture.code_dim

        self.encoder = nn.Sequential(conv(channels, widths[0]))
        for fine, coarse in pairwise(widths):
            self.encoder.extend([conv(fine, coarse, 4, stride=2), Residual(coarse)])
        self.encoder.extend(activated_conv(widths[-1], dim, 1))

        self.codebook = Codebook(architecture.codes, dim)

        self.decoder = nn.Sequential(conv(dim, widths[-1]), Residual(widths[-1]))
        for coarse, fine in pairwise(reversed(widths)):
            self.decoder.extend([nn.Upsample(scale_factor=2), conv(coarse, fine), Residual(fine)])
        self.decoder.extend(activated_conv(widths[0], channels))

    def forward(self, images: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the images' copies, and the codebook's terms of the loss."""
        codes, _, terms = self.codebook(self.encoder(images))
        return self.decoder(codes), terms

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        """Return the indices, as [N, H / stride, W / stride]."""
        stride = self.architecture.stride
        if any(side % stride for side in images.shape[2:]):
            raise ValueError(f"The height and width must be multiples of {stride}, not {tuple(images.shape[2:])}.")
        return self.codebook(self.encoder(images))[1]

    @torch.no_grad()
    def decode(self, indices: Tensor) -> Tensor:
        """Return the images that these indices stand for."""
        return self.decoder(self.codebook.look_up(indices)).clamp(-1, 1)

    def save(self, path: Path) -> None:
        """Write the weights and the architecture to one safetensors file."""
        save_file(self.state_dict(), path, {"architecture": self.architecture.model_dump_json()})

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a file that `save` wrote."""
        try:
            with safe_open(path, "pt") as file:
                architecture = (file.metadata() or {})["architecture"]
        except (SafetensorError, KeyError, OSError) as error:
            raise ValueError(f"Can't read {path} as a tokenizer ({error!r}). Give a tokenizer.safetensors.") from None
        tokenizer = cls(Architecture.model_validate_json(architecture))
        tokenizer.load_state_dict(load_file(path))
        return tokenizer.eval()


class PatchDiscriminator(nn.Sequential):
    """Scores overlapping patches. It has group norm, so that a score doesn't depend on the rest of the batch."""

    def __init__(self, channels: int, widths: list[int]) -> None:
        super().__init__(conv(channels, widths[0], 4, stride=2), nn.LeakyReLU(0.2))
        for fine, coarse in pairwise(widths):
            self.extend([conv(fine, coarse, 4, stride=2), nn.GroupNorm(4, coarse), nn.LeakyReLU(0.2)])
        self.append(conv(widths[-1], 1))


class PerceptualDistance(nn.Module):
    """LPIPS without its learned weights, on the first three feature maps of a frozen timm model."""

    def __init__(self, name: str) -> None:
        super().__init__()
        source = f"local-dir:{name}" if Path(name).is_dir() else f"hf-hub:{name}"
        try:
            import timm

            self.network = timm.create_model(source, pretrained=True, features_only=True, out_indices=(0, 1, 2))
        except Exception as error:  # The hub, its HTTP client and timm each have their own kinds.
            raise ValueError(
                f'Can\'t load the perceptual network "{name}": {error}\nInstall timm, and set `perceptual` to a timm '
                "model on Hugging Face or in a folder. To train without one, set it to null and remove its term."
            ) from error
        for key in ("mean", "std"):
            self.register_buffer(key, torch.tensor(self.network.pretrained_cfg[key]).view(-1, 1, 1), persistent=False)
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)  # Batch norm keeps its pretrained statistics.

    def features(self, images: Tensor) -> list[Tensor]:
        pixels = ((images + 1) / 2 - self.mean) / self.std  # This also broadcasts grey to three channels.
        return [F.normalize(maps, dim=1, eps=1e-4) for maps in self.network(pixels)]

    def forward(self, copies: Tensor, images: Tensor) -> Tensor:
        pairs = zip(self.features(copies), self.features(images), strict=True)
        return torch.stack([(ours - theirs).square().sum(1).mean() for ours, theirs in pairs]).mean()
