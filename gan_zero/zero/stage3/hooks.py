"""Stage 3: a module's own weights are whole during its forward.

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
from gan_zero.zero.stage3.parameter import ShardedParameter
from gan_zero.zero.stage3.saved_tensors import SavingByReference
from gan_zero.zero.stage3.shard import SHARD, Shard

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_BEFORE_SCRIPTING = "__prepare_scriptable__"  # `torch.jit.script` calls it, before it fails to compile our hooks.
# Torch counts its own keys up from 0. Compiled code may check the keys, so ours are the same each time.
_KEY = -3


class _OpenForwards(threading.local):
    def __init__(self) -> None:
        self.stack: list[tuple[nn.Module, list[Shard], SavingByReference]] = []


_open = _OpenForwards()


def install(module: nn.Module) -> None:
    if _enter not in forward_pre_hooks(module).values():
        forward_pre_hooks(module)[_KEY], forward_hooks(module)[_KEY] = _enter, _leave
        # First, since the older weight norm and spectral norm compute their weight in a hook.
        forward_pre_hooks(module).move_to_end(_KEY, last=False)
        always_called_hooks(module)[_KEY] = True
        vars(module)[_BEFORE_SCRIPTING] = refuse_export


def remove(module: nn.Module) -> None:
    for hooks in (forward_pre_hooks(module), forward_hooks(module)):
        for key in [key for key, hook in hooks.items() if hook is _enter or hook is _leave]:
            del hooks[key]
            always_called_hooks(module).pop(key, None)
            vars(module).pop(_BEFORE_SCRIPTING, None)


@contextlib.contextmanager
def removed(modules: Iterable[nn.Module]) -> Iterator[None]:
    """For while their weights are whole for another reason."""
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
    if torch_private.in_func_transform():
        _refuse_wrapped(module)
    # `torch.func.grad` and `vjp` would keep a bound parameter itself for their backward, so there each operation
    # borrows the values.
    if not (shards := own_shards([module])) or not torch_private.allows_saved_tensors_hooks():
        return
    coordinator = holder_of(shards[0])
    coordinator.use(shards)
    is_casting = torch.is_autocast_enabled(coordinator.device.type)
    saving = SavingByReference(coordinator, _autocast_weight(module, args) if is_casting else None)
    saving.__enter__()
    coordinator.bind(shards)
    _open.stack.append((module, shards, saving))


@uncompiled
def _leave(module: nn.Module, args: Any, output: Any) -> None:
    if _open.stack and _open.stack[-1][0] is module:
        _, shards, saving = _open.stack.pop()
        saving.__exit__()
        holder_of(shards[0]).unbind(shards)


def _refuse_wrapped(module: nn.Module) -> None:
    """`torch.func` wraps its inputs without telling them, and would then compute with a sharded parameter's NaN."""
    for param in own_parameters(module).values():
        inner = param if param is None else torch.func.debug_unwrap(param)
        if inner is not param and type(inner) is ShardedParameter:
            raise RuntimeError(
                f"The sharded parameter {inner.__dict__[SHARD].name} is an input of a `torch.func` transform. Pass "
                "`p.detach()` in its place, or `p.view_as(p)` to backpropagate to it."
            )


def own_shards(modules: Iterable[nn.Module]) -> list[Shard]:
    params = [param for module in modules for param in own_parameters(module).values() if param is not None]
    return list({param.__dict__[SHARD]: None for param in params if SHARD in param.__dict__})


def _autocast_weight(module: Any, args: Any) -> Shard | None:
    """Under autocast, what is saved is a cast of the weight, and those would add up to half the model again.

    A cast of a frozen weight carries no mark. But torch's own layers save nothing else than it and their input, so
    there it can be told by its size.
    """
    weight = own_parameters(module).get("weight")
    if weight is None or SHARD not in weight.__dict__:
        return None
    stock = type(module) is nn.Linear or (
        type(module) in _CONVOLUTIONS and module.padding_mode == "zeros" and not isinstance(module.padding, str)
    )
    plain = stock and len(args) == 1 and len(forward_pre_hooks(module)) == len(forward_hooks(module)) == 1
    return weight.__dict__[SHARD] if plain and args[0].numel() != weight.numel() else None
