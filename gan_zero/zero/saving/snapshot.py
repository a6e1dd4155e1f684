"""This rank's part of a checkpoint. The tensors are views of what it holds: nothing is gathered or copied."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from gan_zero import torch_private
from gan_zero.checkpoint import Deferred, Piece, Snapshot, buffer_key, optimizer_key, weight_key
from gan_zero.zero.layout import Slot
from gan_zero.zero.player import Player
from gan_zero.zero.saving import optimizer_state, random_state
from gan_zero.zero.stage3.parameter import shard_of
from gan_zero.zero.state import ShardedState
from gan_zero.zero.weights.drift import differing


def take_snapshot(state: ShardedState, state_dict: Mapping[str, Any], *, weights_only: bool = False) -> Snapshot:
    """Collective. `state_dict` is the model's, taken with `keep_vars=True`."""
    state.follow()
    if any(average.is_applied for average in state.averages.values()):
        raise RuntimeError("The averaged weights would be saved as the live ones. Save outside `ema.applied()`.")
    snapshot = Snapshot([], rank_state={"random": random_state.capture(state.device)})
    _add_model(state, state_dict, snapshot)
    for average in state.averages.values():
        snapshot.pieces.extend(average.pieces())
    if not weights_only and state.players:
        snapshot.state["players"] = {
            name: _add_player(state, player, snapshot) for name, player in state.players.items()
        }
        if state.shared_scale is not None:
            snapshot.state["loss_scale"] = state.shared_scale.saved()
    return snapshot


def pieces_of(key: str, slot: Slot, data: Tensor | Deferred, rank: int) -> list[Piece]:
    """A tensor with no elements is rank 0's."""
    mine = data.numel() > 0 or (rank == 0 and not slot.shape.numel())
    return [Piece(key, tuple(slot.shape), slot.start, data)] if mine else []


def _flat(make: Callable[[], Tensor], is_view: bool) -> Tensor | Deferred:
    """Flattening copies a tensor that is, say, channels-last, and all such copies at once would be a second model."""
    data = make()
    return data if is_view else Deferred(make, data.dtype, range(len(data)))


def _add_model(state: ShardedState, state_dict: Mapping[str, Any], snapshot: Snapshot) -> None:
    rank = state.group.rank
    first_names: dict[Slot, str] = {}
    aliases, extra = {}, {}
    private = _private_weights(state)
    for key, value in state_dict.items():
        if not isinstance(value, Tensor):
            extra[key] = value
        elif (slot := state.slots.get(value)) is None or slot in private:
            value = value if slot is None else private[slot]
            data: Tensor | Deferred = value  # If it is sparse, the writer refuses it by name, on all ranks.
            if value.layout == torch.strided:
                data = _flat(functools.partial(value.detach().reshape, -1), value.is_contiguous())
            snapshot.pieces.append(Piece(buffer_key(rank, key), tuple(value.shape), 0, data))
        elif first_names.setdefault(slot, key) == key:
            in_order = shard_of(value) is not None or value.is_contiguous()
            data = _flat(functools.partial(state.weights.read, slot), in_order)
            snapshot.pieces.extend(pieces_of(weight_key(key), slot, data, rank))
        else:
            aliases[key] = first_names[slot]
    metadata = dict(torch_private.metadata_of(state_dict) or {})
    snapshot.state["model"] = {"keys": list(state_dict), "aliases": aliases, "extra": extra, "metadata": metadata}
    snapshot.rank_state["extra"] = extra


def _private_weights(state: ShardedState) -> dict[Slot, Tensor]:
    """Collective: the parameters whose values differ between ranks. Like buffers, they are saved by each."""
    state.weights.end_pass()
    copies = {slot: copy for slot in state.slots.values() if (copy := state.weights.copy_on_rank(slot)) is not None}
    differs = differing(state.group, list(copies.values()), "comparing weights before a save")
    return {slot: copy for (slot, copy), private in zip(copies.items(), differs, strict=True) if private}


def _add_player(state: ShardedState, player: Player, snapshot: Snapshot) -> dict[str, Any]:
    if state.gradients.has_pending(player.slots.values()):
        warnings.warn(
            f'"{player.name}" has gradients that no step has used. Checkpoints hold no gradients, so if they are being '
            "accumulated a resumed run will lack them. Save after its step, or clear them with `zero_grad()`.",
            stacklevel=2,
        )
    for slot, each, _ in optimizer_state.entries(player):
        for key, value in each.items():
            sliced = player.presenter.slices_state(slot)
            data = value if sliced else _flat(functools.partial(slot.own, value), value.is_contiguous())
            snapshot.pieces.extend(pieces_of(optimizer_key(slot.name, key), slot, data, state.group.rank))
    return {
        "class": class_name(player),
        "param_groups": [
            {**group, "params": [player.slot_of(param).name for param in group["params"]]}
            for group in player.optimizer.param_groups
        ],
        "state": {name: whole for name, (_, whole) in optimizer_state.whole_entries(player).items()},
        "loss_scale": player.own_scale.saved() if player.own_scale else None,
        **player.skips.saved(),
    }


def class_name(player: Player) -> str:
    return f"{player.optimizer_class.__module__}.{player.optimizer_class.__qualname__}"
