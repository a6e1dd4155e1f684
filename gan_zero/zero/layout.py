"""Which elements of which parameter each rank owns."""

import collections
import dataclasses
import heapq
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gan_zero.zero.settings import Settings

HALF = (torch.float16, torch.bfloat16)
_LARGEST_BUCKET = 2**25
_SMALL_PLAYER = 2**20  # Up to this many elements, more collectives would cost more than their overlap saves.


@dataclasses.dataclass(eq=False)
class Slot:
    """One parameter. This rank owns `size` elements of it, from `start`, in row-major order."""

    name: str
    param: nn.Parameter
    bit: int  # Its place in the masks that ranks exchange.
    shape: torch.Size
    # What the merged optimizer holds: `param`, or at stage 3 its twin.
    deepspeed_param: Any = dataclasses.field(repr=False)
    player: str | None = None
    start: int = 0
    size: int = 0
    # What this rank updates: the whole parameter at stage 0, above it a flat slice, or None if it owns nothing.
    weight: Tensor | None = dataclasses.field(default=None, repr=False)
    # What the optimizer sees: `weight` itself, or its fp32 or offloaded copy.
    master: Tensor | None = dataclasses.field(default=None, repr=False)
    sliced: bool = False
    offloaded: bool = False  # Stage 3: its partition is in host memory.
    # Where the owned elements lie in this rank's row of its bucket.
    row_offset: int = 0
    # For Muon and Adafactor: the rank in `group.shards` that updates it. See `assign_owners`.
    owner: int = -1

    @property
    def can_train(self) -> bool:
        return self.param.is_floating_point() or self.param.is_complex()

    def own(self, whole: Tensor) -> Tensor:
        """Return this rank's elements of a tensor that is shaped like the parameter.

        If it is not in row-major order, that is a copy of the rows that they are in.
        """
        start = self.start
        if not whole.is_contiguous():
            row = whole.numel() // len(whole)
            whole, start = whole[start // row : -(-(start + self.size) // row)], start % row
        return whole.reshape(-1)[start : start + self.size]

    def share_evenly(self, rank: int, world_size: int) -> None:
        count = self.shape.numel()
        share = -(-count // world_size)
        self.start = min(rank * share, count)
        self.size = min(share, count - self.start)


@dataclasses.dataclass(eq=False)
class Bucket:
    """Parameters of one group of one player that travel together, and one group of the merged optimizer."""

    player: str | None
    slots: list[Slot]
    mask: int
    sent_as: torch.dtype  # The dtype in which the ranks sum its gradients.
    # Stages 1 and 2: the buffer that the weights are views of, and where each begins in it.
    flat: Tensor | None = dataclasses.field(default=None, repr=False)
    offsets: list[int] = dataclasses.field(default_factory=list)
    shares: list[Tensor] = dataclasses.field(default_factory=list, repr=False)  # DeepSpeed's own views of it.


def widened(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype that masters and sums of gradients are kept in."""
    return torch.float32 if dtype in HALF else dtype


def _sent_as(dtype: torch.dtype, settings: Settings) -> torch.dtype:
    return widened(dtype) if dtype.is_complex else settings.communication_dtype or widened(dtype)


def parameters_of(optimizer: Optimizer) -> list[Any]:
    """Return the parameters of all the optimizer's groups, in order. One may be listed more than once."""
    return [param for group in optimizer.param_groups for param in group["params"]]


def repeats(params: Iterable[Tensor]) -> list[Tensor]:
    """Return each parameter once for every time that it is listed after the first."""
    return [param for param, count in collections.Counter(params).items() for _ in range(count - 1)]


def mask_of(slots: Iterable[Slot]) -> int:
    return sum(slot.bit for slot in slots)


def overlapping(slots: Iterable[Slot]) -> Iterator[tuple[Slot, Slot]]:
    """Yield pairs whose parameters share memory."""
    dense = [slot for slot in slots if slot.shape.numel() and slot.param.is_contiguous()]
    for first, second in itertools.pairwise(sorted(dense, key=lambda slot: slot.param.data_ptr())):
        if first.param.data_ptr() + first.param.nbytes > second.param.data_ptr():
            yield first, second


def sharing_memory(first: Slot, second: Slot) -> ValueError:
    return ValueError(
        f"Parameters {first.name} and {second.name} share memory, which sharding would undo. Tie them by assigning the "
        "parameter itself, as in `b.weight = a.weight`, or clone one, or use stage 0."
    )


def assign_slots(model: nn.Module, optimizers: Mapping[str, Optimizer]) -> dict[Tensor, Slot]:
    """Make a slot for every parameter of the model, with its player."""
    slots: dict[Tensor, Slot] = {}
    for index, (name, param) in enumerate(model.named_parameters()):
        if isinstance(param, nn.parameter.UninitializedParameter) or param.is_meta:
            raise ValueError(
                f"Parameter {name} has no values yet. Run a lazy module once, or move a module off the meta device, "
                "before training starts."
            )
        slots[param] = Slot(name, param, 1 << index, param.shape, param)
    for player, optimizer in optimizers.items():
        for param in parameters_of(optimizer):
            if (slot := slots.get(param)) is None:
                raise ValueError(
                    f'The optimizer of "{player}" holds a tensor of shape {tuple(param.shape)} that is not a '
                    "parameter of the model. Register it in the model as an `nn.Parameter`."
                )
            if slot.player not in (None, player):
                raise ValueError(
                    f'Parameter {slot.name} is in two optimizers, "{slot.player}" and "{player}". Give it to one of '
                    "them, or put the shared parameters in a third optimizer that steps after both losses."
                )
            slot.player = player
    return slots


def assign_owners(slots: Iterable[Slot], everyone: Iterable[Slot], ranks: int) -> None:
    """Give each of a player's tensors that has no owner yet, the largest first, to the rank that has least of it.

    Ties go to the rank that has least of all players. Frozen tensors come last, as they may never have any state.
    """
    slots, loads = list(slots), [[0, 0, rank] for rank in range(ranks)]
    for place, counted in enumerate((slots, everyone)):
        for slot in counted:
            if slot.owner >= 0:
                loads[slot.owner][place] += slot.shape.numel()
    heapq.heapify(loads)
    for slot in sorted(slots, key=lambda slot: (not slot.param.requires_grad, -slot.shape.numel())):
        if slot.owner < 0:
            of_player, of_all, slot.owner = loads[0]
            heapq.heapreplace(loads, [of_player + slot.shape.numel(), of_all + slot.shape.numel(), slot.owner])


def parts_at_stage_3(ranks: int) -> int:
    """Return into how many windows a model is cut, and a player into buckets.

    Fewer take fewer collectives. But they are whole, so they must shrink with the shards to stay a small part of a
    rank's memory.
    """
    return {2: 7, 3: 10, 4: 14}.get(ranks, 16)


def default_bucket_elements(player_elements: int, stage: int, ranks: int) -> int:
    """Return a size that makes enough buckets to overlap with backward, each large enough to fill the link."""
    if stage < 3 and player_elements <= _SMALL_PLAYER:
        return _SMALL_PLAYER
    count, least = (parts_at_stage_3(ranks), 2**16) if stage == 3 else (8, 2**18)
    # Beyond a size at which a collective's latency no longer matters, they shrink as stage 3's windows do.
    most = min(max(player_elements // 32, 2**20), _LARGEST_BUCKET) if stage == 3 else _LARGEST_BUCKET
    return min(max(player_elements // count, least), most)


def fill_buckets(player: str | None, groups: list[list[Slot]], settings: Settings, ranks: int) -> list[Bucket]:
    """Cut each group into buckets. What is frozen at the start goes apart, so that it is not sent for nothing."""
    elements = sum(slot.shape.numel() for group in groups for slot in group)
    capacity = settings.bucket_elements or default_bucket_elements(elements, settings.stage, ranks)
    buckets: list[Bucket] = []
    for group in groups:
        filling: dict[tuple[torch.dtype, bool, bool], tuple[Bucket, int, int]] = {}
        for slot in group:
            if not (count := slot.shape.numel()):
                continue
            kind = slot.param.dtype, slot.param.requires_grad, slot.offloaded
            bucket, held, spilt = filling.get(kind, (None, 0, 0))
            spilt += count if held + count > capacity else 0
            # A bias is not worth a collective of its own, even after a weight that overfills the bucket.
            if bucket is None or min(held, spilt) > capacity // 16:
                bucket, held, spilt = Bucket(player, [], 0, _sent_as(slot.param.dtype, settings)), 0, 0
                buckets.append(bucket)
            bucket.slots.append(slot)
            bucket.mask |= slot.bit
            filling[kind] = bucket, held + count, spilt
    return buckets
