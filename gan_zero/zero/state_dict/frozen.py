"""Leaving frozen weights out of a checkpoint, and checking on loading that the model has them already.

`requires_grad` at the time of a save says little: phases toggle it, and a hand-written average changes without it. So
a weight counts as frozen if it was not being trained at the start, and still has the values that it had then. Those
are values that the program provides by itself, and will provide again when it resumes.
"""

import weakref
from collections.abc import Container, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gan_zero.zero.layout import Slot
from gan_zero.zero.stage3.parameter import shard_of
from gan_zero.zero.state import ShardedState
from gan_zero.zero.state_dict.contents import digest, is_dense
from gan_zero.zero.state_dict.stored import Stored

_ELEMENTS_AT_ONCE = 2**20
_MULTIPLIER, _MODULUS = 0x2545F4914F6CDD1D, 2**64

_at_start: weakref.WeakKeyDictionary[ShardedState, dict[int, str]] = weakref.WeakKeyDictionary()  # By `Slot.bit`.


def note_start(state: ShardedState) -> None:
    """Note the weights that are frozen at the start. An optimizer with no trainable one only waits for its turn."""
    slots = [slot for slot in state.slots.values() if _is_ordinary(slot.param)] if state.players else []
    training = {slot.player for slot in slots if slot.param.requires_grad} | {None}
    _at_start[state] = {
        slot.bit: digest(state.weights.read(slot)) for slot in slots if slot.player in training and _is_idle(slot)
    }


def forget(state: ShardedState, slot: Slot) -> None:
    """Stop counting a weight as frozen, because its values came from a checkpoint and not from the program."""
    _at_start.get(state, {}).pop(slot.bit, None)


def find(state: ShardedState, private: Container[Slot]) -> dict[Slot, dict[str, Any]]:
    """Return the frozen weights, each with what the checkpoint says in its place. Collective."""
    at_start = _at_start.get(state, {})

    def is_frozen(slot: Slot) -> bool:
        if slot in private or slot.bit not in at_start or not _is_idle(slot):
            return False
        return digest(state.weights.read(slot)) == at_start[slot.bit]

    slots = state.group.select("finding the frozen weights", list(state.slots.values()), is_frozen, on="all")
    return {
        slot: {"shape": list(slot.shape), "dtype": slot.param.dtype, "checksum": checksum}
        for slot, checksum in zip(slots, _checksums(state, slots), strict=True)
    }


def differing(state: ShardedState | None, expected: Mapping[Tensor, Stored]) -> list[str]:
    """Return the keys of the weights that were left out, and that the model has other values for. Collective."""
    if not expected:
        return []
    if state is not None and all(param in state.slots for param in expected):
        found = _checksums(state, [state.slots[param] for param in expected])
    else:
        found = [_checksum(param.detach().reshape(-1), 0) % _MODULUS for param in expected]
    return [entry.key for entry, checksum in zip(expected.values(), found, strict=True) if entry.checksum != checksum]


def _is_ordinary(param: Tensor) -> bool:
    """Return whether it is a dense parameter of floats, and not of a library's class for quantized weights, say."""
    return (
        (type(param) is nn.Parameter or shard_of(param) is not None) and param.is_floating_point() and is_dense(param)
    )


def _is_idle(slot: Slot) -> bool:
    return slot.player is None or not slot.param.requires_grad


def _checksums(state: ShardedState, slots: Iterable[Slot]) -> list[int]:
    """Return the checksums of the whole weights, from the slices of the first replica. Collective."""
    own = [_checksum(state.weights.read(slot), slot.start) for slot in slots]
    parts = state.group.collect("summing the frozen weights", own)[: state.group.shards.size]
    return [sum(column) % _MODULUS for column in zip(*parts, strict=True)]


def _checksum(elements: Tensor, start: int) -> int:
    """Sum with a factor for each position, so that the slices of any layout add up to the same.

    It is of the values rounded to bfloat16, so that a run may resume in that precision.
    """
    total = elements.new_zeros((), dtype=torch.int64)
    for block in elements.split(_ELEMENTS_AT_ONCE):
        factors = torch.arange(start + 1, start + 1 + len(block), device=block.device).mul_(_MULTIPLIER)
        total += factors.bitwise_xor_(factors >> 32).mul_(block.bfloat16().view(torch.int16)).sum()
        start += len(block)
    return int(total)
