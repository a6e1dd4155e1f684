"""Between a rank's slices of optimizer state and the whole, named entries that checkpoints and plain torch use."""

import collections
import contextlib
import copy
import dataclasses
import functools
from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from gan_zero import torch_private
from gan_zero.patching import patched
from gan_zero.zero.layout import Slot
from gan_zero.zero.player import Player
from gan_zero.zero.saving.stored import source_of
from gan_zero.zero.stepping.presenter import Presenter
from gan_zero.zero.stepping.slices import Elements, Slice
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
            each = {key: value for key, value in state.items() if player.presenter.is_per_element(slot, key, value)}
            yield slot, each, {key: value for key, value in state.items() if key not in each}


def loose_entries(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """Some optimizers keep a counter in `state` itself, beside the parameters."""
    return {key: value for key, value in state.items() if not isinstance(key, Tensor)}


def whole_entries(player: Player) -> dict[str, tuple[dict[str, torch.dtype], dict[str, Any]]]:
    """Collective: by parameter name, the dtypes of its entries per element, and the values of the others."""
    mine = {
        slot.name: ({key: value.dtype for key, value in each.items()}, _on_cpu(whole))
        for slot, each, whole in entries(player)
        if slot.start == 0 and slot.size
    }
    found = player.group.collect(f'listing the optimizer state of "{player.name}"', mine)
    return {name: entry for part in found for name, entry in part.items()}


def gather(player: Player, *, lazily: bool = False) -> Any:
    """The state that the plain optimizer would have. `lazily`, an entry is gathered only if it is used as a whole."""
    presenter, held = player.presenter, player.optimizer.state
    if not any(map(presenter.slices_state, player.slots.values())):
        return held
    player.group.meet("optimizer.state_dict()")
    described = whole_entries(player)
    state: Any = collections.defaultdict(dict, loose_entries(held))
    for slot in player.slots.values():
        if slot.name in described:
            dtypes, whole = described[slot.name]
            state[slot.param].update(copy.deepcopy(whole))
            for key, dtype in dtypes.items():
                piece = held[slot.param][key].reshape(-1) if slot.size else presenter.empty_master(slot).to(dtype)
                entry = Slice.of(Elements(_Quiet(presenter), slot, piece))
                state[slot.param][key] = entry if lazily else entry.whole().cpu()
    return state


@dataclasses.dataclass
class _Quiet:
    """The owner of slices that are outside a step, where gathering one is worth no notice."""

    presenter: Presenter

    def prepare(self) -> None:
        pass

    def notice(self, call: str) -> None:
        pass

    def gather(self, slot: Slot, piece: Tensor) -> Tensor:
        return self.presenter.gather(slot, piece)


def gather_slices_in(tree: Any) -> Any:
    """Collective. An optimizer's own code may have put a `Slice` anywhere."""
    if not any(isinstance(leaf, Slice) for leaf in torch_private.tree_leaves(tree)):
        return tree
    if type(tree) is dict:
        return {key: gather_slices_in(value) for key, value in tree.items()}
    return torch_private.tree_map_only(Slice, Slice.whole, tree)


@contextlib.contextmanager
def as_in_plain_torch(player: Player, *, lazily: bool = False) -> Iterator[None]:
    """Collective: a context in which the optimizer has the state that a plain one would."""
    with player.presenter.suspended():
        player.follow()
        with player.presenter.bypassed(), patched(player.optimizer, state=gather(player, lazily=lazily)):
            yield


def plain_state_dict(player: Player, *args: Any, **kwargs: Any) -> Any:
    """Collective. The user's class makes it, so any override or hook has its say."""
    with as_in_plain_torch(player):
        return gather_slices_in(player.optimizer_class.state_dict(player.optimizer, *args, **kwargs))


def load_plain(player: Player, *args: Any, **kwargs: Any) -> Any:
    """The user's class loads it, and this rank then keeps its slices."""
    optimizer = player.optimizer
    with player.presenter.suspended():
        player.follow()
        groups = optimizer.param_groups
        with player.presenter.bypassed(), torch_private.loading_uncast():
            result = player.optimizer_class.load_state_dict(optimizer, *args, **kwargs)
        if optimizer.param_groups is not groups and len(optimizer.param_groups) == len(groups):
            for group, loaded in zip(groups, optimizer.param_groups, strict=True):
                restore_options(group, loaded)
            optimizer.param_groups = groups
        slice_existing(player)
    return result


def slice_existing(player: Player, slots: Container[Slot] | None = None) -> None:
    """Keep this rank's part of state that is whole: that of these parameters, or of all."""
    state = player.optimizer.state = collections.defaultdict(dict, player.optimizer.state)
    for group in player.optimizer.param_groups:
        for slot in map(player.slot_of, group["params"]):
            if (slots is None or slot in slots) and (found := state.pop(slot.param, None)):
                restore(player, slot, group, _describe(player, slot, found))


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
    presenter = player.presenter
    if not presenter.holds_state(slot):
        return
    sliced, empty = presenter.slices_state(slot), presenter.empty_master(slot)
    like = slot.master  # For its memory format.
    if like is None or slot.sliced:
        like = empty.new_empty(()).expand((slot.size,) if sliced else slot.shape)
    state = player.optimizer.state[slot.param] = {}
    presenter.note_per_element(slot, {key for key, value in saved.items() if isinstance(value, PerElement)})
    for key, value in saved.items():
        if isinstance(value, PerElement):
            dtype, old = empty.dtype if value.dtype.is_floating_point else value.dtype, (spare or {}).get(key)
            if isinstance(old, Tensor) and (old.shape, old.device, old.dtype) == (like.shape, like.device, dtype):
                state[key] = old
            else:
                state[key] = torch.empty_like(like, dtype=dtype)
            if like.numel():
                fill(state[key], value.source, slot.start if sliced else 0)
        elif isinstance(value, Tensor):
            on_host = key in ("step", "mu_product") and not (group.get("fused") or group.get("capturable"))
            on_host &= not issubclass(player.optimizer_class, torch.optim.ASGD)
            state[key] = value.to("cpu" if on_host else empty.device, copy=True)
        else:
            state[key] = _moved(value, empty.device)


def _describe(player: Player, slot: Slot, state: Mapping[str, Any]) -> dict[str, Any]:
    described = dict(state)
    for key, value in state.items():
        if not isinstance(value, Tensor) or key in player.traits.whole_entries:
            continue
        if value.shape == slot.shape:
            described[key] = PerElement(source_of(value), value.dtype)
        elif player.presenter.slices_state(slot) and value.shape == (slot.size,):  # From another sharded optimizer.
            described[key] = PerElement(lambda start, out, own=value: out.copy_(own), value.dtype)  # type: ignore[misc]
        elif player.traits.is_stock:
            raise ValueError(
                f"The optimizer's {key} for {slot.name} has shape {tuple(value.shape)}, but the parameter has "
                f"{tuple(slot.shape)}. Load the state of an optimizer over the same parameters."
            )
    return described


def _moved(value: Any, device: torch.device | str) -> Any:
    return torch_private.tree_map_only(Tensor, lambda tensor: tensor.detach().to(device, copy=True), value)


_on_cpu = functools.partial(_moved, device="cpu")
