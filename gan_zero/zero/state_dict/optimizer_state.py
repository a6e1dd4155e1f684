"""An optimizer's `state_dict` and `load_state_dict`: between whole entries and this rank's part of them."""

import collections
import contextlib
import copy
import weakref
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from gan_zero import torch_private
from gan_zero.comm.calls import Priority
from gan_zero.zero.layout import HALF, Slot
from gan_zero.zero.optim.base import is_per_element
from gan_zero.zero.optim.traits import own_methods
from gan_zero.zero.player import Player
from gan_zero.zero.sliced import covers_storage
from gan_zero.zero.state_dict.stored import Stored, source_of
from gan_zero.zero.tensor import ShardedTensor, gather_all, storage_of
from gan_zero.zero.weights.drift import checksums_in
from gan_zero.zero.weights.replicated import fill

# The memory of each entry of the earlier state, with a way to tell whether anybody still holds that entry.
_Spares = dict[Slot, dict[str, tuple[Tensor, Callable[[], Any]]]]
_Dtype = tuple[int, torch.dtype]  # The `id` of a parameter, and the dtype of one of its entries.


def per_element_entries(player: Player) -> Iterator[tuple[Slot, str, Tensor]]:
    """Yield the entries of the state that have a value for each element of their parameter."""
    for slot in player.slots.values():
        for key, value in player.optimizer.state.get(slot.param, {}).items():
            if is_per_element(slot, key, value):
                yield slot, key, value


@contextlib.contextmanager
def reading(player: Player) -> Iterator[None]:
    """Run the optimizer's own saving code, on the real parameters and the sharded state. One rank may do so alone."""
    runner, is_alone = player.runner, player.runner.is_alone
    with runner.suspended():
        # The user's own saving or loading code may call this again. Only the outermost call makes the checks.
        if not runner.is_running:
            player.drift.finish()
            what = f'`optimizer.state_dict()` of "{player.name}"'
            is_alone = runner.shards_state and player.group.try_agree(what, priority=Priority.READING) is None
            if not is_alone:
                player.shard_changes()
                player.require_same_state()
        with runner.bypassed(is_alone=is_alone):
            yield


def plain_state_dict(player: Player, *args: Any, **kwargs: Any) -> Any:
    """Return the state dict that the user's class and hooks make, with whole tensors on the CPU."""
    with reading(player):
        state_dict = player.optimizer_class.state_dict(player.optimizer, *args, **kwargs)
        if player.runner.shards_state and isinstance(state_dict, dict) and type(state_dict.get("state")) is dict:
            # The moments will be copies, so a step count must not follow later steps either.
            state_dict["state"] = torch_private.tree_map(_copy_if_plain, state_dict["state"])
        return gather_all(state_dict, "cpu")


