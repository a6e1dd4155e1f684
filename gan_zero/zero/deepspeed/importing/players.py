"""Splits the one optimizer of a DeepSpeed engine into players."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from gan_zero.checkpoint import CheckpointError
from gan_zero.zero.deepspeed.stock_checkpoint import StockCheckpoint

# The entries of a scheduler's state that have a value for each parameter group.
_BY_GROUP = {"base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums"}


@dataclasses.dataclass(frozen=True)
class ImportedPlayer:
    """The part of a stock engine's optimizer that becomes one player."""

    name: str
    source: StockCheckpoint
    groups: dict[int, list[str]]  # By the number of a group of the engine's optimizer: its parameters in this player.

    @property
    def parameters(self) -> list[str]:
        return [name for names in self.groups.values() for name in names]

    def scheduler_state(self, state: Any) -> Any:
        """The state of a scheduler of the engine's optimizer, had it been built on this player's."""
        if isinstance(state, list):  # Such as the schedulers within a `SequentialLR`.
            return [self.scheduler_state(each) for each in state]
        if type(state) is not dict:
            return state
        return {
            key: [value[number] for number in self.groups]
            if key in _BY_GROUP and isinstance(value, list) and len(value) == len(self.source.groups)
            else self.scheduler_state(value)
            for key, value in state.items()
        }


def whole(name: str, source: StockCheckpoint) -> ImportedPlayer:
    """Return one player with all of the optimizer's groups."""
    return ImportedPlayer(name, source, {number: group.names for number, group in enumerate(source.groups)})


def by_groups(source: StockCheckpoint) -> list[ImportedPlayer]:
    """A player for each group, named after its networks. Groups on the same networks share a player."""
    paths = [[name.split(".") for name in group.names] for group in source.groups]
    depth = len(os.path.commonprefix([path[:-1] for group in paths for path in group]))  # noqa: RUF071
    players: dict[frozenset[str], ImportedPlayer] = {}
    for number, group in enumerate(paths):
        if networks := dict.fromkeys(path[depth] for path in group):
            player = players.setdefault(frozenset(networks), ImportedPlayer("+".join(networks), source, {}))
            player.groups[number] = source.groups[number].names
    return list(players.values())


def by_submodules(source: StockCheckpoint, submodules: Mapping[str, Sequence[str]]) -> list[ImportedPlayer]:
    """Return a player for each entry of `submodules`. A parameter goes with the innermost that holds it."""
    players = {name: ImportedPlayer(name, source, {}) for name in submodules}
    owners = {path: name for name, paths in submodules.items() for path in paths}
    if len(owners) < sum(map(len, submodules.values())):
        raise ValueError("A submodule is named twice in --player. Give each to one player.")
    unused = set(owners)
    for number, group in enumerate(source.groups):
        for name in group.names:
            holders = [path for path in owners if f"{name}.".startswith(f"{path}.")]
            if not holders:
                raise ValueError(f'{source.path} trains "{name}", which no --player has. Add its submodule to one.')
            unused.discard(path := max(holders, key=len))
            players[owners[path]].groups.setdefault(number, []).append(name)
    if unused:
        raise ValueError(f'{source.path} trains nothing in "{min(unused)}". Remove it from --player.')
    return list(players.values())


def optimizer_class(player: ImportedPlayer) -> str:
    """Return the name of the optimizer's class, as far as the groups' options tell. DeepSpeed doesn't record it."""
    groups = [player.source.groups[number].options for number in player.groups]
    found = {_kind_of_adam(options, player.source.optimizer_config) for options in groups}
    if None in found:
        raise CheckpointError(
            f'{player.source.path} does not say which optimizer trained "{player.name}". Name the class that you will '
            "resume with, as in --optimizer AdamW."
        )
    return "torch.optim.adamw.AdamW" if "AdamW" in found else "torch.optim.adam.Adam"


def _kind_of_adam(options: Mapping[str, Any], config: Mapping[str, Any]) -> str | None:
    is_kernel = options.get("bias_correction") is True and "max_coeff" not in options  # LAMB has that.
    if ("amsgrad" not in options and not is_kernel) or options.get("bias_correction") is False:
        return None
    if "decoupled_weight_decay" in options:
        return "AdamW" if options["decoupled_weight_decay"] else "Adam"
    configured = str(config.get("type")).lower()
    if configured == "adamw":
        return "AdamW"
    if not options.get("weight_decay"):
        return "Adam"
    if configured == "adam":  # DeepSpeed's "Adam" decouples the decay unless it is told not to.
        return "AdamW" if config.get("params", {}).get("adam_w_mode", True) else "Adam"
    return None
