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
from gan_zero.zero.stage3.prefetch import EXACT
from gan_zero.zero.stage3.saved_tensors import SavingByReference
from gan_zero.zero.stage3.shard import ROUNDED_TO, SHARD, Shard

# Torch's own layers whose weights autocast rounds, and their forwards, which a library may replace.
STOCK_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_STOCK_FORWARDS: dict[type, Any] = {layer: layer.forward for layer in STOCK_LAYERS}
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
    """Unshard a module's own weights, and have autograd save them by reference. Collective.

    Under autocast, a stock layer's may be gathered but stay resharded until its operator. Then nothing else gets
    rounded values, and nothing else is taken for the cast of a frozen weight.
    """
    # `torch.func.grad` and `vjp` allow no such saving, and would keep the parameter itself for their backward. So
    # there it stays resharded, and each operation gathers the values.
    shards, saving = own_shards([module]) if torch_private.allows_saved_tensors_hooks() else [], None
    unsharded: list[Shard] = []
    if shards:
        coordinator, is_stock = holder_of(shards[0]), _runs_stock_code(module)
        cast, precision = None, EXACT
        if torch.is_autocast_enabled(coordinator.device.type):
            if is_stock:
                cast, precision = _autocast_weight(module, args), _autocast_precision(args, shards)
            precision = coordinator.choose_precision(shards, precision)
        with torch_private.outside_selective_checkpoint():
            coordinator.use(shards, precision)
            if precision == EXACT and (cast is None or cast.param.requires_grad):
                coordinator.unshard(unsharded := shards)
        if torch.is_grad_enabled() or not is_stock:  # Other code may enable gradients.
            is_layer = is_stock or isinstance(module, STOCK_LAYERS)
            saving = SavingByReference(
                coordinator, shards, type(module).__name__, saves_alike=is_layer, cast=cast, precision=precision
            )
            saving.__enter__()
    forwards.autocast_shards = () if unsharded else shards
    _open.stack.append((module, unsharded, saving))
    forwards.depth += 1


@uncompiled
def _leave(module: nn.Module, args: Any, output: Any) -> None:
    """Undo `_enter`. Torch also calls this if that hook or the forward has raised."""
    if _open.stack and _open.stack[-1][0] is module:
        _, shards, saving = _open.stack.pop()
        forwards.depth, forwards.autocast_shards = forwards.depth - 1, ()
        if saving is not None:
            saving.__exit__()
        if shards:
            with torch_private.outside_selective_checkpoint():
                holder_of(shards[0]).reshard(shards)
        if saving is not None:
            saving.watch(output)


def own_shards(modules: Iterable[nn.Module]) -> list[Shard]:
    """Return the shards of these modules' own parameters, each once."""
    params = [param for module in modules for param in own_parameters(module).values() if param is not None]
    return list({param.__dict__[SHARD]: None for param in params if SHARD in param.__dict__})


def _autocast_weight(module: nn.Module, args: Any) -> Shard | None:
    """Return the shard of a stock layer's weight, if autograd's record tells autocast's copy from all else it saves.

    Saved copies would add up to half the model again. Torch's own layers save only that and their input. A frozen
    weight's copy has no record, so the input must be a plain tensor that has one.
    """
    if (weight := own_parameters(module).get("weight")) is None:
        return None
    has_record = args and type(args[0]) is torch.Tensor and args[0].requires_grad
    return weight.__dict__.get(SHARD) if weight.requires_grad or has_record else None


def _autocast_precision(args: Any, shards: list[Shard]) -> int:
    """Return the precision in which a stock layer's weights may travel: autocast's, if only autocast will see them."""
    coordinator = holder_of(shards[0])
    dtype = torch.get_autocast_dtype(coordinator.device.type)
    # A subclass or a mode could replace the layer's operator.
    is_plain = args and not torch.overrides.has_torch_function(args) and not torch_private.in_func_transform()
    if not is_plain or dtype not in ROUNDED_TO or coordinator.group.shards.size == 1:
        return EXACT
    # A weight that autocast leaves alone, or rounds from another dtype, travels as it is.
    return ROUNDED_TO.index(dtype) if all(shard.stub.dtype == torch.float32 for shard in shards) else EXACT


def _runs_stock_code(module: nn.Module) -> bool:
    """Whether a module is one of torch's linear or convolutional layers, and nobody has added to its forward."""
    return (
        type(module).forward is _STOCK_FORWARDS.get(type(module))
        and vars(module).keys().isdisjoint(("forward", "_conv_forward"))
        and (len(forward_pre_hooks(module)), len(forward_hooks(module))) == (1, 1)
        and not torch_private.has_global_forward_hooks()
    )
