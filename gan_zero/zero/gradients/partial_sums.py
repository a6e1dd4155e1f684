"""The gradients that a phase keeps until its update, outside `p.grad`, where no other phase or hook disturbs them.

They stay in the form that backward left them in: unreduced at stages 0 and 1, and not yet averaged over the replicas.
"""

import dataclasses
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from gan_zero.zero.gradients import fp32_sums
from gan_zero.zero.gradients.all_reduce import Gradients
from gan_zero.zero.gradients.reduce_scatter import ShardedGradients
from gan_zero.zero.gradients.storage import PendingGradient
from gan_zero.zero.layout import HALF
from gan_zero.zero.tensor import storage_of


@dataclasses.dataclass(eq=False)
class PartialSum:
    """The gradients of a phase's `count` runs since its last update, by parameter."""

    players: tuple[str, ...]
    accumulate: int
    count: int
    gradients: dict[Tensor, Tensor]

    @classmethod
    def from_progress(cls, progress: dict[str, Any], gradients: dict[Tensor, Tensor]) -> "PartialSum":
        return cls(tuple(progress["players"]), progress["accumulate"], progress["count"], gradients)

    def progress(self) -> dict[str, Any]:
        """Return all but the gradients, for a checkpoint."""
        return {"players": list(self.players), "accumulate": self.accumulate, "count": self.count}


def take_gradients(params: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """Move these parameters' gradients out of `p.grad`."""
    gradients = {param: param.grad for param in params if param.grad is not None}
    for param in gradients:
        param.grad = None
    return gradients


def put_back(gradients: dict[Tensor, Tensor], owner: Gradients) -> None:
    """Undo `take_gradients`. `owner` reduces them now, and may be a new one if the optimizers have changed since."""
    for param, gradient in gradients.items():
        param.grad = gradient
        if isinstance(storage := storage_of(gradient), PendingGradient):
            storage.owner = weakref.ref(owner)
    if isinstance(owner, ShardedGradients):
        owner.forget_norms()


@torch.no_grad()
def as_gradient(param: Tensor, values: Tensor) -> Tensor:
    """Return a copy of whole `values` that fits `param.grad`. Behind one in half precision is its fp32 sum."""
    gradient = torch.empty_like(param)
    if param.dtype in HALF and values.dtype not in HALF:
        fp32_sums.assign(gradient, values.to(gradient.device, torch.float32, copy=True))
    else:
        gradient.copy_(values)
    return gradient
