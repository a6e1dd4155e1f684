"""The states of this process: which one trains a module, and which must end when another begins."""

import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gan_zero import torch_private
from gan_zero.comm.errors import CollectiveError
from gan_zero.comm.group import Group
from gan_zero.uncompiled import uncompiled
from gan_zero.zero.layout import Slot, parameters_of
from gan_zero.zero.optimizer import PlayerOptimizer
from gan_zero.zero.settings import Settings
from gan_zero.zero.stage3.coordinator import holder_of
from gan_zero.zero.stage3.weights import shards_of
from gan_zero.zero.state import ShardedState
from gan_zero.zero.tensor import ShardedTensor

_states: list[weakref.ref[ShardedState]] = []
_checked: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def register(state: ShardedState) -> None:
    if not _states:
        register_optimizer_step_pre_hook(_check_unknown_optimizer)
        torch_private.before_clipping(_average_assigned)
    _states[:] = [*(reference for reference in _states if reference() is not None), weakref.ref(state)]


def _latest_first() -> Iterator[ShardedState]:
    return (state for reference in reversed(_states) if (state := reference()) is not None)


def find(module: nn.Module) -> ShardedState | None:
    """Return the latest of the states that have the most of this module's parameters, if any has one."""
    params = list(module.parameters())
    counts = {state: sum(param in state.slots for param in params) for state in _latest_first()}
    return max(
        (state for state, count in counts.items() if count), key=lambda s: (not s.closed, counts[s]), default=None
    )


def close_overlapping_states(model: nn.Module, slots: Mapping[Tensor, Slot], settings: Settings) -> None:
    """Close the states that a new one takes over from. Those that share only untrained networks with it go on."""
    ending = []
    for state in _latest_first():
        if not (shared := [param for param in slots if param in state.slots]):
            continue
        trains_shared = any(slots[param].player or state.slots[param].player for param in shared)
        if trains_shared or state.model is model or state.closed or not state.players:
            ending.append(state)
        elif state.settings.stage == settings.stage == 3 and (
            state.settings.offload_parameters != settings.offload_parameters
        ):
            raise ValueError(
                f"Another `GANZero` also holds {slots[shared[0]].name} at stage 3, with another `offload_parameters`. "
                "Give both the same, or close that one first."
            )
    for state in ending:
        state.close(serves_readers=False)  # Other ranks' garbage collectors may have freed theirs already.


def _check_unknown_optimizer(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Warn or raise if an optimizer that gan_zero was never given steps a player's parameters."""
    if torch.compiler.is_compiling() or isinstance(optimizer, PlayerOptimizer):
        return
    for state in (state for state in _latest_first() if not state.closed and state.group.size > 1):
        if name := next((name for name, each in state.optimizers.items() if each is optimizer), None):
            raise RuntimeError(
                f'The new optimizer of "{name}" has not been sharded yet, so it would step on this rank\'s gradients '
                f'alone. Call `zero.backward(loss)` first, or step with `zero.optimizers["{name}"].step()`.'
            )
    if optimizer in _checked:
        return
    params = parameters_of(optimizer)
    for state in (state for state in _latest_first() if not state.closed):
        if slot := next((slot for param in params if (slot := state.slots.get(param)) and slot.player), None):
            problem = f'A {type(optimizer).__name__} that gan_zero was not given steps {slot.name} of "{slot.player}"'
            fix = f'Assign it to `zero.optimizers["{slot.player}"]`, or under Lightning put it in `trainer.optimizers`.'
            if state.shared_scale is not None:
                overflows = f'the updates that overflow in "{state.settings.precision}"'
                raise RuntimeError(f"{problem}, and would not skip {overflows}. {fix}")
            warnings.warn(f"{problem}. Its state is neither sharded nor saved. {fix}", stacklevel=3)
    _checked.add(optimizer)


@uncompiled
def _average_assigned(gradients: list[Tensor]) -> None:
    """Average any of these gradients that no backward of ours has seen, before torch clips or measures them."""
    if listed := {id(gradient) for gradient in gradients if not isinstance(gradient, ShardedTensor)}:
        for state in _latest_first():
            if not state.closed and state.group.size > 1 and state.players:
                state.average_assigned(listed)


def finish_checks(module: nn.Module) -> None:
    """Raise if the last step found that the ranks' weights differ. Call it before this module's weights are read."""
    if (state := find(module)) is not None:
        state.finish_checks()


def group_of(module: nn.Module) -> Group:
    """Return the ranks that train a module. If none do, or their process group is gone, all that there are."""
    state = find(module)
    if state is not None and not state.closed:
        return state.group
    shard = next(iter(shards_of(module.parameters())), None)  # Shards outlast a state, and may come before it.
    group = state.group if state is not None else Group() if shard is None else holder_of(shard).group
    try:
        return Group(group.timeout, group.process_group)
    except CollectiveError:
        return Group(group.timeout)
