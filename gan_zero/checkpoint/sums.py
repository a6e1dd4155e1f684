"""Reading the partial sums of gradients that a checkpoint holds if it was saved in the middle of `accumulate`.

They are saved as the ranks held them. A gradient is the mean over the ranks of what each had yet to reduce, plus the
mean over the replicas of what each had reduced. A part that is missing counts as zero.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from gan_zero.checkpoint.keys import group_keys, sum_key
from gan_zero.checkpoint.reader import Reader

SUMS = "sums"  # The section.
LIGHTNING_SUMS = "gan_zero_sums"  # The entry of an ordinary Lightning checkpoint, which has whole gradients.


def local_key(label: str, rank: int, name: str) -> str:
    """Return the key of a rank's own gradient, which it has yet to reduce."""
    return sum_key(label, f"rank-{rank}", name)


def reduced_key(label: str, replica: int, name: str) -> str:
    """Return the key of the gradient that one replica's ranks have reduced among themselves."""
    return sum_key(label, f"replica-{replica}", name)


@dataclasses.dataclass
class SavedSum:
    """One phase's sum in a checkpoint."""

    reader: Reader
    label: str
    progress: dict[str, Any]  # Its `players`, `accumulate` and `count`.
    layout: dict[str, int]  # The `stage`, `ranks` and `replicas` of the run that saved it.
    shapes: dict[str, tuple[int, ...]]  # Of the gradients, by the names of their parameters.

    def read(self, name: str, start: int, count: int) -> Tensor:
        """Add up the parts of a gradient, and return these elements of it, flat, in at least fp32."""
        ranks, replicas, tensors = self.layout["ranks"], self.layout["replicas"], self.reader.tensors
        divisors = {local_key(self.label, rank, name): ranks for rank in range(ranks)}
        divisors |= {reduced_key(self.label, replica, name): replicas for replica in range(replicas)}
        total = torch.zeros(count, dtype=torch.float32, device="cpu")
        for key in filter(tensors.__contains__, divisors):
            part = total.new_empty(count, dtype=torch.promote_types(tensors[key].dtype, torch.float32))
            self.reader.read_into(key, start, part)
            total = part.div_(divisors[key]).add_(total)
        return total


def saved_sums(reader: Reader) -> list[SavedSum]:
    """List a checkpoint's partial sums, without reading their tensors."""
    if SUMS not in reader.sections:
        return []
    keys, sums = group_keys(reader.tensors, SUMS), []
    for label, progress in reader.state(SUMS).items():
        shapes = {path.partition("/")[2]: tuple(reader.tensors[key].shape) for path, key in keys.get(label, {}).items()}
        sums.append(SavedSum(reader, label, progress, progress.pop("layout"), shapes))
    return sums


def whole_sums(reader: Reader) -> dict[str, Any]:
    """Return the entry `LIGHTNING_SUMS`: by label, each sum's progress and its `gradients` by name."""
    sums = {}
    for saved in saved_sums(reader):
        shapes = saved.shapes.items()
        gradients = {name: saved.read(name, 0, torch.Size(shape).numel()).view(shape) for name, shape in shapes}
        sums[saved.label] = saved.progress | {"gradients": gradients}
    return sums
