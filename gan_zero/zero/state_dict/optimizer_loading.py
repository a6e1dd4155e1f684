"""Giving each optimizer its saved state through its own `load_state_dict`. A rank reads only the slices it keeps."""

import collections
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from gan_zero.checkpoint import HOOKED_OPTIMIZERS, CheckpointError, Reader
from gan_zero.zero.optim.traits import class_name
from gan_zero.zero.player import Player
from gan_zero.zero.state import ShardedState
from gan_zero.zero.state_dict import optimizer_state
from gan_zero.zero.state_dict.optimizer_entries import outline
from gan_zero.zero.state_dict.stored import fingerprint_of_stored

SCHEDULER_PLAYERS = "lr_scheduler_players"  # In an imported checkpoint: whose each of the `lr_schedulers` is.
_LISTED = 20
_SAME_OPTIMIZERS = "Resume with the same optimizers, or take only the weights with `gan_zero.load_weights(path)`."


def load_by_position(state: ShardedState, states: Sequence[Any]) -> None:
    """Load Lightning's `optimizer_states` in order. An optimizer beyond their end keeps its state. Collective."""
    if not state.group.all_same("comparing the optimizer states", fingerprint_of_stored(states)):
        raise CheckpointError(
            "The ranks would load different `optimizer_states`, of which each holds only a part. Make the same edits "
            "in `on_load_checkpoint` on every rank."
        )
    for player, saved in zip(list(state.players.values()), states, strict=False):
        load_state_dict(player, saved)


def load_by_name(state: ShardedState, reader: Reader, states: Sequence[Any]) -> None:
    """Load this checkpoint's `optimizer_states`, which no hook has edited, by the players' names. Collective."""
    check_players(state, reader)
    players = reader.state("players")
    by_name = dict(zip(players, states, strict=True))
    for player, name in paired(state, players):
        found, saved = players[name], by_name[name]
        player.optimizer.zero_grad()
        if "state_dict" not in found:
            _put_in_order(saved, found, player)
        if found.keys() & {"state_dict", "loose"} or not optimizer_state.has_own_code(player, "state_dict"):
            load_state_dict(player, saved)
        else:
            _load_directly(player, saved, reader)


def paired(state: ShardedState, saved: Mapping[str, Any]) -> list[tuple[Player, str]]:
    """Return each player with its saved name: its own, or the one at its position if the players have been renamed."""
    names = state.players if saved.keys() == state.players.keys() else saved
    return list(zip(state.players.values(), names, strict=False))


def order_schedulers(
    state: ShardedState, reader: Reader, checkpoint: Mapping[str, Any], schedulers: Sequence[Any]
) -> None:
    """Put an imported checkpoint's scheduler states in the module's order, by which Lightning pairs them."""
    states, owners = checkpoint.get("lr_schedulers", []), checkpoint.get(SCHEDULER_PLAYERS)
    if not owners or len(owners) != len(states):
        return
    by_player = collections.defaultdict(list)
    for owner, each in zip(owners, states, strict=True):
        by_player[owner].append(each)
    waiting = {id(player.optimizer): by_player[name] for player, name in paired(state, reader.state("players"))}
    states[:] = [(waiting.get(id(each.optimizer)) or [each.state_dict()]).pop(0) for each in schedulers]


def weights_only_error(reader: Reader) -> CheckpointError:
    return CheckpointError(
        f"{reader.path} holds weights only, so training can't resume from it. To start anew from its weights, call "
        "`model.load_state_dict(gan_zero.load_weights(path))` first."
    )


def check_players(state: ShardedState, reader: Reader) -> None:
    """Refuse the state of other optimizers, unless the user's own code decides what to make of it."""
    if not state.players or HOOKED_OPTIMIZERS in reader.sections:
        return
    if "players" not in reader.sections:
        raise weights_only_error(reader)
    saved = reader.state("players")
    if len(saved) != len(state.players):
        raise CheckpointError(
            f"{reader.path} has the players {list(saved)}, not {list(state.players)}. {_SAME_OPTIMIZERS}"
        )
    in_model = {name for name, _ in state.model.named_parameters()}
    for player, name in paired(state, saved):
        if fault := _find_fault(player, saved[name], in_model):
            raise CheckpointError(f"In {reader.path}, {fault}. {_SAME_OPTIMIZERS}")


def _find_fault(player: Player, found: Mapping[str, Any], in_model: set[str]) -> str | None:
    ours, theirs = _names(outline(player)), _names(found["param_groups"])
    is_same = list(map(set, ours)) == list(map(set, theirs))
    if is_same and ours != theirs and "state_dict" in found:
        return f'the parameters of "{player.name}" are in another order, by which its own `state_dict` numbers them'
    if optimizer_state.has_own_code(player, "load_state_dict"):
        return None
    if found["class"].rpartition(".")[2] != player.optimizer_class.__name__:
        return f'"{player.name}" used {found["class"]}, not {class_name(player.optimizer_class)}'
    now, before = set().union(*ours), set().union(*theirs)
    # As in torch, parameters that have other names by now go by position.
    is_renamed = before - now and not (before - now) & in_model and list(map(len, ours)) == list(map(len, theirs))
    if is_same or is_renamed:
        return None
    return f'the parameters of "{player.name}" differ in {sorted(now ^ before)[:_LISTED] or "their grouping"}'


def _names(groups: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    return [group["params"] for group in groups]


def _put_in_order(saved: dict[str, Any], found: Mapping[str, Any], player: Player) -> None:
    """List each saved group's numbers in the order that its parameters have now, as torch pairs by position."""
    groups = zip(saved["param_groups"], _names(found["param_groups"]), _names(outline(player)), strict=False)
    for group, theirs, ours in groups:
        if set(theirs) == set(ours):
            places = {name: place for place, name in enumerate(theirs)}
            for key in group.keys() & {"params", "param_names"}:
                group[key] = [group[key][places[name]] for name in ours]


def load_state_dict(player: Player, saved: Any) -> None:
    """Call `load_state_dict`. Ours opens the same context, but the user may have assigned another to the optimizer."""
    with optimizer_state.loading_plain(player, recycling=True):
        player.optimizer.load_state_dict(saved)


def _load_directly(player: Player, saved: Mapping[str, Any], reader: Reader) -> None:
    """Set the state and groups from a checkpoint that was saved without a call of the user's `state_dict`."""
    if player.group.rank == 0:
        warnings.warn(
            f'{reader.path} is from a release that did not save what the `state_dict` of "{player.name}" adds. Its '
            "optimizer resumes with its state and groups alone, and without a call of `load_state_dict`.",
            stacklevel=2,
        )
    with optimizer_state.loading_plain(player):
        state = player.optimizer.state = collections.defaultdict(dict)
        for group, found in zip(player.optimizer.param_groups, saved["param_groups"], strict=True):
            optimizer_state.restore_options(group, found)
            for param, number in zip(group["params"], found["params"], strict=True):
                state[param] = saved["state"].get(number, {})
