"""What to write for each entry of the model's state dict, as the user's code has left it.

As in a plain program, rank 0's dict says what is saved. But where it holds a weight, each rank writes its own slice,
and where it holds a buffer, each rank writes its own copy.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from gan_zero import torch_private
from gan_zero.checkpoint import CheckpointError, Deferred, Piece, Snapshot, buffer_key, weight_key
from gan_zero.comm.group import Group
from gan_zero.zero.layout import Slot
from gan_zero.zero.stage3.parameter import shard_of
from gan_zero.zero.state import ShardedState
from gan_zero.zero.state_dict import frozen
from gan_zero.zero.state_dict.contents import digest, fingerprint, is_dense
from gan_zero.zero.state_dict.detached import weight_behind, with_values
from gan_zero.zero.state_dict.modules import identity
from gan_zero.zero.state_dict.on_demand import serving_reads
from gan_zero.zero.weights.drift import differing


class _Entry(NamedTuple):
    kind: Literal["weight", "buffer", "computed", "extra"]
    origin: str  # The label of the weight, the name of the buffer, or a digest of the value.


def add_model(
    state: ShardedState, state_dict: Mapping[str, Any], snapshot: Snapshot, *, exclude_frozen: bool
) -> Collection[Slot]:
    """Add this rank's part of a state dict to a snapshot, and return the weights that are left out. Collective."""
    state.finish_checks()
    rank, slots = state.group.rank, {_label(slot): slot for slot in state.slots.values()}
    with state.group.together("saving the state dict", error_type=CheckpointError):
        with serving_reads(state.model, state.group):
            values = {key: _plain_unless_weight(state, value) for key, value in state_dict.items()}
        private = _private_weights(state)
        own = _describe(state, values)
        entries = state.group.from_rank_0("comparing the state dicts", own)
        entries = entries | _unchanged_copies(state, values, own, entries)
        omitted = frozen.find(state, private) if exclude_frozen else {}

    weights = {key: slots[origin] for key, (kind, origin) in entries.items() if kind == "weight"}
    left_out = {key: omitted[slot] for key, slot in weights.items() if slot in omitted}
    entries = {key: entry for key, entry in entries.items() if key not in left_out}
    parameters = dict(state.model.named_parameters(remove_duplicate=False))
    buffers = dict(state.model.named_buffers())
    first_keys: dict[str, str] = {}
    aliases: dict[str, str] = {}
    extra: dict[str, Any] = {}
    for key, (kind, origin) in entries.items():
        is_own = rank == 0 or (key in own and own[key].kind == kind and own[key].origin != origin)
        if kind == "extra":
            extra |= {key: values[key]} if is_own else {}
        elif kind == "computed" and key in parameters:
            snapshot.pieces.extend([_whole(weight_key(key), values[key])] if rank == 0 else [])
        elif kind == "computed":
            snapshot.pieces.extend([_whole(buffer_key(rank, key), values[key])] if is_own else [])
        elif kind == "buffer":
            snapshot.pieces.extend([_whole(buffer_key(rank, key), buffers[origin])] if origin in buffers else [])
        elif (slot := slots[origin]) in private:
            snapshot.pieces.append(_whole(buffer_key(rank, key), private[slot]))
        elif first_keys.setdefault(origin, key) == key:
            in_order = shard_of(slot.param) is not None or slot.param.is_contiguous()
            data = flat(functools.partial(state.weights.read, slot), in_order)
            snapshot.pieces.extend(pieces_of(weight_key(key), slot, data, state.group))
        else:
            aliases[key] = first_keys[origin]
    live = {key: origin for key, (kind, origin) in entries.items() if kind == "buffer"}
    live |= {key: slots[origin].name for key, (kind, origin) in entries.items() if kind == "weight"}
    snapshot.state["model"] = {
        "keys": list(entries),
        "aliases": aliases,
        "extra": extra,
        "metadata": dict(torch_private.metadata_of(state_dict) or {}),
        "renamed": {key: name for key, name in live.items() if key != name and key not in aliases},
        **({"frozen": left_out} if left_out else {}),
    }
    if rank and extra:
        snapshot.rank_state["extra"] = extra
    return omitted


