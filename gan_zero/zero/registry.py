"""Finding the state that trains a module, for the functions that are given only the module."""

import weakref

from torch import nn

from gan_zero.comm.group import Group
from gan_zero.zero.state import ShardedState

_states: list[weakref.ref[ShardedState]] = []


def register(state: ShardedState) -> None:
    _states[:] = [*(reference for reference in _states if reference() is not None), weakref.ref(state)]


def find(module: nn.Module) -> ShardedState | None:
    """The latest one whose model shares a parameter with `module`."""
    for state in (reference() for reference in reversed(_states)):
        if state is not None and any(param in state.slots for param in module.parameters()):
            return state
    return None


def group_of(module: nn.Module) -> Group:
    """The ranks that train a module. For one that nothing trains any longer, all that there are."""
    state = find(module)
    return Group() if state is None else Group(state.group.timeout) if state.closed else state.group
