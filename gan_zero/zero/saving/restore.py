"""Loading a checkpoint of any layout: each rank reads the elements that it owns now."""

import collections
import functools
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gan_zero import torch_private
from gan_zero.checkpoint import CheckpointError, Reader, buffer_key, weight_key
from gan_zero.checkpoint.keys import group_keys
from gan_zero.comm.group import Group
from gan_zero.zero.saving import loader_position, loaders, optimizer_state, random_state
from gan_zero.zero.saving.snapshot import class_name
from gan_zero.zero.saving.stored import Stored, source_of
from gan_zero.zero.state import ShardedState
from gan_zero.zero.weights.replicated import fill

_LISTED = 20
_LARGE_BUFFER = 2**16  # Elements. Smaller ones go through `load_state_dict` together, and so through its hooks.


def stored_state_dict(reader: Reader, group: Group) -> dict[str, Any]:
    """The saved state dict, with this rank's own buffers if the number of ranks is the same, and else rank 0's."""
    model = reader.state("model")
    rank = _saved_rank(reader, group)
    extra = reader.rank_state(rank).get("extra", model["extra"]) if rank and model["extra"] else model["extra"]
    entries: Any = collections.OrderedDict()
    for name in model["keys"]:
        keys = (weight_key(model["aliases"].get(name, name)), buffer_key(rank, name), buffer_key(0, name))
        entries[name] = (
            extra[name] if name in extra else Stored.of(reader, next(k for k in keys if k in reader.tensors))
        )
    torch_private.set_metadata(entries, model["metadata"])
    return entries


def _saved_rank(reader: Reader, group: Group) -> int:
    return group.rank if reader.world_size == group.size else 0


def restore_model(state: ShardedState, saved: Mapping[str, Any], *, strict: bool) -> None:
    """Collective. `saved` is a state dict of stored or of plain tensors."""
    model, weights = state.model, state.weights
    entries = model.state_dict(keep_vars=True)
    slots = {
        key: slot for key, value in entries.items() if isinstance(value, Tensor) and (slot := state.slots.get(value))
    }
    require_match(entries, saved, strict)
    for key, slot in slots.items():
        if isinstance(stored := saved.get(key), Stored) and stored.key == buffer_key(
            _saved_rank(stored.reader, state.group), key
        ):
            weights.keep_on_rank(slot)
    weights.before_writes()
    with state.group.together("loading the weights", error_type=CheckpointError), torch.no_grad():
        for slot, key in {slot: key for key, slot in slots.items() if key in saved}.items():
            weights.write(slot, source_of(saved[key]))
        buffers = {id(buffer) for buffer in model.buffers() if buffer.numel() >= _LARGE_BUFFER}
        large = {key for key, value in entries.items() if id(value) in buffers and key in saved}
        for key in large:
            fill(entries[key], source_of(saved[key]), 0)
        others: Any = collections.OrderedDict(
            (key, value.values_or_raise() if isinstance(value, Stored) else value)
            for key, value in saved.items()
            if key in entries and key not in slots and key not in large
        )
        torch_private.set_metadata(others, torch_private.metadata_of(saved))
        model.load_state_dict(others, strict=False)
    weights.after_writes()


def weights_only_error(reader: Reader) -> CheckpointError:
    return CheckpointError(
        f"{reader.path} holds weights only, so training can't resume from it. To start anew from its weights, call "
        "`model.load_state_dict(gan_zero.load_weights(path))` first."
    )


def check_players(state: ShardedState, reader: Reader) -> None:
    if not state.players:
        return
    if "players" not in reader.sections:
        raise weights_only_error(reader)
    saved = reader.state("players")
    if len(saved) != len(state.players):
        raise CheckpointError(
            f"{reader.path} has the players {list(saved)}, not {list(state.players)}. {_SAME_OPTIMIZERS}"
        )
    for player, found in _paired(state, saved):
        if found["class"].rpartition(".")[2] != class_name(player).rpartition(".")[2]:
            raise CheckpointError(
                f'In {reader.path}, "{player.name}" used {found["class"]}, not {class_name(player)}. {_SAME_OPTIMIZERS}'
            )
        groups = [{player.slot_of(p).name for p in group["params"]} for group in player.optimizer.param_groups]
        if groups != (saved_groups := [set(group["params"]) for group in found["param_groups"]]):
            differing = sorted(set().union(*groups) ^ set().union(*saved_groups))[:_LISTED] or "their grouping"
            raise CheckpointError(
                f'In {reader.path}, the parameters of "{player.name}" differ in {differing}. {_SAME_OPTIMIZERS}'
            )


_SAME_OPTIMIZERS = "Resume with the same optimizers, or take only the weights with `gan_zero.load_weights(path)`."


def restore_players(state: ShardedState, reader: Reader) -> None:
    """Collective."""
    if not state.players:
        return
    with state.group.together("loading the optimizers", error_type=CheckpointError), torch.no_grad():
        check_players(state, reader)
        stored = group_keys(reader.tensors, "optimizer")
        for player, found in _paired(state, reader.state("players")):
            player.optimizer.zero_grad()
            earlier, player.optimizer.state = player.optimizer.state, collections.defaultdict(dict)
            for group, saved_group in zip(player.optimizer.param_groups, found["param_groups"], strict=True):
                optimizer_state.restore_options(group, saved_group)
                for slot in map(player.slot_of, group["params"]):
                    entries = dict(found["state"].get(slot.name, {}))
                    for entry, keys in stored.items():
                        if key := keys.get(slot.name):
                            source = functools.partial(reader.read_into, key)
                            entries[entry] = optimizer_state.PerElement(source, reader.tensors[key].dtype)
                    if entries:
                        optimizer_state.restore(player, slot, group, entries, earlier.pop(slot.param, None))
            player.skips.restore(found)
            if player.own_scale is not None:
                player.own_scale.restore(found.get("loss_scale"))
        if state.shared_scale is not None and "loss_scale" in reader.sections:
            state.shared_scale.restore(reader.state("loss_scale"))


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


def _paired(state: ShardedState, saved: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    """By name, or in order if the players have been renamed."""
    if saved.keys() == state.players.keys():
        return [(player, saved[name]) for name, player in state.players.items()]
    return list(zip(state.players.values(), saved.values(), strict=True))


def require_match(entries: Mapping[str, Any], saved: Mapping[str, Any], strict: bool) -> None:
    def shape(value: Any) -> str:
        return str(tuple(value.shape)) if isinstance(value, Tensor) else "extra state"

    faults = [
        f"{key} is {shape(value)} in the model and {shape(saved[key])} in the checkpoint"
        for key, value in entries.items()
        if key in saved and shape(value) != shape(saved[key]) and not key.endswith("_extra_state")
    ]
    if strict:
        faults += [f"{key} {shape(value)} is only in the model" for key, value in entries.items() if key not in saved]
        faults += [
            f"{key} {shape(value)} is only in the checkpoint" for key, value in saved.items() if key not in entries
        ]
    if faults:
        more = [f"and {len(faults) - _LISTED} more"] if len(faults) > _LISTED else []
        raise CheckpointError(
            "The model does not match the checkpoint:\n  " + "\n  ".join(faults[:_LISTED] + more) + "\nBuild the model "
            "as it was saved, or take the parts that fit from `gan_zero.load_weights(path)`."
        )
