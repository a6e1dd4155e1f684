"""Tensors and their storages. Savers such as `torch.save` and safetensors write a storage, not just its tensor."""

import collections
from collections.abc import Iterable

from torch import Tensor

from gan_zero.torch_private import count_sharers, storage_id


def with_own_storage(view: Tensor) -> Tensor:
    """Return a tensor on the memory of a contiguous view, with a storage of exactly its size.

    That storage keeps the view's alive. `record_stream` has no effect on it.
    """
    start = int(view.storage_offset()) * view.itemsize
    return view.new_empty(0).set_(view.untyped_storage()[start : start + view.nbytes], 0, view.shape, view.stride())


def aliased(params: Iterable[Tensor]) -> set[Tensor]:
    """Return those of these parameters whose storage is also held by another tensor, or by another process."""
    storages = {param: storage_id(param) for param in params if param.numel()}
    counts = collections.Counter(storages.values())
    return {
        param
        for param, storage in storages.items()
        if count_sharers(param) > counts[storage] or (param.is_cpu and param.is_shared())
    }
