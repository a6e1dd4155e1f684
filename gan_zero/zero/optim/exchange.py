"""Between the ranks' slices of each tensor, and the whole tensor on its owner: all-to-alls, in a few rounds."""

import collections
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gan_zero.comm import collectives
from gan_zero.comm.group import Group
from gan_zero.zero.layout import Slot

# A round is packed into buffers on the device. It carries a quarter of a rank's share, within these bounds.
_ROUNDS, _LEAST_ELEMENTS, _MOST_ELEMENTS = 4, 2**18, 2**25


class Exchange:
    """Making one is collective, and so are its methods, which need an agreement before them."""

    def __init__(
        self, group: Group, slots: Sequence[Slot], device: torch.device, empty_master: Callable[[Slot], Tensor]
    ) -> None:
        self._shards, self._device = group.shards, device
        self._empty = {slot: empty_master(slot) for slot in slots}
        found = of_own_shards(group, group.collect("listing the slices", [slot.size for slot in slots]))
        # For each tensor of this rank's, the size of every rank's slice. The slices lie in the order of the ranks.
        self._sizes = {
            slot: sizes for slot, *sizes in zip(slots, *found, strict=True) if slot.owner == self._shards.rank
        }
        self._capacity = round_elements(sum(slot.shape.numel() for slot in slots), self._shards.size)

    def to_owners(self, slices: Mapping[Slot, Tensor | None]) -> dict[Slot, Tensor]:
        """The whole tensors that this rank owns, in the dtype and on the device of the masters."""
        wholes: dict[Slot, Tensor] = {}
        for slots, own, by_owner, by_holder in self._rounds(slices):
            empty = self._empty[slots[0]]
            parts = [part.to(empty).reshape(-1) for slot in slots if (part := slices[slot]) is not None]
            sizes = [self._sizes[slot][rank] for rank in range(self._shards.size) for slot in own]
            arrived = self._send([empty, *parts], by_owner, by_holder).split_with_sizes(sizes)
            wholes |= {slot: torch.cat(arrived[place :: len(own)]).view(slot.shape) for place, slot in enumerate(own)}
        return wholes

    def from_owners(self, wanted: Collection[Slot], wholes: dict[Slot, Tensor]) -> Iterator[tuple[Slot, Tensor]]:
        """This rank's slice of each. It empties `wholes` as it goes."""
        for slots, own, by_owner, by_holder in self._rounds(wanted):
            empty = self._empty[slots[0]]
            cut = (wholes.pop(slot).to(empty).reshape(-1).split(self._sizes[slot]) for slot in own)
            received = self._send(
                [empty, *(part for row in zip(*cut, strict=True) for part in row)], by_holder, by_owner
            )
            yield from zip(slots, received.split([slot.size for slot in slots]), strict=True)

    def _send(self, parts: list[Tensor], sent: list[int], received: list[int]) -> Tensor:
        packed = torch.cat(parts).to(self._device)
        return collectives.all_to_all(self._shards, packed, sent, received).to(parts[0].device)

    def _rounds(self, slots: Collection[Slot]) -> Iterator[tuple[list[Slot], list[Slot], list[int], list[int]]]:
        """For each round: its tensors, in the order of their owners; this rank's own among them; how many elements of
        this rank's slices each rank owns; and how many elements of this rank's tensors each rank has in its slices.
        """
        rounds: dict[tuple[torch.dtype, int], list[Slot]] = collections.defaultdict(list)
        filled, ranks = [0] * self._shards.size, range(self._shards.size)
        for slot in sorted(slots, key=lambda slot: (slot.owner, slot.bit)):
            filled[slot.owner] += slot.shape.numel()
            rounds[self._empty[slot].dtype, (filled[slot.owner] - 1) // self._capacity].append(slot)
        for members in rounds.values():
            own, by_owner = [slot for slot in members if slot in self._sizes], [0 for _ in ranks]
            for slot in members:
                by_owner[slot.owner] += slot.size
            yield members, own, by_owner, [sum(self._sizes[slot][rank] for slot in own) for rank in ranks]


def round_elements(player_elements: int, ranks: int) -> int:
    return min(max(player_elements // (ranks * _ROUNDS), _LEAST_ELEMENTS), _MOST_ELEMENTS)


def of_own_shards(group: Group, found: list[Any]) -> list[Any]:
    """Of a value from each rank, those from `group.shards`."""
    first = group.rank - group.shards.rank
    return found[first : first + group.shards.size]
