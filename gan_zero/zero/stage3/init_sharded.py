"""Stage 3: building a model straight into shards, or loading it into them."""

import contextlib
import copy
import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gan_zero.comm.errors import CollectiveError
from gan_zero.comm.group import Group
from gan_zero.patching import patched
from gan_zero.torch_private import own_parameters, set_own_parameters
from gan_zero.zero.settings import Settings
from gan_zero.zero.stage3 import hooks
from gan_zero.zero.stage3.coordinator import Coordinator
from gan_zero.zero.stage3.hugging_face import loading_one_by_one
from gan_zero.zero.stage3.mapped_files import releasing_mapped_files
from gan_zero.zero.stage3.parameter import ShardedParameter, shard_of
from gan_zero.zero.stage3.weights import is_shardable, shards_of
from gan_zero.zero.state_dict.detached import plain_values


@contextlib.contextmanager
def sharding_new_parameters(
    settings: Settings, group: Group, device: torch.device, coordinator: Coordinator | None = None
) -> Iterator[None]:
    """A context that shards each module's parameters once other modules' follow them. Collective.

    By then its constructor has usually initialised them. Code that comes later, a parent's `nn.init` or a pretrained
    state dict, gathers one tensor at a time, so it works as written. A parameter that takes the place of one on the
    meta device comes from a loader, and is sharded at once.
    """
    coordinator = coordinator or Coordinator(settings, group, device)
    coordinator.names_to_keep_whole = settings.keep_whole
    construct, set_state = nn.Parameter.__new__, nn.Module.__setstate__

    def new_parameter(cls: type[nn.Parameter], data: Any = None, requires_grad: bool = True) -> nn.Parameter:
        """Build a parameter, also from a sharded one, as weight norm does. Torch would refuse to wrap a subclass."""
        data = plain_values(data)
        return construct(cls, data.detach() if isinstance(data, ShardedParameter) else data, requires_grad)

    def on_registration(module: nn.Module, name: str, param: nn.Parameter | None) -> None:
        if param is not None:
            adapt_loaders()
            builder.watch(module)

    def on_copy(module: nn.Module, state: dict[str, Any]) -> None:
        """Watch the copy of a sharded or empty module. Any other copy is whole already, and is left so."""
        set_state(module, state)
        if any(param.is_meta or shard_of(param) for param in own_parameters(module).values() if param is not None):
            builder.watch(module)

    with contextlib.ExitStack() as stack:
        adapt_loaders = stack.enter_context(loading_one_by_one())
        release_pages = stack.enter_context(releasing_mapped_files())
        # No name can be resolved yet, so with names to offload, all wait in host memory for the engine.
        builder = _Builder(coordinator, bool(settings.offload_parameters), release_pages)
        stack.callback(builder.stop_watching)
        stack.callback(nn.modules.module.register_module_parameter_registration_hook(on_registration).remove)
        stack.enter_context(patched(nn.Parameter, __new__=staticmethod(new_parameter)))
        stack.enter_context(patched(nn.Module, __setstate__=on_copy))
        stack.enter_context(coordinator.building())
        stack.enter_context(coordinator.before_gathers(release_pages))
        yield
        builder.shard_the_rest()
        coordinator.configure(settings, device, coordinator.shards)
    builder.release_unused()
    coordinator.reset_prefetcher()


class _WatchedParameters(dict[str, Any]):
    """A module's dict of parameters that reports writes. Loaders write into it directly, past torch's hooks."""

    on_write: Callable[[str, Any], None]  # With the name, and what it held before.
    on_copy: Callable[[], None]

    def __setitem__(self, name: str, value: Any) -> None:
        before = self.get(name)
        super().__setitem__(name, value)
        self.on_write(name, before)

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        self.on_copy()
        return {name: copy.deepcopy(param, memo) for name, param in self.items()}

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (), None, None, iter(self.items())


class _Place(NamedTuple):
    """Names a parameter alike on all ranks."""

    module: int
    name: str


