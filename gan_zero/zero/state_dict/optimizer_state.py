"""Between a rank's slices of optimizer state and the whole, named entries that checkpoints and plain torch use."""

import collections
import contextlib
import copy
import dataclasses
import functools
import weakref
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from gan_zero import torch_private
from gan_zero.patching import patched
from gan_zero.zero.layout import HALF, Slot
from gan_zero.zero.optim.presenter import Presenter
from gan_zero.zero.optim.slices import Elements, Slice
from gan_zero.zero.player import Player
from gan_zero.zero.state_dict.stored import Stored, source_of
from gan_zero.zero.weights.drift import checksums_in
from gan_zero.zero.weights.replicated import Source, fill

_Spares = dict[Slot, dict[str, tuple[Tensor, Callable[[], Tensor | None]]]]
_Dtype = tuple[int, torch.dtype]  # The `id` of a parameter, and the dtype of one of its entries.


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
        if (held := player.presenter.held(slot)).start == 0 and held.size and player.group.replicas.rank == 0
    }
    found = player.group.collect(f'listing the optimizer state of "{player.name}"', mine)
    return {name: entry for part in found for name, entry in part.items()}


def gather(player: Player, *, lazily: bool = False) -> Any:
    """The state that the plain optimizer would have. `lazily`, an entry is gathered only if it is used as a whole."""
    presenter, held = player.presenter, player.optimizer.state
    if not any(map(presenter.shards_state, player.slots.values())):
        return held
    player.group.meet("optimizer.state_dict()")
    described = whole_entries(player)
    state: Any = collections.defaultdict(dict, loose_entries(held))
    for slot in map(presenter.held, player.slots.values()):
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


def gather_slices_in(tree: Any, whole: Callable[[Slice], Tensor] = Slice.whole) -> Any:
    """Collective. An optimizer's own code may have put a `Slice` anywhere."""
    if not any(isinstance(leaf, Slice) for leaf in torch_private.tree_leaves(tree)):
        return tree
    if type(tree) is dict:
        return {key: gather_slices_in(value, whole) for key, value in tree.items()}
    return torch_private.tree_map_only(Slice, whole, tree)


@contextlib.contextmanager
def as_in_plain_torch(player: Player, *, lazily: bool = False) -> Iterator[None]:
    """Collective: a context in which the optimizer has the state that a plain one would."""
    with player.presenter.suspended():
        if player.presenter.is_running:  # The user's saving or loading code has called this.
            yield
            return
        player.follow()
        player.require_same_state()
        held, may_edit = player.optimizer.state, has_own_code(player, "state_dict")
        with player.presenter.bypassed(), patched(player.optimizer, state=gather(player, lazily=lazily or may_edit)):
            yield
            shown = player.optimizer.state
        if may_edit and shown is not held:
            _keep_edits(player, shown)


def _keep_edits(player: Player, shown: Any) -> None:
    """Make the user's changes of the state that `gather` showed. What they have not replaced keeps its memory."""
    spares: _Spares = collections.defaultdict(dict)
    for slot, each, _ in entries(player):
        for key, held in each.items():
            if isinstance(now := shown.get(slot.param, {}).get(key), Slice) and now.elements.piece.is_set_to(held):
                spares[slot][key] = held, lambda: None
    player.optimizer.state = shown
    with torch.inference_mode(False), torch.no_grad():
        _slice(player, None, spares, maybe_sliced=False)


def plain_state_dict(player: Player, *args: Any, **kwargs: Any) -> Any:
    """Collective. The user's class makes it, so any override or hook has its say."""
    with as_in_plain_torch(player):
        state_dict = player.optimizer_class.state_dict(player.optimizer, *args, **kwargs)
        return gather_slices_in(state_dict, lambda each: each.whole().cpu())


def load_plain(player: Player, *args: Any, **kwargs: Any) -> Any:
    is_users_call = not player.presenter.is_running  # Our own loading has compared the ranks' checkpoints.
    with loading_plain(player):
        result = player.optimizer_class.load_state_dict(player.optimizer, *args, **kwargs)
        if is_users_call and player.group.size > 1 and any(slot.sliced for slot in player.slots.values()):
            player.loaded = sorted(checksums_in(list(player.optimizer.state.values())))
        return result


