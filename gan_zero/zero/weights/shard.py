"""Stage 3: the record of one sharded parameter."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from gan_zero.zero.adapters.partitioned import Partition

if TYPE_CHECKING:
    from gan_zero.zero.weights.store import Store


@dataclasses.dataclass(eq=False, repr=False)
class Shard:
    store: "Store"
    param: nn.Parameter
    name: str
    index: int
    partition: Partition
    stub: Tensor
    start: int
    size: int
    whole: Tensor | None = None
    arriving: Callable[[], None] | None = None
    binds: int = 0
    pins: int = 0  # Binds that outlast a forward. Only one rank may be using such a weight.
    edited: bool = False  # Or may be: `.data` was touched.
    private: bool = False  # Each rank has values of its own, which stay whole.
    version_at_bind: int = 0
    version_at_loan: int = 0
    updates: int = 0

    @property
    def owned(self) -> Tensor:
        return self.partition.tensor[: self.size]

    @property
    def is_copy(self) -> bool:
        """Whether the whole values are apart from the partition. On one rank they need not be."""
        assert self.whole is not None
        return self.whole.data_ptr() != self.partition.tensor.data_ptr()

    @property
    def may_be_edited(self) -> bool:
        """Since it was lent."""
        assert self.whole is not None
        return self.edited or self.whole._version != self.version_at_loan

    @property
    def is_referenced(self) -> bool:
        """Whether any tensor but this record's shares the whole values. The other reference is the storage object."""
        assert self.whole is not None
        return torch._C._storage_Use_Count(self.whole.untyped_storage()._cdata) > 2
