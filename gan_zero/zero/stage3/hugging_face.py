"""Stage 3: what Hugging Face's loaders must leave undone, so that a model can be sharded while it is loaded.

The sharding itself, in `init_sharded`, knows nothing of them.
"""

import contextlib
import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from gan_zero.patching import patched, patched_items
from gan_zero.zero.state_dict.detached import detaching_lazily

_LIBRARIES = ("accelerate.", "diffusers.", "peft.", "transformers.")


def _skip(*args: Any, **kwargs: Any) -> None:
    pass


# A warm-up allocates the size of the whole model on the device. Threads would read all of it ahead.
_OVERRIDES: dict[str, dict[str, Any]] = {
    "transformers.modeling_utils": {"caching_allocator_warmup": _skip},
    "diffusers.models.modeling_utils": {"_caching_allocator_warmup": _skip, "HF_ENABLE_PARALLEL_LOADING": False},
    "diffusers.loaders.single_file_model": {"_caching_allocator_warmup": _skip},
}


@contextlib.contextmanager
def loading_one_by_one() -> Iterator[Callable[[], None]]:
    """A context in which the loaders read one tensor at a time, in the same order on all ranks.

    Call the function that it yields whenever a module is built: the libraries import their loaders only when needed.
    """
    remaining = dict(_OVERRIDES)

    def adapt() -> None:
        for name in remaining.keys() & sys.modules.keys():
            stack.enter_context(patched(sys.modules[name], **remaining.pop(name)))

    with patched_items(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"), contextlib.ExitStack() as stack:
        stack.enter_context(_lazy_state_dicts())
        if "diffusers" in sys.modules:
            stack.enter_context(_components_in_order())
        adapt()
        yield adapt


def _lazy_state_dicts() -> contextlib.AbstractContextManager[None]:
    """Return a context in which `state_dict` gathers nothing if a loader calls it, for the keys and shapes.

    Other callers get the values, since they may go on to use them on one rank alone. Only the stack tells the two
    apart: the libraries have many loaders, and no hook around them.
    """
    eager = nn.Module.state_dict

    def state_dict(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        is_loading = any(
            frame.f_code.co_name.startswith(("from_", "load_"))
            and frame.f_globals.get("__name__", "").startswith(_LIBRARIES)
            for frame, _ in traceback.walk_stack(inspect.currentframe())
        )
        with detaching_lazily() if is_loading else contextlib.nullcontext():
            return eager(module, *args, **kwargs)

    return patched(nn.Module, state_dict=state_dict)


def _components_in_order() -> contextlib.AbstractContextManager[None]:
    """A context in which a pipeline loads its components by name, not in a set's order, which differs by rank."""
    mixin = importlib.import_module("diffusers.configuration_utils").ConfigMixin
    extract = mixin.extract_init_dict.__func__

    def extract_init_dict(cls: type, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        arguments, *others = extract(cls, *args, **kwargs)
        return dict(sorted(arguments.items())), *others

    return patched(mixin, extract_init_dict=classmethod(extract_init_dict))
