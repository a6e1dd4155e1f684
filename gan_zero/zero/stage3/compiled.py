"""Stage 3: a hook would break a compiled graph, so all the weights of compiled code are gathered around it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn

from gan_zero import torch_private
from gan_zero.torch_private import COMPILED_CALL
from gan_zero.uncompiled import uncompiled
from gan_zero.zero.stage3 import hooks
from gan_zero.zero.stage3.coordinator import holder_of
from gan_zero.zero.stage3.parameter import forwards
from gan_zero.zero.stage3.saved_tensors import SavingByReference
from gan_zero.zero.stage3.shard import Shard, State


def wrap(module: nn.Module) -> None:
    """Have each call of a compiled module gather all of its weights, outside the compiler's sight."""
    unwrap(module)
    vars(module)[COMPILED_CALL] = functools.partial(_call_compiled, module, vars(module).get(COMPILED_CALL))


def unwrap(module: nn.Module) -> bool:
    """Undo `wrap`, and return whether the module was wrapped."""
    wrapper = vars(module).get(COMPILED_CALL)
    if not isinstance(wrapper, functools.partial) or wrapper.func is not _call_compiled:
        return False
    vars(module)[COMPILED_CALL] = wrapper.args[1]
    return True


@contextlib.contextmanager
def as_plain_model(model: nn.Module) -> Iterator[None]:
    """A context in which a model has no hooks or wrappers, to export it or to copy it. Its weights must be pinned."""
    wrapped = [module for module in model.modules() if unwrap(module)]
    try:
        with hooks.removed(model.modules()):
            yield
    finally:
        for module in wrapped:
            wrap(module)


class Region:
    """The modules that a compiled function of the model runs, as its earlier calls have shown."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._has_run = model, False
        self._is_sharded = bool(hooks.own_shards(model.modules()))
        self._modules: dict[nn.Module, None] = {}
        self._known: set[Shard] = set()

    @property
    def is_unknown(self) -> bool:
        """Whether its modules are still to be found. Then run the function eagerly, which gathers layer by layer."""
        return not self._has_run and any(not shard.is_pinned for shard in hooks.own_shards(self._model.modules()))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """A context for one call of the function, in which the known modules' weights are whole. Collective.

        A module that is new to the function breaks its graph once, and is known from then on.
        """
        uses = {shard: shard.uses for shard in hooks.own_shards(self._model.modules())} if self._is_sharded else {}
        with _gathered_at_once(list(self._modules)):
            yield
        self._has_run = True
        # Modules whose weights are persistent may have hooks too, and so may those that have no weights of their own.
        needed = {shard for shard, count in uses.items() if shard.uses != count or State.PERSISTENT in shard.states}
        if needed := needed - self._known:
            self._known |= needed
            for module in self._model.modules():
                if not (own := hooks.own_shards([module])) or not needed.isdisjoint(own):
                    self._modules[module] = None


@uncompiled
def _call_compiled(module: nn.Module, call: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    with _gathered_at_once(list(module.modules())):
        return (call or torch_private.eager_call(module))(*args, **kwargs)


@contextlib.contextmanager
def _gathered_at_once(modules: Sequence[nn.Module]) -> Iterator[None]:
    """A context for a forward in which these modules' own weights are unsharded, and have no hooks. Collective."""
    if not (shards := hooks.own_shards(modules)) or not torch_private.allows_saved_tensors_hooks():
        yield
        return
    coordinator = holder_of(shards[0])
    with torch_private.outside_selective_checkpoint():
        coordinator.use([shard for shard in shards if not shard.is_unsharded])
        coordinator.unshard(shards)
    forwards.depth += 1
    try:
        with hooks.removed(modules), SavingByReference(coordinator, shards, "compiled"):
            yield
    finally:
        forwards.depth -= 1
        with torch_private.outside_selective_checkpoint():
            coordinator.reshard(shards)
