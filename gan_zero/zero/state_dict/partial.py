"""`strict=False`: giving the optimizers what fits of a checkpoint of another model."""

from collections.abc import Mapping
from typing import Any

from gan_zero.checkpoint import CheckpointError, Reader
from gan_zero.zero.player import Player
from gan_zero.zero.state import ShardedState
from gan_zero.zero.state_dict import optimizer_loading, optimizer_state
from gan_zero.zero.state_dict.optimizer_entries import outline


def players_fit(state: ShardedState, reader: Reader) -> bool:
    try:
        optimizer_loading.check_players(state, reader)
    except CheckpointError:
        return False
    return True


def load_by_parameter_name(player: Player, found: Mapping[str, Any], saved: dict[str, Any]) -> bool:
    """Collective. `found` describes the saved player, and `saved` is its state dict. Returns whether they fit.

    A parameter that is new to the optimizer starts without state.
    """
    ours, theirs = ([group["params"] for group in groups] for groups in (outline(player), found["param_groups"]))
    if found["class"].rpartition(".")[2] != player.optimizer_class.__name__:
        return False
    if ours != theirs:
        if len(ours) != len(theirs) or "state_dict" in found or found.get("loose"):  # Those go by position.
            return False
        before = {name: number for number, name in enumerate(name for names in theirs for name in names)}
        now = {name: number for number, name in enumerate(name for names in ours for name in names)}
        groups = [
            {key: value for key, value in group.items() if key != "param_names"} | {"params": [*map(now.get, names)]}
            for group, names in zip(saved["param_groups"], ours, strict=True)
        ]
        state = {now[name]: saved["state"][before[name]] for name in now if before.get(name) in saved["state"]}
        saved = {"state": state, "param_groups": groups}
    player.optimizer.zero_grad()
    with optimizer_state.loading_plain(player, recycling=True):
        player.optimizer.load_state_dict(saved)
    return True
