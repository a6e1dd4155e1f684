"""Stage 3: the record of one sharded parameter."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Stream, Tensor, nn

from gan_zero import torch_private
from gan_zero.torch_private import version_of
from gan_zero.zero.deepspeed.stage3 import Partition

SHARD = "_gan_zero_shard"  # The attribute under which a parameter holds its record.


class Owner(Protocol):
    """What a parameter asks of the coordinator that holds its shard."""

    def use(self, shards: Sequence["Shard"]) -> None: ...

    def find(self, tensor: Tensor) -> "Shard | None": ...

    def read(self, shard: "Shard") -> Tensor: ...

    def lend(self, shard: "Shard") -> Tensor: ...

    def lend_to_forward(self, shard: "Shard") -> Tensor: ...

    def cancel_loan(self, shard: "Shard") -> None: ...

    def is_lent(self, shard: "Shard") -> bool: ...

    def replace(self, shard: "Shard", values: Tensor) -> None: ...

    def copy(self, param: nn.Parameter) -> nn.Parameter: ...


@dataclasses.dataclass(eq=False, repr=False)
class Shard:
    owner: Owner
    param: nn.Parameter
    name: str
    index: int
    partition: Partition
    stub: Tensor
    start: int
    size: int
    offloaded: bool = False  # Its partition is in host memory.
    is_taken: bool = False  # A `GANZero` has laid it out, so it can no longer be converted or moved.
    kept_whole: bool = False  # It is persistent: pinned for as long as this engine runs.
    is_compiled: bool = False  # Compiled code has used it.
    whole: Tensor | None = None
    readers: set[Stream | None] = dataclasses.field(default_factory=set)  # The streams that may read `whole`.
    arriving: Callable[[], None] | None = None
    binds: int = 0
    pins: int = 0  # Binds that outlast a forward. Only one rank may be using such a weight.
    edited: bool = False  # Or may be: `.data` was touched.
    private: bool = False  # Each rank has values of its own, which stay whole.
    version_at_bind: int = 0
    version_at_loan: int = 0
    updates: int = 0
    uses: int = 0  # How often it was needed while it was not pinned.
    stepped: Tensor | None = None  # The view of the partition that its player updates.

    @property
    def is_pinned(self) -> bool:
        return bool(self.pins)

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
        return self.edited or version_of(self.whole) != self.version_at_loan

    @property
    def is_referenced(self) -> bool:
        """Whether any tensor but this record's shares the whole values."""
        assert self.whole is not None
        return torch_private.count_sharers(self.whole) > 1
