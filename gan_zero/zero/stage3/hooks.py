"""Stage 3: a module's own weights are whole during its forward.

A module that only contains others has the hooks too, to tell that a read of their weights is part of a forward.
The hooks keep no state of their own, so they are inert on a deep copy of the module.
"""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from gan_zero import torch_private
from gan_zero.torch_private import always_called_hooks, forward_hooks, forward_pre_hooks, own_parameters
from gan_zero.uncompiled import uncompiled
from gan_zero.zero.stage3.coordinator import holder_of
from gan_zero.zero.stage3.exporting import HOW_TO_EXPORT, refuse_export
from gan_zero.zero.stage3.parameter import forwards
from gan_zero.zero.stage3.saved_tensors import SavingByReference
from gan_zero.zero.stage3.shard import SHARD, Shard

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_CONTAINER_FORWARDS = (nn.Module.forward, nn.Sequential.forward)
_BEFORE_SCRIPTING = "__prepare_scriptable__"  # `torch.jit.script` calls it, before it fails to compile our hooks.
# Torch counts its own keys up from 0. Compiled code may check the keys, so ours are the same each time.
_KEY = -3


class _OpenForwards(threading.local):
    def __init__(self) -> None:
        self.stack: list[tuple[nn.Module, list[Shard], SavingByReference | None]] = []


_open = _OpenForwards()


def reads_weights(module: nn.Module) -> bool:
    """Whether a module's forward may read the weights of its submodules itself, as a plain container's doesn't."""
    return not torch_private.is_scripted(module) and type(module).forward not in _CONTAINER_FORWARDS


def install(module: nn.Module) -> None:
    """Give a module the hooks, unless it has them."""
    if _enter not in forward_pre_hooks(module).values():
        forward_pre_hooks(module)[_KEY], forward_hooks(module)[_KEY] = _enter, _leave
        # First, since the older weight norm and spectral norm compute their weight in a hook.
        forward_pre_hooks(module).move_to_end(_KEY, last=False)
        always_called_hooks(module)[_KEY] = True
        vars(module)[_BEFORE_SCRIPTING] = refuse_export


def remove(module: nn.Module) -> None:
    """Take the hooks off a module, if it has them."""
    for hooks in (forward_pre_hooks(module), forward_hooks(module)):
        for key in [key for key, hook in hooks.items() if hook is _enter or hook is _leave]:
            del hooks[key]
            always_called_hooks(module).pop(key, None)
            vars(module).pop(_BEFORE_SCRIPTING, None)


@contextlib.contextmanager
def removed(modules: Iterable[nn.Module]) -> Iterator[None]:
    """A context without these modules' hooks, for while their weights are whole for another reason."""
    hooked = [module for module in modules if _enter in forward_pre_hooks(module).values()]
    for module in hooked:
        remove(module)
    try:
        yield
    finally:
        for module in hooked:
            install(module)


@torch.compiler.disable(reason=HOW_TO_EXPORT)  # The compiler quotes this if it may not break its graph.
def _enter(module: nn.Module, args: Any) -> None:
    """Unshard a module's own weights, and have autograd save them by reference. Collective."""
    # `torch.func.grad` and `vjp` allow no such saving, and would keep the parameter itself for their backward. So
    # there it stays resharded, and each operation gathers the values.
    shards, saving = own_shards([module]) if torch_private.allows_saved_tensors_hooks() else [], None
    if shards:
        coordinator = holder_of(shards[0])
        coordinator.use(shards)
        is_casting = torch.is_autocast_enabled(coordinator.device.type)
        saving = SavingByReference(coordinator, _autocast_weight(module, args) if is_casting else None)
        saving.__enter__()
        coordinator.unshard(shards)
    _open.stack.append((module, shards, saving))
    forwards.depth += 1


@uncompiled
def _leave(module: nn.Module, args: Any, output: Any) -> None:
    """Undo `_enter`. Torch also calls this if that hook or the forward has raised."""
    if _open.stack and _open.stack[-1][0] is module:
        _, shards, saving = _open.stack.pop()
        forwards.depth -= 1
        if saving is not None:
            saving.__exit__()
            holder_of(shards[0]).reshard(shards)


def own_shards(modules: Iterable[nn.Module]) -> list[Shard]:
    """Return the shards of these modules' own parameters, each once."""
    params = [param for module in modules for param in own_parameters(module).values() if param is not None]
    return list({param.__dict__[SHARD]: None for param in params if SHARD in param.__dict__})


def _autocast_weight(module: Any, args: Any) -> Shard | None:
    """Return the shard of a layer's weight, if the cast of it that autocast saves can be told by its size.

    Saved casts would add up to half the model again. That of a frozen weight carries no mark, but torch's own layers
    save only it and their input.
    """
    weight = own_parameters(module).get("weight")
    if weight is None or SHARD not in weight.__dict__:
        return None
    stock = type(module) is nn.Linear or (
        type(module) in _CONVOLUTIONS and module.padding_mode == "zeros" and not isinstance(module.padding, str)
    )
    plain = stock and len(args) == 1 and len(forward_pre_hooks(module)) == len(forward_hooks(module)) == 1
    return weight.__dict__[SHARD] if plain and args[0].numel() != weight.numel() else None
