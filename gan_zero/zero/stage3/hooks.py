"""Stage 3: a module's own weights are whole during its forward, and backward gathers again those that it saved.

Autograd is handed a reference in place of each saved weight. That one rule serves ordinary backward, `autograd.grad`,
`retain_graph` and checkpointing. It serves double backward too: the graph that the first backward builds holds the
tensors that it unpacked, for as long as it needs them.

The hooks keep no state of their own, so they are inert on a deep copy of the module.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gan_zero import torch_private
from gan_zero.torch_private import always_called_hooks, forward_hooks, forward_pre_hooks, own_parameters, version_of
from gan_zero.uncompiled import uncompiled
from gan_zero.zero.stage3.coordinator import Coordinator, holder_of
from gan_zero.zero.stage3.exporting import HOW_TO_EXPORT, refuse_export
from gan_zero.zero.stage3.parameter import SHARD, BoundParameter
from gan_zero.zero.stage3.shard import Shard

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_BEFORE_SCRIPTING = "__prepare_scriptable__"  # `torch.jit.script` calls it, before it fails to compile our hooks.
_MODIFIED = "one of the variables needed for gradient computation has been modified by an inplace operation"


class _OpenForwards(threading.local):
    def __init__(self) -> None:
        self.stack: list[tuple[nn.Module, list[Shard]]] = []


_open = _OpenForwards()


def install(module: nn.Module) -> None:
    if _enter not in forward_pre_hooks(module).values():
        # First, since the older weight norm and spectral norm compute their weight in a hook.
        module.register_forward_pre_hook(_enter, prepend=True)
        module.register_forward_hook(_leave, always_call=True)
        vars(module)[_BEFORE_SCRIPTING] = refuse_export


def remove(module: nn.Module) -> None:
    for hooks in (forward_pre_hooks(module), forward_hooks(module)):
        for key in [key for key, hook in hooks.items() if hook is _enter or hook is _leave]:
            del hooks[key]
            always_called_hooks(module).pop(key, None)
            vars(module).pop(_BEFORE_SCRIPTING, None)


@contextlib.contextmanager
def removed(model: nn.Module) -> Iterator[None]:
    """For while all of its weights are pinned. It is then a plain model, to export or to copy."""
    hooked = [module for module in model.modules() if _enter in forward_pre_hooks(module).values()]
    for module in hooked:
        remove(module)
    try:
        yield
    finally:
        for module in hooked:
            install(module)


@torch.compiler.disable(reason=HOW_TO_EXPORT)  # The compiler quotes this if it may not break its graph.
def _enter(module: nn.Module, args: Any) -> None:
    found = (param.__dict__.get(SHARD) for param in own_parameters(module).values() if param is not None)
    if not (shards := list(dict.fromkeys(shard for shard in found if shard is not None))):
        return
    coordinator = holder_of(shards[0])
    if torch_private.in_func_transform():  # `torch.func` forbids the hooks below.
        coordinator.make_persistent(shards)
        return
    coordinator.use(shards)
    outer = torch_private.top_saved_tensors_hooks()
    pack = functools.partial(_pack, coordinator, outer, _autocast_weight(module, args))
    torch_private.push_saved_tensors_hooks(pack, _unpack)
    coordinator.bind(shards)
    _open.stack.append((module, shards))


@uncompiled
def _leave(module: nn.Module, args: Any, output: Any) -> None:
    if _open.stack and _open.stack[-1][0] is module:
        _, shards = _open.stack.pop()
        torch_private.pop_saved_tensors_hooks()
        holder_of(shards[0]).unbind(shards)


def saving_by_reference(coordinator: Coordinator) -> torch.autograd.graph.saved_tensors_hooks:
    """For other code than a forward that uses whole weights, and whose backward may come after they are released."""
    outer = torch_private.top_saved_tensors_hooks()
    return torch.autograd.graph.saved_tensors_hooks(functools.partial(_pack, coordinator, outer, None), _unpack)


def _autocast_weight(module: Any, args: Any) -> Shard | None:
    """Under autocast, what is saved is a cast of the weight, and those would add up to half the model again.

    A cast of a frozen weight carries no mark. But torch's own layers save nothing else than it and their input, so
    there it can be told by its size.
    """
    weight = own_parameters(module).get("weight")
    if weight is None or SHARD not in weight.__dict__ or not torch.is_autocast_enabled(weight.device.type):
        return None
    stock = type(module) is nn.Linear or (
        type(module) in _CONVOLUTIONS and module.padding_mode == "zeros" and not isinstance(module.padding, str)
    )
    plain = stock and len(args) == 1 and len(forward_pre_hooks(module)) == len(forward_hooks(module)) == 1
    return weight.__dict__[SHARD] if plain and args[0].numel() != weight.numel() else None


@uncompiled
def _pack(
    coordinator: Coordinator, outer: tuple[Any, Any] | None, cast: Shard | None, tensor: Tensor
) -> Callable[[], Tensor]:
    """Only the innermost hooks apply, so what is not a weight is passed on to `outer`: checkpointing's, say."""
    if type(tensor) in (Tensor, BoundParameter) and tensor.layout == torch.strided and not tensor.is_nested:
        shard = coordinator.gathered.find(tensor)
        if shard is not None and tensor.dtype == shard.stub.dtype and not shard.private:
            return _by_reference(shard, tensor)
        if cast is not None and tensor.dtype != cast.stub.dtype and tensor.numel() == cast.stub.numel():
            return _by_reference(cast, tensor)
    if outer is None:
        return _by_value(tensor)
    packed = outer[0](tensor)
    return lambda: outer[1](packed)


@uncompiled
def _unpack(restore: Callable[[], Tensor]) -> Tensor:
    return restore()


def _by_reference(shard: Shard, tensor: Tensor) -> Callable[[], Tensor]:
    geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
    dtype, updates = tensor.dtype, shard.updates

    def restore() -> Tensor:
        if shard.updates != updates:
            raise RuntimeError(f"{_MODIFIED}: {shard.name} was updated after this forward. Run backward before step.")
        holder_of(shard).use([shard])
        assert shard.whole is not None
        whole = shard.whole.to(dtype)
        return whole.as_strided(geometry[0], geometry[1], whole.storage_offset() + geometry[2])

    return restore


def _by_value(tensor: Tensor) -> Callable[[], Tensor]:
    """Autograd skips its check of versions on what goes through hooks, so it is made here."""
    saved, version = tensor.detach(), version_of(tensor)

    def restore() -> Tensor:
        if version_of(saved) != version:
            raise RuntimeError(f"{_MODIFIED}: a tensor of shape {tuple(saved.shape)}, saved at version {version}.")
        return saved

    return restore