@contextlib.contextmanager
def loading_plain(player: Player, *, recycling: bool = False) -> Iterator[None]:
    """A context in which the optimizer is given whole state. This rank then keeps its slices.

    It is collective if the user has loading code of their own, which may look at the earlier state too.
    `recycling` fills the earlier state's tensors, which spares the allocator a second set.
    """
    optimizer, presenter = player.optimizer, player.presenter
    with presenter.suspended():
        if presenter.is_running:
            yield
            return
        player.follow()
        player.loaded = None
        groups, is_watched = optimizer.param_groups, has_own_code(player, "load_state_dict")
        if is_watched:
            optimizer.state = gather(player, lazily=True)
        earlier = id(optimizer.state)  # A reference would keep it in memory beside the new one.
        spares = _spares(player) if recycling and not is_watched else {}
        may_cast = is_watched or not player.optimizer_class.__setstate__.__module__.startswith(("torch.", "deepspeed."))
        saved_dtypes: set[_Dtype] = set()

        def place(param: Tensor, value: Tensor) -> Tensor:
            if may_cast:
                saved_dtypes.add((id(param), value.dtype))
            return _beside(param, value) if may_cast else value

        try:
            with presenter.bypassed(), torch_private.loading_uncast(place):
                yield
        finally:
            if optimizer.param_groups is not groups and len(optimizer.param_groups) == len(groups):
                for group, loaded in zip(groups, optimizer.param_groups, strict=True):
                    restore_options(group, loaded)
                optimizer.param_groups = groups
            if is_watched or id(optimizer.state) != earlier:
                with torch.no_grad():
                    _slice(player, None, spares, maybe_sliced=False, saved_dtypes=saved_dtypes)
        player.follow()  # The user's code may have added a group.


def _beside(param: Tensor, value: Tensor) -> Tensor:
    """On the parameter's device and in its master's dtype, as the user's code expects, but only once that uses it."""
    dtype = value.dtype
    if value.is_floating_point() and param.is_floating_point():
        dtype = torch.float32 if param.dtype in HALF else param.dtype
    if (value.device, value.dtype) == (param.device, dtype):
        return value
    return value.to(param.device, dtype) if isinstance(value, Slice) else Stored.converted(value, param.device, dtype)


def has_own_code(player: Player, method: Literal["state_dict", "load_state_dict"]) -> bool:
    """Whether the user has overridden or hooked that method."""
    function = getattr(player.optimizer_class, method)
    # DeepSpeed's override only keeps the state in float32, as we do anyway.
    is_overridden = function is not getattr(Optimizer, method) and function.__module__ != "deepspeed.ops.cpu_optimizer"
    return is_overridden or method in vars(player.optimizer) or torch_private.has_hooks(player.optimizer, method)


def slice_existing(player: Player, slots: Container[Slot] | None = None) -> None:
    """Keep this rank's part of state that is whole: that of these parameters, or of all."""
    _slice(player, slots, {}, maybe_sliced=True)


def slice_assigned(player: Player) -> None:
    """Keep this rank's part of whole entries that the user has assigned, as in `state[p][key] = zeros_like(p)`."""
    if player.presenter.is_running:
        return
    state, whole = player.optimizer.state, set()
    for slot in filter(player.presenter.slices_state, player.slots.values()):
        if slot.shape.numel() > 1 and slot.shape != (slot.size,):
            for key, value in state.get(slot.param, {}).items():
                if isinstance(value, Tensor) and value.shape == slot.shape and key not in player.traits.whole_entries:
                    whole.add(slot)
    if whole:
        with torch.no_grad():
            slice_existing(player, whole)


def _spares(player: Player) -> _Spares:
    """Each entry's memory, and a way to tell later whether anybody still holds the entry itself."""
    return {
        slot: {key: (value.detach(), weakref.ref(value)) for key, value in each.items()}
        for slot, each, _ in entries(player)
    }