def pieces_of(key: str, slot: Slot, data: Tensor | Deferred, group: Group) -> list[Piece]:
    """Return what this rank writes of its shard. Replicas write equal parts, and rank 0 any tensor without elements."""
    replicas = group.replicas
    begin, end = (data.numel() * part // replicas.size for part in (replicas.rank, replicas.rank + 1))
    mine = begin < end or (group.rank == 0 and not slot.shape.numel())
    return [Piece(key, tuple(slot.shape), slot.start + begin, data[begin:end])] if mine else []


def flat(make: Callable[[], Tensor], is_view: bool) -> Tensor | Deferred:
    """Return a flat tensor, or defer it if it is a copy, as of channels-last: all at once would be a second model."""
    data = make()
    return data if is_view else Deferred(make, data.dtype, range(len(data)))


def _label(slot: Slot) -> str:
    """Return a unique label. Names are not unique, as a parameter that has left the model keeps its slot."""
    return str(slot.bit.bit_length())


def _plain_unless_weight(state: ShardedState, value: Any) -> Any:
    value = weight_behind(value)
    is_ready = type(value) is Tensor or (isinstance(value, Tensor) and value in state.slots)
    return value if is_ready else with_values(value)


def _describe(state: ShardedState, values: Mapping[str, Any]) -> dict[str, _Entry]:
    live = {identity(buffer): _Entry("buffer", name) for name, buffer in state.model.named_buffers()}
    live |= {identity(param): _Entry("weight", _label(slot)) for param, slot in state.slots.items()}
    live.pop(None, None)
    parameters = dict(state.model.named_parameters(remove_duplicate=False))

    def describe(key: str, value: Any) -> _Entry:
        if not isinstance(value, Tensor):
            return _Entry("extra", fingerprint(value))
        place = identity(value)
        slot = state.slots.get(parameters.get(key, value))
        if slot and place is not None and place == identity(slot.param):  # Two parameters may share their memory.
            return _Entry("weight", _label(slot))
        return live.get(place) or _Entry("computed", digest(value))

    return {key: describe(key, value) for key, value in values.items()}


def _unchanged_copies(
    state: ShardedState, values: Mapping[str, Any], own: Mapping[str, _Entry], entries: Mapping[str, _Entry]
) -> dict[str, _Entry]:
    """Return the entries that are mere copies of a weight, so that its master is saved for them. Collective."""
    parameters = dict(state.model.named_parameters(remove_duplicate=False))
    keys = [key for key, entry in entries.items() if entry.kind == "computed" and parameters.get(key) in state.slots]
    if not keys:
        return {}

    def is_unchanged(key: str) -> bool:
        if own.get(key) != entries[key]:
            return False
        value, slot = values[key], state.slots[parameters[key]]
        if not is_dense(value) or (value.shape, value.dtype) != (slot.shape, slot.param.dtype):
            return False
        return torch.equal(slot.own(value), state.weights.read(slot).to(value))

    kept = state.group.select("comparing the state dict with the weights", keys, is_unchanged, on="all")
    return {key: _Entry("weight", _label(state.slots[parameters[key]])) for key in kept}


def _private_weights(state: ShardedState) -> dict[Slot, Tensor]:
    """Return the parameters whose values differ between the ranks, which each rank saves. Collective."""
    state.weights.end_pass()
    copies = {slot: copy for slot in state.slots.values() if (copy := state.weights.copy_on_rank(slot)) is not None}
    differs = differing(state.group, list(copies.values()), "comparing weights before a save")
    return {slot: copy for (slot, copy), private in zip(copies.items(), differs, strict=True) if private}


def _whole(key: str, value: Tensor) -> Piece:
    data: Tensor | Deferred = value  # If it is sparse, the writer refuses it by name, on all ranks.
    if value.layout == torch.strided:
        data = flat(functools.partial(value.detach().reshape, -1), value.is_contiguous())
    return Piece(key, tuple(value.shape), 0, data)