class _Builder:
    """Decides when each new parameter is sharded."""

    def __init__(self, coordinator: Coordinator, offloads: bool, after_sharding: Callable[[], None]) -> None:
        self._coordinator, self._offloads, self._after_sharding = coordinator, offloads, after_sharding
        self._thread = threading.current_thread()
        self._modules: list[weakref.ref[nn.Module]] = []
        self._waiting: dict[_Place, nn.Module] = {}
        self._placed: set[Tensor] = set()  # The sharded parameters that any of those modules has held.

    def watch(self, module: nn.Module) -> None:
        """Follow the parameters that a module has, and those that it is given later."""
        if type(params := own_parameters(module)) is _WatchedParameters or not isinstance(params, dict):
            return
        if self._is_own_thread():
            number, watched = len(self._modules), _WatchedParameters(params)
            watched.on_write = lambda name, before: self._on_write(_Place(number, name), before)
            watched.on_copy = self._shard_waiting
            set_own_parameters(module, watched)
            self._modules.append(weakref.ref(module))
            for name in watched:
                self._note(_Place(number, name), module)

    def stop_watching(self) -> None:
        """Give each module a plain dict of parameters again."""
        for _, module in self._alive():
            if type(params := own_parameters(module)) is _WatchedParameters:
                # A shallow copy of the module shares it.
                params.on_write, params.on_copy = lambda name, before: None, lambda: None
                set_own_parameters(module, dict(params))

    def shard_the_rest(self) -> None:
        """Shard all parameters that are still waiting. Collective."""
        for number, module in self._alive():
            for name in own_parameters(module):
                self._note(_Place(number, name), module)
        self._shard(list(self._waiting))
        self._coordinator.group.require_same(
            "new parameters", [f"{type(module).__name__}.{place.name}" for place, module in self._waiting.items()]
        )

    def release_unused(self) -> None:
        """Give up the shards of deleted modules, and of replaced parameters, as under weight norm. Collective."""
        gc.collect()
        held = shards_of(param for _, module in self._alive() for param in module.parameters(recurse=False))
        in_use = self._coordinator.group.agree("the end of building", sum(1 << shard.index for shard in set(held)))
        shards = sorted(shards_of(self._placed), key=lambda shard: shard.index)
        self._placed.clear()
        for shard in shards:
            if shard.owner is self._coordinator and not in_use >> shard.index & 1:
                self._coordinator.remove(shard, self._coordinator.fetch(shard))

    def _on_write(self, place: _Place, before: Tensor | None) -> None:
        module = self._modules[place.module]()
        if module is None or not self._is_own_thread() or not self._note(place, module):
            return
        if before is not None and before.is_meta:
            self._shard_waiting()
        elif len(self._waiting) > 1:
            self._shard([each for each in self._waiting if each.module != place.module])

    def _note(self, place: _Place, module: nn.Module) -> bool:
        """Record what is in this place now, and return whether it is a parameter that is yet to be sharded."""
        param = own_parameters(module).get(place.name)
        if type(param) is nn.Parameter and is_shardable(param):
            self._waiting[place] = module
            return True
        self._waiting.pop(place, None)
        if isinstance(param, Tensor) and (shard := shard_of(param)) and shard.owner is self._coordinator:
            self._placed.add(param)
            hooks.install(module)
        return False

    def _shard_waiting(self) -> None:
        if self._waiting and self._is_own_thread():
            self._shard(list(self._waiting))

    def _shard(self, ready: list[_Place]) -> None:
        """Shard those that are ready on every rank, since a loader may fill them in any order. Collective."""
        found = self._coordinator.group.collect("sharding new parameters", (len(self._modules), sorted(ready)))
        if len({count for count, _ in found}) > 1:
            raise CollectiveError(
                "The ranks are building different modules into shards, or the same ones in another order. Build them "
                "alike on every rank. For a pipeline of diffusers, `import diffusers` before the block that loads it."
            )
        for place in sorted(set(ready).intersection(*(places for _, places in found))):
            if self._note(place, module := self._waiting[place]):  # It may be tied to one that was just sharded.
                name = f"{type(module).__name__}.{place.name}"
                self._coordinator.add(own_parameters(module)[place.name], name, offloaded=self._offloads)
                self._note(place, module)
                self._after_sharding()

    def _alive(self) -> list[tuple[int, nn.Module]]:
        return [(number, module) for number, each in enumerate(self._modules) if (module := each()) is not None]

    def _is_own_thread(self) -> bool:
        """Whether this thread entered the block; warn if not. Several threads' collectives would pair up by chance."""
        if threading.current_thread() is not self._thread:
            warnings.warn(
                "Parameters that another thread creates stay whole for now. To shard each one as it comes, build and "
                "load the model on the thread that entered `init_sharded` or `configure_model`.",
                stacklevel=1,
            )
        return threading.current_thread() is self._thread
