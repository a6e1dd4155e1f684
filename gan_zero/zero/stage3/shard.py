"""Stage 3: the record of one sharded parameter, and the states that it can be in."""

import dataclasses
import enum
import weakref
from collections.abc import Sequence
from typing import Protocol, cast

import torch
from torch import Tensor, nn

from gan_zero.torch_private import count_sharers, refuse_access, version_of
from gan_zero.zero.deepspeed.stage3 import Partition
from gan_zero.zero.stage3.unsaved import UnsavedWeights

SHARD = "_gan_zero_shard"  # The attribute under which a parameter holds its record.
# The dtypes in which a weight may travel. A *precision* is a place in this tuple, and 0 means the weight's own dtype.
ROUNDED_TO = (None, torch.bfloat16, torch.float16)


class State(enum.IntEnum):
    """Why a weight is whole on this rank. If there are several reasons, the last of this list decides."""

    SHARDED = enum.auto()  # There is none. Its values may still have been prefetched.
    REFERENCED = enum.auto()  # It was read outside its module, and somebody may still hold or edit those values.
    # From here on it is unsharded: the parameter itself holds the whole values.
    IN_FORWARD = enum.auto()  # Its module's forward is running.
    # From here on it is pinned: one rank may use it without the others.
    GATHERED = enum.auto()  # A `gathered` or `ema.applied()` block is open.
    PERSISTENT = enum.auto()  # It stays whole for as long as this engine runs.
    PER_RANK = enum.auto()  # The ranks have edited it differently, so it can't be gathered from the partitions.


class ShardAccess(Protocol):
    """The methods of `Coordinator` that the files below it call."""

    device: torch.device
    unsaved: UnsavedWeights

    def use(self, shards: Sequence["Shard"], precision: int = 0) -> None: ...

    def release_unused(self, shards: Sequence["Shard"]) -> None: ...

    def find(self, tensor: Tensor) -> "Shard | None": ...

    def read(self, shard: "Shard") -> Tensor: ...

    def read_in_pass(self, shard: "Shard") -> Tensor: ...

    def end_read(self, shard: "Shard") -> None: ...

    def replace(self, shard: "Shard", values: Tensor) -> None: ...

    def copy(self, shard: "Shard") -> nn.Parameter: ...


@dataclasses.dataclass(eq=False)
class SavedReference:
    """A view or a cast of a weight, which autograd has saved by reference."""

    dtype: torch.dtype
    values: Tensor | None = None  # The weight as the forward saw it, once a backward might gather other values.


@dataclasses.dataclass(eq=False, repr=False)
class Shard:
    """One sharded parameter. This rank owns `size` of its elements, from `start`, in row-major order."""

    owner: ShardAccess
    param: nn.Parameter
    name: str
    index: int  # Its place in its coordinator's list, which is the same on all ranks.
    partition: Partition
    stub: Tensor  # The parameter's data while it is resharded: the whole shape, and an error for whoever reads it.
    start: int
    size: int
    states: list[State] = dataclasses.field(default_factory=lambda: [State.SHARDED])  # All that apply; blocks nest.
    # These follow from `states`. Every forward reads them many times.
    state: State = State.SHARDED
    is_unsharded: bool = False
    is_pinned: bool = False
    whole: Tensor | None = None  # In row-major order, unless it is memory from before sharding that the user holds.
    # In place of `whole`: its values in autocast's dtype. Only a layer that would round them anyway is given these.
    rounded: Tensor | None = None
    # Earlier whole values, of which a forward has left a view behind.
    released: weakref.WeakSet[torch.UntypedStorage] = dataclasses.field(default_factory=weakref.WeakSet)
    # Those of the graphs that are alive, and whose values an edit must not change.
    saved: weakref.WeakSet[SavedReference] = dataclasses.field(default_factory=weakref.WeakSet)
    updated_view: Tensor | None = None  # The view of the partition that its player updates.
    offloaded: bool = False  # Its partition is in host memory.
    is_laid_out: bool = False  # A `GANZero` has taken it, so it can no longer be converted or moved.
    may_be_cast: bool = False  # Its dtype may change all the same, since it will be laid out anew before training.
    needs_exact: bool = False  # Its module's latest forward under autocast could not do with `rounded`.
    updates: int = 0  # How often its partition was written.
    uses: int = 0  # How often it was needed while it was not pinned.
    _unedited_version: int | None = None

    def enter(self, state: State) -> None:
        """Add a reason why it is whole."""
        self.states.append(state)
        self._settle()

    def leave(self, state: State) -> None:
        """Undo `enter`."""
        self.states.remove(state)
        self._settle()

    def _settle(self) -> None:
        state = self.state = max(self.states)
        self.is_unsharded, self.is_pinned = state >= State.IN_FORWARD, state >= State.GATHERED

    @property
    def gathered(self) -> Tensor:
        """The whole values, or else the rounded ones."""
        return cast(Tensor, self.rounded if self.whole is None else self.whole)

    @property
    def owned(self) -> Tensor:
        """This rank's elements, without the partition's padding."""
        return self.partition.tensor[: self.size]

    @property
    def is_copy(self) -> bool:
        """Whether the whole values are apart from the partition. On one rank they need not be."""
        assert self.whole is not None
        return self.whole.data_ptr() != self.partition.tensor.data_ptr()

    @property
    def has_aliases(self) -> bool:
        """Whether any tensor but `whole` shares the whole values."""
        assert self.whole is not None
        return count_sharers(self.whole) > 1

    @property
    def may_be_edited(self) -> bool:
        """Whether the whole values may have changed since `mark_unedited`."""
        return self._unedited_version is None or self._unedited_version != self._version

    def refuse_stale_views(self) -> None:
        """Have every use of released values raise an error. Call it after an update, which they can't follow."""
        while self.released:
            refuse_access(
                self.stub.new_empty(0).set_(self.released.pop()),
                f"This tensor is a view of {self.name} from an earlier forward, and a step has since updated that "
                "weight at stage 3. Take the view anew, `clone()` it to keep the old values, or name its module in "
                "`keep_whole`.",
            )

    def mark_unedited(self) -> None:
        """Note that all ranks have the same whole values now."""
        self._unedited_version = self._version

    def mark_edited(self) -> None:
        """Note a possible edit that no version counter sees, such as one through `.data`."""
        self._unedited_version = None

    @property
    def _version(self) -> int:
        assert self.whole is not None
        return version_of(self.param) + version_of(self.whole)
