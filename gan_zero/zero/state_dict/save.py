"""Saving a checkpoint. Each rank writes views of the tensors that it holds: nothing is gathered or copied."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from gan_zero.checkpoint import Snapshot, ema_key
from gan_zero.checkpoint.paths import PathLike
from gan_zero.zero.layout import Slot
from gan_zero.zero.optim.traits import class_name
from gan_zero.zero.player import Player
from gan_zero.zero.state import AveragedWeights, ShardedState
from gan_zero.zero.state_dict import random_state
from gan_zero.zero.state_dict.adapters import as_saved, find_adapters
from gan_zero.zero.state_dict.detached import with_values
from gan_zero.zero.state_dict.model_entries import add_model
from gan_zero.zero.state_dict.on_demand import serving_reads
from gan_zero.zero.state_dict.optimizer_entries import OptimizerEntries, outline
from gan_zero.zero.state_dict.pending_gradients import add_gradients
from gan_zero.zero.state_dict.sums import add_sums
from gan_zero.zero.weights.drift import SAME_OPTIONS


@dataclasses.dataclass(kw_only=True)
class Contents:
    """What a caller wants saved. `save` adds the random state, the loss scale and the moving averages.

    Args:
        state_dict: The model's, as the user's code has left it. `None` if a hook has deleted it.
        players: By the names to save them under. Empty for a save of the weights only.
        optimizers: The state of each of those players, unless a hook has dropped or edited it.
        sections: Small objects by name. Only rank 0's are written.
        rank_state: Small objects that each rank writes for itself.
        origin: JSON for the head of the manifest.
        dropped_averages: The labels of the moving averages to leave out.
    """

    state_dict: Mapping[str, Any] | None
    players: Mapping[str, Player]
    optimizers: Mapping[str, OptimizerEntries]
    sections: dict[str, Any]
    rank_state: dict[str, Any]
    origin: dict[str, Any] = dataclasses.field(default_factory=dict)
    dropped_averages: Collection[str] = ()


def save_checkpoint(
    state: ShardedState, path: PathLike, what: str, collect: Callable[[], Contents], *, exclude_frozen: bool
) -> None:
    """Write the contents that `collect` returns to `path`. Collective.

    `collect` runs once all ranks have arrived, and may read sharded weights on any one of them. `what` is the user's
    call, for error messages. `exclude_frozen` leaves out the weights that the run neither trains nor changes.
    """
    with state.group.together(what):
        state.shard_changes()
        with serving_reads(state.model, state.group):
            contents = collect()
            sections = with_values(contents.sections)
    if any(average.is_applied for average in state.averages.values()):
        raise RuntimeError("The averaged weights would be saved as the live ones. Save outside `ema.applied()`.")
    rank_state = {"random": random_state.capture(state.device)} | contents.rank_state
    snapshot = Snapshot([], rank_state=rank_state, origin=contents.origin)
    omitted = _add_model(state, contents.state_dict, snapshot, exclude_frozen)
    for label, average in state.averages.items():
        if label not in contents.dropped_averages:
            needless = {ema_key(label, slot.name) for slot in _equal_to_their_average(state, omitted, average)}
            snapshot.pieces.extend(piece for piece in average.pieces() if piece.key not in needless)
    if contents.players:
        _add_players(state, contents, snapshot)
        add_gradients(state, contents.players.values(), snapshot)
        add_sums(state, snapshot)
    snapshot.state.update(sections)
    state.writer.save(path, snapshot, background=state.settings.async_save and not state.closed)
    state.observer.note_pause()


def _add_model(
    state: ShardedState, state_dict: Mapping[str, Any] | None, snapshot: Snapshot, exclude_frozen: bool
) -> Collection[Slot]:
    """Add the weights, the buffers and a description of any LoRA adapters. Returns the weights left out. Collective."""
    omitted = add_model(state, state_dict or {}, snapshot, exclude_frozen=exclude_frozen)
    model = snapshot.state["model"]
    if adapters := find_adapters(state.model):
        model["adapters"] = [as_saved(adapter, model["renamed"]) for adapter in adapters]
    if not_due := state.buffers.not_due():
        model["no_broadcast"] = not_due
    if state_dict is None:
        model["deleted"] = True
    return omitted


def _equal_to_their_average(state: ShardedState, omitted: Collection[Slot], average: AveragedWeights) -> list[Slot]:
    """Return the omitted weights that equal their average, which a resumed run gets from the weight. Collective."""
    tensors = average.tensors
    if not (slots := [slot for slot in omitted if slot.name in tensors]):
        return []

    def is_equal(slot: Slot) -> bool:
        return torch.equal(tensors[slot.name], state.weights.read(slot).to(tensors[slot.name]))

    return state.group.select("comparing the frozen weights with their average", slots, is_equal, on="all")


def _add_players(state: ShardedState, contents: Contents, snapshot: Snapshot) -> None:
    """Add the optimizers' state, the counts of skipped updates, and the loss scales."""
    players = snapshot.state["players"] = {}
    for name, player in contents.players.items():
        state.group.require_same(f'optimizers of "{player.name}"', player.runner.describe_edits(), SAME_OPTIONS)
        entries = contents.optimizers.get(name)
        snapshot.pieces.extend(() if entries is None else entries.pieces)
        players[name] = {
            "class": class_name(player.optimizer_class),
            **({"param_groups": outline(player), "state": {}} if entries is None else entries.fields),
            "loss_scale": player.own_scale.saved() if player.own_scale else None,
            **player.skips.saved(),
            "backwards": state.gradients.backward_counts[player.name].saved(),
        }
    if state.shared_scale is not None:
        snapshot.state["loss_scale"] = state.shared_scale.saved()
