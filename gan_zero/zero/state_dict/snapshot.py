"""This rank's part of a checkpoint. The tensors are views of what it holds: nothing is gathered or copied."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch

from gan_zero.checkpoint import Snapshot, ema_key
from gan_zero.zero.layout import Slot
from gan_zero.zero.optim.trial import class_name
from gan_zero.zero.player import Player
from gan_zero.zero.state import AveragedWeights, ShardedState
from gan_zero.zero.state_dict import random_state
from gan_zero.zero.state_dict.adapters import as_saved, find_adapters
from gan_zero.zero.state_dict.model_entries import add_model
from gan_zero.zero.state_dict.optimizer_entries import OptimizerEntries, outline


def take_snapshot(
    state: ShardedState,
    state_dict: Mapping[str, Any],
    optimizers: Mapping[str, OptimizerEntries] | None,
    *,
    exclude_frozen: bool = False,
) -> Snapshot:
    """Collective. `restore_snapshot` is its partner.

    `state_dict` is the model's, as the user's code has left it. `optimizers` lacks the players whose state a hook has
    dropped or edited, and is `None` for a save of the weights only.
    """
    if any(average.is_applied for average in state.averages.values()):
        raise RuntimeError("The averaged weights would be saved as the live ones. Save outside `ema.applied()`.")
    snapshot = Snapshot([], rank_state={"random": random_state.capture(state.device)})
    omitted = add_model(state, state_dict, snapshot, exclude_frozen=exclude_frozen)
    if adapters := find_adapters(state.model):
        model = snapshot.state["model"]
        model["adapters"] = [as_saved(adapter, model["renamed"]) for adapter in adapters]
    for label, average in state.averages.items():
        needless = {ema_key(label, slot.name) for slot in _equal_to_their_average(state, omitted, average)}
        snapshot.pieces.extend(piece for piece in average.pieces() if piece.key not in needless)
    if optimizers is not None and state.players:
        snapshot.pieces.extend(piece for entries in optimizers.values() for piece in entries.pieces)
        snapshot.state["players"] = {
            name: _save_player(state, player, optimizers.get(name)) for name, player in state.players.items()
        }
        if state.shared_scale is not None:
            snapshot.state["loss_scale"] = state.shared_scale.saved()
    return snapshot


def _equal_to_their_average(state: ShardedState, omitted: Collection[Slot], average: AveragedWeights) -> list[Slot]:
    """Collective. A resumed average starts from the weights, so these need no saving."""
    tensors = average.tensors
    if not (slots := [slot for slot in omitted if slot.name in tensors]):
        return []
    moved = (slot for slot in slots if not torch.equal(own := tensors[slot.name], state.weights.read(slot).to(own)))
    mask = state.group.agree("comparing the frozen weights with their average", sum(slot.bit for slot in moved))
    return [slot for slot in slots if not slot.bit & mask]


def _save_player(state: ShardedState, player: Player, entries: OptimizerEntries | None) -> dict[str, Any]:
    """`_restore_player` is its partner."""
    if state.gradients.has_pending(player.slots.values()):
        warnings.warn(
            f'"{player.name}" has gradients that no step has used. Checkpoints hold no gradients, so if they are being '
            "accumulated a resumed run will lack them. Save after its step, or clear them with `zero_grad()`.",
            stacklevel=2,
        )
    return {
        "class": class_name(player.optimizer_class),
        **({"param_groups": outline(player), "state": {}} if entries is None else entries.fields),
        "loss_scale": player.own_scale.saved() if player.own_scale else None,
        **player.skips.saved(),
    }