def _copy_if_plain(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if type(value) is Tensor else value


def load_plain(player: Player, *args: Any, **kwargs: Any) -> Any:
    """Give the user's class a whole state dict, and keep this rank's part of the result."""
    is_users_call = not player.runner.is_running  # Our own loading has compared the ranks' checkpoints.
    with loading_plain(player):
        result = player.optimizer_class.load_state_dict(player.optimizer, *args, **kwargs)
        if is_users_call and player.group.size > 1 and any(slot.sliced for slot in player.slots.values()):
            player.loaded = sorted(checksums_in(list(player.optimizer.state.values())))
        return result


@contextlib.contextmanager
def loading_plain(player: Player, *, recycling: bool = False) -> Iterator[None]:
    """Let a block give the optimizer whole state, of which this rank then keeps its part.

    `recycling` fills the earlier state's tensors, which spares the allocator a second set.
    """
    optimizer, runner = player.optimizer, player.runner
    with runner.suspended():
        if runner.is_running:
            yield
            return
        player.shard_changes()
        player.loaded = None
        player.state_dict_copy.forget()
        runner.loads += 1
        groups, is_watched = optimizer.param_groups, has_own_code(player, "load_state_dict")
        earlier = id(optimizer.state)  # A reference would keep it in memory beside the new one.
        spares = _spares(player) if recycling and not is_watched else {}
        may_cast = is_watched or not player.optimizer_class.__setstate__.__module__.startswith(("torch.", "deepspeed."))
        saved_dtypes: set[_Dtype] = set()

        def place(param: Tensor, value: Tensor) -> Tensor:
            if may_cast:
                saved_dtypes.add((id(param), value.dtype))
            return _cast_like_master(param, value) if may_cast else value

        try:
            with runner.bypassed(), torch_private.loading_uncast(place):
                yield
        finally:
            if optimizer.param_groups is not groups and len(optimizer.param_groups) == len(groups):
                for group, loaded in zip(groups, optimizer.param_groups, strict=True):
                    restore_options(group, loaded)
                optimizer.param_groups = groups
            if is_watched or id(optimizer.state) != earlier:
                _shard(player, None, spares, saved_dtypes)
        player.shard_changes()  # The user's code may have added a group.


def _cast_like_master(param: Tensor, value: Tensor) -> Tensor:
    """Return an entry on its parameter's device and in the master's dtype. It is converted only if it is used."""
    dtype = value.dtype
    if value.is_floating_point() and param.is_floating_point():
        dtype = torch.float32 if param.dtype in HALF else param.dtype
    if (value.device, value.dtype) == (param.device, dtype):
        return value
    return Stored.converted(value, param.device, dtype) if storage_of(value) is None else value.to(param.device, dtype)


def has_own_code(player: Player, method: Literal["state_dict", "load_state_dict"]) -> bool:
    """Return whether the user has overridden or hooked that method."""
    function = getattr(player.optimizer_class, method)
    # DeepSpeed's override only keeps the state in float32, as we do anyway.
    is_overridden = function is not getattr(Optimizer, method) and function.__module__ != "deepspeed.ops.cpu_optimizer"
    return is_overridden or method in vars(player.optimizer) or torch_private.has_hooks(player.optimizer, method)


def shard_existing(player: Player, slots: Container[Slot] | None = None) -> None:
    """Keep this rank's part of the state that the optimizer came with: that of these parameters, or of all."""
    _shard(player, slots, {}, ())


def restore_options(group: dict[str, Any], saved: Mapping[str, Any]) -> None:
    """Copy a saved group's options into a live one."""
    for key, value in saved.items():
        if isinstance(current := group.get(key), Tensor) and isinstance(value, Tensor):
            current.copy_(value)  # A learning rate that is a tensor stays on its device.
        elif key not in ("params", "param_names"):
            group[key] = copy.deepcopy(value)


def _spares(player: Player) -> _Spares:
    spares: _Spares = collections.defaultdict(dict)
    for slot, key, value in per_element_entries(player):
        if covers_storage(value):
            spares[slot][key] = storage_of(value).reshard(), weakref.ref(storage_of(value))
        elif type(value) is Tensor:
            spares[slot][key] = value.detach(), weakref.ref(value)
    return spares


@torch.no_grad()
def _shard(player: Player, slots: Container[Slot] | None, spares: _Spares, saved_dtypes: Container[_Dtype]) -> None:
    """Replace the entries of these parameters, or of all, with copies of this rank's part."""
    state = player.optimizer.state = collections.defaultdict(dict, player.optimizer.state)
    for group in player.optimizer.param_groups:
        for slot in (player.slots[id(param)] for param in group["params"] if id(param) in player.slots):
            if (slots is None or slot in slots) and (found := state.pop(slot.param, None)):
                spare = {key: memory for key, (memory, held) in spares.pop(slot, {}).items() if held() is None}
                state[slot.param] = {
                    key: _own_entry(player, slot, group, key, value, spare.pop(key, None), saved_dtypes)
                    for key, value in found.items()
                }


def _own_entry(
    player: Player,
    slot: Slot,
    group: Mapping[str, Any],
    key: str,
    value: Any,
    spare: Tensor | None,
    saved_dtypes: Container[_Dtype],
) -> Any:
    """Return this rank's copy of an entry, on the device that torch's own loading would choose.

    It gets the dtype of the masters, unless the user's loading code has cast it back to a saved one.
    """
    runner = player.runner
    empty = runner.empty_master(slot)
    if not isinstance(value, Tensor):
        return torch_private.tree_map_only(Tensor, lambda t: t.detach().to(empty.device, copy=True), gather_all(value))
    is_cast = value.is_floating_point() and (id(slot.param), value.dtype) not in saved_dtypes
    dtype, layout = empty.dtype if is_cast else value.dtype, runner.layout_of(slot, key, value)
    if layout is None and not is_per_element(slot, key, value):
        if value.ndim and key != "step" and player.traits.is_elementwise and not own_methods(player.optimizer_class):
            raise ValueError(
                f"The optimizer's {key} for {slot.name} has shape {tuple(value.shape)}, but the parameter has "
                f"{tuple(slot.shape)}. Load the state of an optimizer over the same parameters."
            )
        on_host = key in ("step", "mu_product") and not (group.get("fused") or group.get("capturable"))
        on_host &= not issubclass(player.optimizer_class, torch.optim.ASGD)
        dtype = dtype if value.ndim and key != "step" else value.dtype
        return gather_all(value).to("cpu" if on_host else empty.device, dtype, copy=True)

    like = slot.master  # For its memory format.
    if like is None or slot.sliced:
        like = empty.new_empty(()).expand(slot.shape if layout is None else (layout.size,))
    if spare is None or (spare.shape, spare.device, spare.dtype) != (like.shape, like.device, dtype):
        spare = torch.empty_like(like, dtype=dtype)
    if covers_storage(value) and storage_of(value).slot is layout:
        spare.copy_(storage_of(value).local())
    else:
        source = source_of(value.full_tensor() if isinstance(value, ShardedTensor) else value)
        if like.numel():
            fill(spare, source, 0 if layout is None else layout.start)
    return spare if layout is None else runner.sharded(layout, spare)
