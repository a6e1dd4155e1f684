"""`recompute`, and finding the modules that a phase's patterns name."""

import functools
import re
import warnings
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Self

import torch
from torch import nn

from gan_zero import torch_private
from gan_zero.recomputation.tape import record, warn_of_kept
from gan_zero.schedule import Phase
from gan_zero.schedule.errors import did_you_mean, fault
from gan_zero.text import listed
from gan_zero.torch_private import recording
from gan_zero.uncompiled import uncompiled

_WRAPPERS = re.compile(r"(^|\.)(_orig_mod|_checkpoint_wrapped_module)(?=\.|$)")
_have_run = weakref.WeakSet[nn.Module]()  # Under any handle: a CUDA graph calls no forward once it is captured.


class _Forward:
    """What takes the place of a module's `forward`, for as long as any handle covers the module."""

    def __init__(self, module: nn.Module) -> None:
        functools.update_wrapper(self, module.forward, updated=())
        self.module, self.forward, self.handles = module, module.forward, 0
        self.is_attribute = "forward" in vars(module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.handles and torch.is_grad_enabled():
            return self._record(args, kwargs)
        return self.forward(*args, **kwargs)

    @uncompiled
    def _record(self, args: Any, kwargs: Any) -> Any:
        _have_run.add(self.module)
        forward = functools.partial(self.forward, *args, **kwargs)
        if torch_private.in_func_transform() or torch_private.is_exporting():
            return forward()
        if recording.has_backward_hooks_inside(self.module):
            warn_of_kept(self.module, "a module inside it has a backward hook")
            return forward()
        return record(self.module, forward)

    def __reduce__(self) -> tuple[Any, ...]:
        """Become the plain forward in a copy or a pickle of the module."""
        return (functools.partial, (self.forward,)) if self.is_attribute else (getattr, (self.module, "forward"))


class Recomputation:
    """The handle that `recompute` returns. As a context manager, it calls `remove` at its end."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._forwards, self._first_node = [], recording.next_node_number()
        for module in _with_forwards(modules):
            if not isinstance(forward := vars(module).get("forward"), _Forward):
                forward = vars(module)["forward"] = _Forward(module)
            forward.handles += 1
            self._forwards.append(forward)

    @uncompiled
    def remove(self) -> None:
        """Have later forwards run as usual. Those that have already run are still recomputed in their backward."""
        while self._forwards:
            forward = self._forwards.pop()
            forward.handles -= 1
            if not forward.handles and vars(forward.module).get("forward") is forward:
                del vars(forward.module)["forward"]
                if forward.is_attribute:
                    vars(forward.module)["forward"] = forward.forward

    def __enter__(self) -> Self:
        return self

    @uncompiled
    def __exit__(self, kind: object, *error: object) -> None:
        modules = [forward.module for forward in self._forwards]
        self.remove()
        has_built_graph = kind is None and recording.next_node_number() > self._first_node
        if modules and has_built_graph and not any(module in _have_run for module in modules):
            warnings.warn(
                f"`recompute` has saved nothing, because no forward of {type(modules[0]).__name__} or of its other "
                "modules ran with gradients. It doesn't see other methods, such as `decode`, or a `shared_forward`. "
                "Name the blocks that the loss calls.",
                stacklevel=1,
            )


@uncompiled
def recompute(modules: Iterable[nn.Module]) -> Recomputation:
    """Have these modules keep only their inputs, and compute the rest again in backward, also under a gradient penalty.

    Returns a handle, which is a context manager and has `remove()`. Only the forwards need it to be in effect.
    """
    if not isinstance(modules, Iterable):
        raise TypeError(
            f"`recompute` takes several modules, but was given one {type(modules).__name__}. Pass a list of blocks, "
            "such as `recompute(network.blocks)` or `recompute([network.encoder, network.decoder])`."
        )
    modules = list(modules.values() if isinstance(modules, nn.ModuleDict) else modules)
    for module in modules:
        if not isinstance(module, nn.Module):
            raise TypeError(f"`recompute` takes modules, but was given a {type(module).__name__}. Pass the blocks.")
    return Recomputation(modules)


def recomputed_in(phase: Phase, model: nn.Module) -> list[nn.Module]:
    """Return the submodules that a phase's `recompute` names, or raise `ScheduleError` for a faulty pattern."""
    named = model.named_modules(remove_duplicate=False) if phase.recompute else ()
    # A path may leave out the wrappers of `torch.compile` and of checkpointing, and then means what is inside them.
    by_path = {_WRAPPERS.sub("", path).lstrip("."): module for path, module in named}
    by_path.pop("", None)
    found = []
    for pattern in phase.recompute:
        if not (paths := _matching(_WRAPPERS.sub("", pattern).lstrip("."), by_path)):
            problem = f'phase "{phase.name}" would recompute "{pattern}", which matches no module.'
            raise fault(phase.where, problem, _suggest(pattern, by_path))
        found += [by_path[path] for path in paths]
    return found


def _with_forwards(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    """Yield the modules, with its members in the place of each that has no forward, such as a `ModuleList`."""
    for module in modules:
        is_container = getattr(module.forward, "__func__", None) is nn.Module.forward
        yield from _with_forwards(module.children()) if is_container else [module]


def _matching(pattern: str, paths: Iterable[str]) -> list[str]:
    expression = re.compile("[^.]*".join(map(re.escape, re.split(r"\*+", pattern))))
    return [path for path in paths if expression.fullmatch(path)]


def _suggest(pattern: str, by_path: dict[str, nn.Module]) -> str:
    """Say which names could stand at the first part of a pattern that matches nothing."""
    parts = pattern.split(".")
    count = next(count for count in range(len(parts)) if not _matching(".".join(parts[: count + 1]), by_path))
    names = list({path.rpartition(".")[2]: None for path in _matching(".".join([*parts[:count], "*"]), by_path)})
    parent = f'"{".".join(parts[:count])}"' if count else "The model"
    if not names:
        return f"{parent} has no modules inside it. Shorten the path."
    return f"{did_you_mean(parts[count], names)}{parent} has {listed(names)}."
