"""Finding where a sample's result depends on the other samples, so that splitting the batch would change it."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gan_zero.memory.activations.lines import users_line
from gan_zero.torch_private import in_backward, schema_of, storage_id

_REDUCTIONS = {"sum", "mean", "var", "std", "var_mean", "std_mean", "amax", "amin", "linalg_vector_norm", "logsumexp"}


class Mixing:
    """Follows the operators of a phase, and keeps in `found` the first that mixes samples.

    That is batch norm in training, or a reduction over the samples whose result is then combined with each sample, as
    in minibatch-stddev. The mean that ends a loss is neither.
    """

    def __init__(self) -> None:
        self.found: str | None = None
        self.rows: set[int] = set()  # The number of samples in the batch, and in the running network's input.
        self._data: dict[int, str | None] = {}  # The storages that depend on samples, with any reduction over them.

    def add(self, tensor: Tensor) -> None:
        """Note that a tensor holds samples."""
        self._data.setdefault(storage_id(tensor), None)

    def follow(self, func: Any, args: Any, kwargs: Any, inputs: Sequence[Tensor], new: Sequence[Tensor]) -> None:
        """Take in one operator, and the `new` tensors that it has allocated."""
        data = [(tensor, self._data[key]) for tensor in inputs if (key := storage_id(tensor)) in self._data]
        reduced = None
        if data and not in_backward():
            named = dict(zip((argument.name for argument in schema_of(func).arguments), args, strict=False)) | kwargs
            name, dims = func.overloadpacket.__name__, self._sample_dims(inputs[0])
            reduced = next((where for _, where in data if where), None)
            if reduced and any(not where and self._sample_dims(tensor) for tensor, where in data):
                self.found, reduced = self.found or reduced, None
            elif dims and "batch_norm" in name and named.get("training", name.endswith("with_update")):
                self.found = self.found or f"BatchNorm mixes the samples, at {users_line()}"
            elif dims and name in _REDUCTIONS and any(dim % inputs[0].ndim < dims for dim in named.get("dim") or [0]):
                reduced = reduced or f"A `{name}` over the samples flows back into each, from {users_line()}"
        for tensor in new:
            if data or torch.Tag.nondeterministic_seeded in func.tags:
                self._data[storage_id(tensor)] = reduced
            else:
                self._data.pop(storage_id(tensor), None)  # The id may be that of a storage that is gone.

    def _sample_dims(self, tensor: Tensor) -> int:
        """Return how many leading dimensions count the samples: one, or more if they were put in groups, or none."""
        counts = enumerate(itertools.accumulate(tensor.shape, operator.mul), 1)
        return next((dims for dims, count in counts if count in self.rows), 0)
