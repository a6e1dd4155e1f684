"""Fréchet distance between generated images and the whole data set, spread across the ranks."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from pytorch_lightning.strategies import ParallelStrategy
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset
from torchmetrics.image.fid import FrechetInceptionDistance
from tqdm import tqdm

from .cache import cache_path, writing
from .data import ImageDataset
from .features import INCEPTION
from .generator import Generator
from .hardware import tf32
from .pictures import to_bytes

STANDARD_SAMPLES = 50_000
_REAL_STATE = ("real_features_sum", "real_features_cov_sum", "real_features_num_samples")


def _fingerprint(network: nn.Module) -> str:
    digest = hashlib.sha256(repr(network).encode())
    for tensor in network.state_dict().values():
        digest.update(tensor.flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


class FID:
    def __init__(
        self,
        dataset: ImageDataset,
        network: nn.Module,
        *,
        name: str,
        samples: int = STANDARD_SAMPLES,
        batch: int = 32,
        workers: int = 0,
    ) -> None:
        self.dataset, self.samples, self.batch, self.workers = dataset, samples, batch, workers
        self.cache = cache_path(
            "fid.safetensors", dataset.source.version, dataset.resolution, dataset.channels, name, _fingerprint(network)
        )
        with torch.no_grad():
            self.metric = FrechetInceptionDistance(network, input_img_size=(3, dataset.resolution, dataset.resolution))
        comparable = name == INCEPTION and samples == STANDARD_SAMPLES
        self.tag = "fid/inception" if comparable else f"fid_not_comparable/{name}"
        self.method: dict[str, Any] = {
            "network": name,
            "fakes": samples,
            "reals": len(dataset),
            "comparable": comparable,
            "note": f"{name}, {samples} samples{'' if comparable else '; not comparable with published FID'}",
        }

    @torch.no_grad()
    def measure(self, generator: Generator, strategy: ParallelStrategy) -> float:
        """Collective. Every measurement uses the same latents, and training's random numbers are left alone."""
        device = strategy.root_device
        rank, ranks = strategy.global_rank, strategy.world_size
        self.metric.to(device).reset()
        # TF32 would make the score depend on the GPU.
        with torch.random.fork_rng([device] if device.type == "cuda" else []), tf32(False):
            self._take_reals(strategy)
            torch.manual_seed(rank)
            draws = np.random.default_rng(0).integers(len(self.dataset), size=self.samples)[rank::ranks]
            labels = (
                self.dataset.labels(draws[i : i + self.batch]).to(device) for i in range(0, len(draws), self.batch)
            )
            width = generator.architecture.latent_dim
            fakes = (to_bytes(generator(torch.randn(len(each), width, device=device), each)) for each in labels)
            self._take(fakes, self.samples, strategy, real=False)
        value = self.metric.compute().item()
        self.metric.cpu()
        return value

    def _take_reals(self, strategy: ParallelStrategy) -> None:
        """Leaves the statistics on rank 0 alone, because `compute` sums over the ranks."""
        if strategy.broadcast(self.cache.exists()):
            state = load_file(self.cache) if strategy.is_global_zero else {}
        else:
            share = Subset(self.dataset, range(strategy.global_rank, len(self.dataset), strategy.world_size))
            self._take(DataLoader(share, self.batch, num_workers=self.workers), len(self.dataset), strategy, real=True)
            state = {
                name: strategy.reduce(getattr(self.metric, name), reduce_op="sum").cpu().clone() for name in _REAL_STATE
            }
            self.metric.reset()
            if strategy.is_global_zero:
                with writing(self.cache) as temporary:
                    save_file(state, temporary)
        if strategy.is_global_zero:
            for name in _REAL_STATE:
                getattr(self.metric, name).copy_(state[name])

    def _take(self, batches: Iterable[Tensor], total: int, strategy: ParallelStrategy, *, real: bool) -> None:
        title = f"FID, {'real' if real else 'generated'} images"
        with tqdm(
            desc=title, total=total, unit="img", leave=False, mininterval=1, disable=not strategy.is_global_zero
        ) as bar:
            for images in batches:
                self.metric.update(images.to(strategy.root_device).expand(-1, 3, -1, -1), real=real)
                bar.update(min(len(images) * strategy.world_size, total - bar.n))
