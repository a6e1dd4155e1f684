"""Stage 3: building a model straight into shards."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from gan_zero.comm.group import Group
from gan_zero.patching import patched
from gan_zero.torch_private import own_parameters
from gan_zero.zero.settings import Settings
from gan_zero.zero.stage3 import hooks
from gan_zero.zero.stage3.coordinator import Coordinator
from gan_zero.zero.stage3.parameter import ShardedParameter, shard_of
from gan_zero.zero.stage3.shard import Shard
from gan_zero.zero.stage3.weights import is_shardable


@contextlib.contextmanager
def sharding_new_parameters(
    settings: Settings, group: Group, device: torch.device, coordinator: Coordinator | None = None
) -> Iterator[None]:
    """Collective. Shard each module's parameters once other modules' follow them.

    By then its constructor has usually initialised them. Code that comes later, a parent's `nn.init` or a pretrained
    state dict, gathers one tensor at a time, so it works as written.
    """
    coordinator = coordinator or Coordinator(settings, group, device)
    coordinator.names_to_keep_whole, offloads = settings.keep_whole, bool(settings.offload_parameters)
    waiting: collections.deque[tuple[nn.Module, str, nn.Parameter]] = collections.deque()
    registered: list[tuple[nn.Module, Shard | None]] = []

    def shard_until(current: nn.Module | None) -> None:
        while waiting and waiting[0][0] is not current:
            module, name, param = waiting.popleft()
            if own_parameters(module).get(name) is param and type(param) is nn.Parameter and is_shardable(param):
                # No name can be resolved yet, so with names to offload, all wait in host memory for the engine.
                shard = coordinator.add(param, f"{type(module).__name__}.{name}", offloaded=offloads)
                registered.append((module, shard))
                hooks.install(module)

    def on_registration(module: nn.Module, name: str, param: nn.Parameter | None) -> None:
        if param is not None:
            registered.append((module, shard_of(param)))
            if shard_of(param) is None:
                shard_until(module)
                waiting.append((module, name, param))

    construct = nn.Parameter.__new__

    def new_parameter(cls: type[nn.Parameter], data: Any = None, requires_grad: bool = True) -> nn.Parameter:
        """Torch refuses to wrap a subclass, which `nn.Parameter(layer.weight)` and weight norm would run into."""
        return construct(cls, data.detach() if isinstance(data, ShardedParameter) else data, requires_grad)

    with contextlib.ExitStack() as stack:
        stack.callback(nn.modules.module.register_module_parameter_registration_hook(on_registration).remove)
        stack.enter_context(patched(nn.Parameter, __new__=staticmethod(new_parameter)))
        stack.enter_context(patched(coordinator, building=True))
        yield
        shard_until(None)
        coordinator.configure(settings, device, coordinator.shards)
    _release_replaced(coordinator, registered)


def _release_replaced(coordinator: Coordinator, registered: list[tuple[nn.Module, Shard | None]]) -> None:
    """Give up the shards of parameters that were sharded and then replaced, as weight norm replaces `weight`."""
    in_use = {shard_of(param) for module, _ in registered for param in module.parameters(recurse=False)}
    for shard in dict.fromkeys(shard for _, shard in registered):
        if shard is not None and shard not in in_use and shard_of(shard.param) is shard:
            coordinator.remove(shard, coordinator.fetch(shard))
