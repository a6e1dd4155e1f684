"""FID, KID, and precision and recall, from the features of real and generated images."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.kid import poly_mmd
from tqdm import tqdm

from .data import ImageDataset
from .features import INCEPTION, STANDARD_SAMPLES
from .generator import Generator
from .pictures import to_bytes

KID_SUBSETS, KID_SUBSET_SIZE = 100, 1000
NEIGHBOURS = 3
_DISTANCES_AT_ONCE = 2**25


def describe_method(network: str, *, fakes: int, reals: int) -> dict[str, Any]:
    comparable = network == INCEPTION and fakes == STANDARD_SAMPLES
    note = f"{network}, {fakes} samples{'' if comparable else '; not comparable with published FID'}"
    return {"network": network, "fakes": fakes, "reals": reals, "comparable": comparable, "note": note}


def fake_images(
    generator: Generator, dataset: ImageDataset, samples: int, batch: int, rank: int = 0, ranks: int = 1
) -> Iterator[Tensor]:
    """A rank's share, as uint8 batches: no truncation, random noise, and labels drawn from the data. Seeds torch."""
    device = generator.mapping.w_avg.device
    torch.manual_seed(rank)
    draws = np.random.default_rng(0).integers(len(dataset), size=samples)[rank::ranks]
    for start in range(0, len(draws), batch):
        labels = dataset.labels(draws[start : start + batch]).to(device)
        yield to_bytes(generator(torch.randn(len(labels), generator.architecture.latent_dim, device=device), labels))


def features_of(batches: Iterable[Tensor], network: nn.Module, device: torch.device, total: int, title: str) -> Tensor:
    """Return the features of the images as [N, features], on the CPU."""
    parts = []
    with tqdm(desc=title, total=total, unit="img", leave=False, delay=1) as bar:
        for images in batches:
            parts.append(network(images.to(device).expand(-1, 3, -1, -1)).reshape(len(images), -1).cpu())
            bar.update(len(images))
    return torch.cat(parts)


class _Given(nn.Identity):
    """A feature network for inputs that are features already."""

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.num_features = num_features


def fid(real: Tensor, fake: Tensor) -> dict[str, float]:
    """The Fréchet distance between two Gaussians (Heusel et al., 2017)."""
    metric = FrechetInceptionDistance(_Given(real.shape[1]))
    metric.update(real.cpu(), real=True)
    metric.update(fake.cpu(), real=False)
    return {"fid": metric.compute().item()}


def kid(real: Tensor, fake: Tensor) -> dict[str, float]:
    """The unbiased squared MMD with a cubic kernel, averaged over random subsets (Binkowski et al., 2018)."""
    size, draws = min(len(real), len(fake), KID_SUBSET_SIZE), np.random.default_rng(0)

    def subset(features: Tensor) -> Tensor:
        return features[draws.choice(len(features), size, replace=False)]

    return {"kid": torch.stack([poly_mmd(subset(real), subset(fake)) for _ in range(KID_SUBSETS)]).mean().item()}


def precision_recall(real: Tensor, fake: Tensor) -> dict[str, float]:
    """The share of fakes that lie among the reals, and of reals among the fakes (Kynkäänniemi et al., 2019)."""
    return {"precision": _share_among(fake, real), "recall": _share_among(real, fake)}


def _share_among(probes: Tensor, points: Tensor) -> float:
    """Return the share of probes that are as near to some point as that point's third neighbour."""
    inside = torch.zeros(len(probes), dtype=torch.bool, device=probes.device)
    for part in points.split(max(_DISTANCES_AT_ONCE // max(len(points), len(probes)), 1)):
        radii = torch.cdist(part, points).topk(NEIGHBOURS + 1, largest=False).values[:, -1:]  # the first is itself
        inside |= (torch.cdist(part, probes) <= radii).any(0)
    return inside.double().mean().item()


METRICS = {"fid": fid, "kid": kid, "pr": precision_recall}
