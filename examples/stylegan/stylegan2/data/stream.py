"""The endless order of training images.

Which image comes at each position depends on the seed alone. So the count of images seen is the loader's whole
state, and a run resumes in order with any batch size, number of ranks or number of workers.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from .dataset import ImageDataset


class Batch(NamedTuple):
    """One rank's images and labels for an iteration."""

    images: Tensor  # uint8 [N, C, H, W]
    labels: Tensor  # [N, label_dim]
    # Drawn from the data afresh, for the fakes of each phase.
    generator_labels: Tensor
    path_length_labels: Tensor
    discriminator_labels: Tensor


class Stream(Dataset[Batch]):
    """The training images in their order.

    Indexed by a range of positions. Each pass holds every image once, and with `mirror` its mirror image too.
    """

    def __init__(self, dataset: ImageDataset, *, seed: int, mirror: bool) -> None:
        self.dataset, self.seed = dataset, seed
        self.pass_length = len(dataset) * (2 if mirror else 1)
        self._pass, self._order = -1, np.empty(0, np.int64)

    def _item_at(self, position: int) -> int:
        number, offset = divmod(position, self.pass_length)
        if number != self._pass:
            self._pass, self._order = (
                number,
                np.random.default_rng([self.seed, 0, number]).permutation(self.pass_length),
            )
        return int(self._order[offset])

    def __getitem__(self, positions: range) -> Batch:
        mirrored, indices = np.divmod([self._item_at(position) for position in positions], len(self.dataset))
        images = [
            self.dataset[i].flip(2) if flip else self.dataset[i] for i, flip in zip(indices, mirrored, strict=True)
        ]
        drawn = np.random.default_rng([self.seed, 1, positions.start]).integers(
            len(self.dataset), size=(3, len(positions))
        )
        return Batch(torch.stack(images), self.dataset.labels(indices), *(self.dataset.labels(row) for row in drawn))


class _Shares:
    """One rank's part of each batch."""

    def __init__(self, start: int, batch: int, rank: int, ranks: int) -> None:
        self.size, self.batch = batch // ranks, batch
        self.first = start + rank * self.size

    def __iter__(self) -> Iterator[range]:
        return (range(first, first + self.size) for first in itertools.count(self.first, self.batch))


def training_loader(
    dataset: ImageDataset,
    *,
    batch: int,
    seed: int = 0,
    mirror: bool = False,
    start: int = 0,
    rank: int = 0,
    ranks: int = 1,
    workers: int = 0,
    pin_memory: bool = False,
) -> DataLoader[Batch]:
    """Return this rank's loader. `batch` is over all ranks, and `start` is the number of images seen so far."""
    return DataLoader(
        Stream(dataset, seed=seed, mirror=mirror),
        batch_size=None,
        sampler=_Shares(start, batch, rank, ranks),
        num_workers=workers,
        pin_memory=pin_memory,
        generator=torch.Generator(),  # or the loader would draw from the generator that training uses
    )
