"""Fréchet distance between generated images and the whole data set, spread across the ranks."""

from collections.abc import Iterable

import torch
from pytorch_lightning.strategies import ParallelStrategy
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset
from torchmetrics.image.fid import FrechetInceptionDistance
from tqdm import tqdm

from .cache import cache_path, writing
from .data import ImageDataset
from .features import STANDARD_SAMPLES, fingerprint
from .generator import Generator
from .hardware import tf32
from .scores import describe_method, fake_images

_REAL_STATE = ("real_features_sum", "real_features_cov_sum", "real_features_num_samples")


class FID:
    """Measures a generator's FID against a data set, whose statistics it caches."""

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
            "fid.safetensors", dataset.source.version, dataset.resolution, dataset.channels, name, fingerprint(network)
        )
        with torch.no_grad():
            self.metric = FrechetInceptionDistance(network, input_img_size=(3, dataset.resolution, dataset.resolution))
        self.method = describe_method(name, fakes=samples, reals=len(dataset))
        self.tag = "fid/inception" if self.method["comparable"] else f"fid_not_comparable/{name}"

    @torch.no_grad()
    def measure(self, generator: Generator, strategy: ParallelStrategy) -> float:
        """Return the generator's FID.

        Collective. It always uses the same latents, and leaves training's random numbers alone.
        """
        device = strategy.root_device
        rank, ranks = strategy.global_rank, strategy.world_size
        self.metric.to(device).reset()
        # TF32 would make the score depend on the GPU.
        with torch.random.fork_rng([device] if device.type == "cuda" else []), tf32(False):
            self._take_reals(strategy)
            fakes = fake_images(generator, self.dataset, self.samples, self.batch, rank, ranks)
            self._take(fakes, self.samples, strategy, real=False)
        value = self.metric.compute().item()
        self.metric.cpu()
        return value

    def _take_reals(self, strategy: ParallelStrategy) -> None:
        """Get the statistics of the real images, on rank 0 alone, because `compute` sums over the ranks."""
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
