"""Loading a checkpoint of any layout: each rank reads the elements that it owns now."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from gan_zero.checkpoint import HOOKED_OPTIMIZERS, CheckpointError, Reader, optimizer_states
from gan_zero.checkpoint.plain import listed
from gan_zero.comm.group import Group
from gan_zero.zero.player import Player
from gan_zero.zero.state import ShardedState
from gan_zero.zero.state_dict import loader_position, loaders, optimizer_loading, partial, random_state
from gan_zero.zero.state_dict.loading import Loading
from gan_zero.zero.state_dict.stored import StoredTensors, fingerprint_of_stored


def restore_snapshot(
    state: ShardedState,
    reader: Reader,
    handout: StoredTensors,
    hooked: Sequence[Any] | None = None,
    *,
    weights_only: bool = False,
) -> None:
    """Collective: the partner of `take_snapshot`. Each load of a directory calls it once, after the model's own load.

    `hooked` is Lightning's list of optimizer states, as the hooks have left it. `weights_only` is for evaluation.
    """
    if weights_only or not state.players:
        return
    with state.group.together("loading the optimizers", error_type=CheckpointError):
        saved = optimizer_states(reader, functools.partial(handout.tensor, reader)).get("optimizer_states")
        is_edited = hooked is not None and fingerprint_of_stored(hooked) != fingerprint_of_stored(saved)
        if state.group.agree("comparing the optimizer states", is_edited) or HOOKED_OPTIMIZERS in reader.sections:
            optimizer_loading.load_by_position(state, (saved if hooked is None else hooked) or [])
        else:
            optimizer_loading.load_by_name(state, reader, saved or [])
        players = reader.state("players") if "players" in reader.sections else {}
        for player, name in optimizer_loading.paired(state, players):
            _restore_player(player, players[name])
        if state.shared_scale is not None and "loss_scale" in reader.sections:
            state.shared_scale.restore(reader.state("loss_scale"))


def restore_what_fits(state: ShardedState, reader: Reader, handout: StoredTensors) -> list[str]:
    """Collective: `restore_snapshot` for other optimizers than were saved. Returns what did not fit, as sentences."""
    players = reader.state("players") if "players" in reader.sections else {}
    faults = [f'Unexpected player "{name}".' for name in players if name not in state.players]
    with state.group.together("loading the optimizers", error_type=CheckpointError):
        states = {}
        if players and HOOKED_OPTIMIZERS not in reader.sections:
            saved = optimizer_states(reader, functools.partial(handout.tensor, reader))["optimizer_states"]
            states = dict(zip(players, saved, strict=True))
        for name, player in state.players.items():
            if name not in states or not partial.load_by_parameter_name(player, players[name], states[name]):
                faults.append(f'No saved optimizer fits "{name}", so it keeps its own state.')
                continue
            _restore_player(player, players[name])
            before = {each for group in players[name]["param_groups"] for each in group["params"]}
            if new := [slot.name for slot in player.slots.values() if slot.name not in before]:
                faults.append(f'"{name}" has no optimizer state for {listed(new)}.')
        if state.shared_scale is not None and "loss_scale" in reader.sections:
            state.shared_scale.restore(reader.state("loss_scale"))
    return faults


def warn_of_mismatch(reader: Reader, missing: list[str], unexpected: list[str], others: list[str]) -> None:
    faults = [f"Missing, and left as they were: {listed(missing)}."] if missing else []
    faults += [f"Unexpected, and not loaded: {listed(unexpected)}."] if unexpected else []
    if faults := faults + others:
        warnings.warn(f"{reader.path} was loaded in part.\n  " + "\n  ".join(faults), stacklevel=4)


def _restore_player(player: Player, saved: Mapping[str, Any]) -> None:
    player.skips.restore(saved)
    if player.own_scale is not None:
        player.own_scale.restore(saved.get("loss_scale"))


@contextlib.contextmanager
def loading_model(model: nn.Module, group: Group, state: ShardedState | None) -> Iterator[Loading]:
    """Collective: around the `load_state_dict` of a model that has its final layout."""
    if state is not None:
        state.weights.before_writes()
    loading = Loading(model, group)
    with loading.watching("loading the model"):
        yield loading
    loading.finish(state)


def restore_loader(reader: Reader, group: Group, loader: Any, device: torch.device) -> None:
    """Collective. If one rank's position does not fit its loader, no rank's is used."""
    with group.together("loading the position in the data", error_type=CheckpointError):
        saved = reader.rank_state(group.rank).get("loader") if group.rank < reader.world_size else None
        fits = saved is not None and saved["layout"] == [group.size, loaders.describe(loader)]
        if all(group.meet("comparing the loaders", fits)):
            assert saved is not None
            loader_position.restore(loader, saved, device)
        elif group.rank == 0:
            reason = "was saved with another number of ranks, batch size, length or number of workers"
            warnings.warn(
                f"{reader.path} {reason if saved else 'was saved without `loader=`'}, so the loader starts from its "
                "first batch.",
                stacklevel=3,
            )


def restore_random_state(reader: Reader, group: Group, device: torch.device) -> None:
    """A rank that did not exist then keeps its own generators: two ranks with one state would draw the same noise."""
    with group.together("loading the random state", error_type=CheckpointError):
        if group.rank < reader.world_size and (state := reader.rank_state(group.rank).get("random")):
            random_state.restore(state, device)