def _slice(
    player: Player,
    slots: Container[Slot] | None,
    spares: _Spares,
    *,
    maybe_sliced: bool,
    saved_dtypes: Container[_Dtype] = (),
) -> None:
    """An entry gets the dtype of the masters, unless the user's loading code has cast it back to a saved one."""
    state = player.optimizer.state = collections.defaultdict(dict, player.optimizer.state)
    for group in player.optimizer.param_groups:
        for slot in (player.slots[id(param)] for param in group["params"] if id(param) in player.slots):
            if (slots is None or slot in slots) and (found := state.pop(slot.param, None)):
                spare = {key: memory for key, (memory, held) in spares.pop(slot, {}).items() if held() is None}
                _restore(player, slot, group, _describe(player, slot, found, maybe_sliced), spare, saved_dtypes)


def restore_options(group: dict[str, Any], saved: Mapping[str, Any]) -> None:
    for key, value in saved.items():
        if isinstance(current := group.get(key), Tensor) and isinstance(value, Tensor):
            current.copy_(value)  # A learning rate that is a tensor stays on its device.
        elif key not in ("params", "param_names"):
            group[key] = copy.deepcopy(value)


def _restore(
    player: Player,
    slot: Slot,
    group: Mapping[str, Any],
    saved: Mapping[str, Any],
    spare: dict[str, Tensor],
    saved_dtypes: Container[_Dtype],
) -> None:
    """Set one parameter's state, on the devices and in the dtypes that torch's own loading would choose."""
    presenter = player.presenter
    if not (saved := presenter.kept_entries(slot, gather_slices_in(dict(saved)))):
        return
    sliced, empty = presenter.slices_state(slot), presenter.empty_master(slot)

    def dtype_for(found: torch.dtype) -> torch.dtype:
        return empty.dtype if found.is_floating_point and (id(slot.param), found) not in saved_dtypes else found

    like = slot.master  # For its memory format.
    if like is None or slot.sliced:
        like = empty.new_empty(()).expand((slot.size,) if sliced else slot.shape)
    state = player.optimizer.state[slot.param] = {}
    presenter.note_per_element(slot, {key for key, value in saved.items() if isinstance(value, PerElement)})
    for key, value in saved.items():
        if isinstance(value, PerElement):
            dtype, old = dtype_for(value.dtype), spare.pop(key, None)
            fits = old is not None and (old.shape, old.device, old.dtype) == (like.shape, like.device, dtype)
            state[key] = old if fits else torch.empty_like(like, dtype=dtype)
            if like.numel():
                fill(state[key], value.source, slot.start if sliced else 0)
        elif isinstance(value, Tensor):
            on_host = key in ("step", "mu_product") and not (group.get("fused") or group.get("capturable"))
            on_host &= not issubclass(player.optimizer_class, torch.optim.ASGD)
            dtype = dtype_for(value.dtype) if value.ndim and key != "step" else value.dtype
            state[key] = value.to("cpu" if on_host else empty.device, dtype, copy=True)
        else:
            state[key] = _moved(value, empty.device)


def _describe(player: Player, slot: Slot, state: Mapping[str, Any], maybe_sliced: bool) -> dict[str, Any]:
    """`maybe_sliced` is for state that the user may have taken from another sharded optimizer."""
    described, sliced = dict(state), player.presenter.slices_state(slot)
    for key, value in state.items():
        if not isinstance(value, Tensor) or key in player.traits.whole_entries:
            continue
        if (
            isinstance(value, Slice)
            and value.elements.slot is player.presenter.held(slot)
            and value.shape == slot.shape
        ):
            described[key] = _own_elements(value.elements.settle())
        elif value.shape == slot.shape:
            described[key] = PerElement(source_of(gather_slices_in(value)), value.dtype)
        elif maybe_sliced and sliced and value.shape == (slot.size,):
            described[key] = _own_elements(value)
        elif player.traits.is_stock:
            raise ValueError(
                f"The optimizer's {key} for {slot.name} has shape {tuple(value.shape)}, but the parameter has "
                f"{tuple(slot.shape)}. Load the state of an optimizer over the same parameters."
            )
    return described


def _own_elements(piece: Tensor) -> PerElement:
    def source(start: int, out: Tensor) -> None:
        out.copy_(piece)

    return PerElement(source, piece.dtype)


def _moved(value: Any, device: torch.device | str) -> Any:
    return torch_private.tree_map_only(Tensor, lambda tensor: tensor.detach().to(device, copy=True), value)


_on_cpu = functools.partial(_moved, device="cpu")
