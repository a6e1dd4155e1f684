"""Tensors that are still on disk, so that a rank can read only its own elements of them."""

import functools
from typing import Any

import torch
from torch import Tensor

from gan_zero import torch_private
from gan_zero.checkpoint import Reader
from gan_zero.zero.gradients.placeholders import Placeholder
from gan_zero.zero.weights.replicated import Source


class Stored(Placeholder):
    """A tensor that is still on disk. A hook that edits the state dict may use it like any other."""

    reader: Reader
    key: str
    loaded: Tensor | None

    @classmethod
    def of(cls, reader: Reader, key: str) -> "Stored":
        info = reader.tensors[key]
        stored: Any = torch_private.make_wrapper_subclass(cls, info.shape, dtype=info.dtype, device=torch.device("cpu"))
        stored.reader, stored.key, stored.loaded = reader, key, None
        return stored

    def values_or_raise(self) -> Tensor:
        if self.loaded is None:
            self.loaded = self.reader.read(self.key)
        return self.loaded

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return Stored.of(self.reader, self.key) if self.loaded is None else self.loaded.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.key} in {self.reader.path}>"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls.on_values(func, args, kwargs)


def source_of(tensor: Tensor) -> Source:
    """Reads runs of a tensor's elements: from the disk if it is `Stored`, and no hook has used it."""
    if isinstance(tensor, Stored) and tensor.loaded is None:
        return functools.partial(tensor.reader.read_into, tensor.key)

    def source(start: int, out: Tensor) -> None:
        out.copy_(tensor.detach().reshape(-1)[start : start + len(out)])

    return source
