"""Stage 3: building a model straight into shards."""

import collections
import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from gan_zero.zero.settings import Settings
from gan_zero.zero.weights import hooks
from gan_zero.zero.weights.parameter import shard_of
from gan_zero.zero.weights.partitioned import is_shardable
from gan_zero.zero.weights.store import Store


@contextlib.contextmanager
def sharding_new_parameters(settings: Settings, device: torch.device, store: Store | None = None) -> Iterator[None]:
    """Collective. Shard each module's parameters once other modules' follow them.

    By then its constructor has usually initialised them. Code that comes later, a parent's `nn.init` or a pretrained
    state dict, gathers one tensor at a time, so it works as written.
    """
    store = store or Store(settings, device)
    waiting: collections.deque[tuple[nn.Module, str, nn.Parameter]] = collections.deque()

    def shard_until(current: nn.Module | None) -> None:
        while waiting and waiting[0][0] is not current:
            module, name, param = waiting.popleft()
            if module._parameters.get(name) is param and type(param) is nn.Parameter and is_shardable(param):
                store.add(param, f"{type(module).__name__}.{name}")
                hooks.install(module)

    def on_registration(module: nn.Module, name: str, param: nn.Parameter | None) -> None:
        if param is not None and shard_of(param) is None:
            shard_until(module)
            waiting.append((module, name, param))

    handle = nn.modules.module.register_module_parameter_registration_hook(on_registration)
    store.building = True
    try:
        yield
        shard_until(None)
        store.configure(settings, device)
    finally:
        store.building = False
        handle.remove()
