"""Between a rank's slices of optimizer state and the whole, named entries that checkpoints and plain torch use."""

import collections
import copy
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from gan_zero import torch_private
from gan_zero.comm import collectives
from gan_zero.zero.layout import Slot
from gan_zero.zero.player import Player
from gan_zero.zero.saving.stored import source_of
from gan_zero.zero.weights.replicated import Source, fill


@dataclasses.dataclass(frozen=True)
class PerElement:
    """An entry with a value for each element of its parameter, which is read in part when it is needed."""

    source: Source
    dtype: torch.dtype


def entries(player: Player) -> Iterator[tuple[Slot, dict[str, Tensor], dict[str, Any]]]:
    """For each parameter with state on this rank: its entries per element, and those of the whole parameter."""
    for slot in player.slots.values():
        if state := player.optimizer.state.get(slot.param):
            shape = (slot.size,) if slot.sliced else slot.shape
            each = {key: value for key, value in state.items() if _is_per_element(player, key, value, shape)}
            yield slot, each, {key: value for key, value in state.items() if key not in each}


def whole_entries(player: Player) -> dict[str, tuple[dict[str, torch.dtype], dict[str, Any]]]:
    """Collective: by parameter name, the dtypes of its entries per element, and the values of the others."""
    mine = {
        slot.name: ({key: value.dtype for key, value in each.items()}, _on_cpu(whole))
        for slot, each, whole in entries(player)
        if slot.start == 0 and slot.size
    }
    found = player.group.collect(f'listing the optimizer state of "{player.name}"', mine)
    return {name: entry for part in found for name, entry in part.items()}


def gather(player: Player) -> Any:
    """The state that the plain optimizer would have."""
    if not any(slot.sliced for slot in player.slots.values()):
        return player.optimizer.state
    player.group.meet("optimizer.state_dict()")
    described = whole_entries(player)
    state: Any = collections.defaultdict(dict)
    for slot in player.slots.values():
        if slot.name in described:
            dtypes, whole = described[slot.name]
            state[slot.param].update(copy.deepcopy(whole))
            for key, dtype in dtypes.items():
                piece = player.optimizer.state[slot.param][key] if slot.size else torch.empty(0, dtype=dtype)
                state[slot.param][key] = collectives.gather_uneven(
                    player.group, piece, slot.start, slot.shape, player.device
                ).cpu()
    return state


def slice_existing(player: Player) -> None:
    """Keep this rank's part of the state that an optimizer had before it was sharded."""
    state = dict(player.optimizer.state)
    player.optimizer.state = collections.defaultdict(dict)
    for group in player.optimizer.param_groups:
        for param in group["params"]:
            if found := state.pop(param, None):
                restore(player, slot := player.slot_of(param), group, _describe(player, slot, found))


def load_plain(player: Player, state_dict: Mapping[str, Any]) -> None:
    groups, saved_groups = player.optimizer.param_groups, state_dict["param_groups"]
    sizes, saved_sizes = ([len(group["params"]) for group in each] for each in (groups, saved_groups))
    if sizes != saved_sizes:
        raise ValueError(f'The optimizer of "{player.name}" has groups of {sizes} parameters, not {saved_sizes}.')
    player.optimizer.state = collections.defaultdict(dict)
    for group, saved in zip(groups, saved_groups, strict=True):
        restore_options(group, saved)
        for param, index in zip(group["params"], saved["params"], strict=True):
            if found := state_dict["state"].get(index):
                restore(player, slot := player.slot_of(param), group, _describe(player, slot, found))


def restore_options(group: dict[str, Any], saved: Mapping[str, Any]) -> None:
    for key, value in saved.items():
        if isinstance(current := group.get(key), Tensor) and isinstance(value, Tensor):
            current.copy_(value)  # A learning rate that is a tensor stays on its device.
        elif key not in ("params", "param_names"):
            group[key] = copy.deepcopy(value)


def restore(
    player: Player, slot: Slot, group: Mapping[str, Any], saved: Mapping[str, Any], spare: dict[str, Any] | None = None
) -> None:
    """Set one parameter's state, on the devices and in the dtypes that torch's own loading would choose.

    The tensors of `spare`, its earlier state, are filled where they fit, so that loading takes no memory twice.
    """
    if (master := slot.master) is None:
        return
    state = player.optimizer.state[slot.param] = {}
    for key, value in saved.items():
        if isinstance(value, PerElement):
            dtype, old = master.dtype if value.dtype.is_floating_point else value.dtype, (spare or {}).get(key)
            fits = isinstance(old, Tensor) and (old.shape, old.device) == (master.shape, master.device)
            state[key] = (
                old if old is not None and fits and old.dtype == dtype else torch.empty_like(master, dtype=dtype)
            )
            fill(state[key], value.source, slot.start if slot.sliced else 0)
        elif isinstance(value, Tensor):
            on_host = key in ("step", "mu_product") and not (group.get("fused") or group.get("capturable"))
            on_host &= not issubclass(player.optimizer_class, torch.optim.ASGD)
            state[key] = value.to("cpu" if on_host else master.device, copy=True)
        else:
            state[key] = _moved(value, master.device)


def _describe(player: Player, slot: Slot, state: Mapping[str, Any]) -> dict[str, Any]:
    described = dict(state)
    for key, value in state.items():
        if _is_per_element(player, key, value, slot.shape):
            described[key] = PerElement(source_of(value), value.dtype)
        elif player.traits.elementwise and isinstance(value, Tensor) and value.numel() > 1:
            raise ValueError(
                f"The optimizer's {key} for {slot.name} has shape {tuple(value.shape)}, but the parameter has "
                f"{tuple(slot.shape)}. Load the state of an optimizer over the same parameters."
            )
    return described


def _is_per_element(player: Player, key: str, value: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(value, Tensor) and value.shape == shape and key not in player.traits.whole_entries


def _moved(value: Any, device: torch.device | str) -> Any:
    return torch_private.tree_map_only(Tensor, lambda tensor: tensor.detach().to(device, copy=True), value)


_on_cpu = functools.partial(_moved, device="cpu")
