"""The private names of torch by which a forward's operators are recorded, and its tensors are given another graph."""

import contextlib
import importlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionMeta

from gan_zero.patching import patched
from gan_zero.torch_private import find

for _name in ("_backward_hooks", "_backward_pre_hooks"):
    find(_name, root=nn.Module())
_GLOBAL_BACKWARD_HOOKS = [find(f"nn.modules.module._global_backward_{kind}") for kind in ("hooks", "pre_hooks")]
_CHECKPOINT = importlib.import_module("torch.utils.checkpoint")
REENTRANT_CHECKPOINT = find("CheckpointFunction", root=_CHECKPOINT)
CUSTOM_OPERATOR_PREFIX = "GeneratedBackwardFor_"  # Of the `autograd.Function` that `torch.library` makes for one.

math_attention = find("ops.aten._scaled_dot_product_attention_math.default")
next_node_number = find("_C._autograd._get_sequence_nr")  # Each thread numbers the autograd nodes that it makes.
_is_forward_ad_enabled = find("_C._is_fwd_grad_enabled")
_get_creation_meta = find("_C._autograd._get_creation_meta")
_set_creation_meta = find("_C._autograd._set_creation_meta")
without_autocast = find("_C._DisableAutocast")
is_view: Callable[[Tensor], bool] = find("Tensor._is_view")
_OPERATOR = find("_ops.OpOverload")
_SelectiveMode: Any = find("_CachedTorchDispatchMode", root=_CHECKPOINT)


class RecordingMode(_SelectiveMode):
    """A dispatch mode that, like selective checkpointing's, sees nothing in `outside_selective_checkpoint`."""

    supports_higher_order_operators = True  # Otherwise torch refuses them, in words that name no fix.

    def __init__(self) -> None:
        super().__init__(None, None, False)


def is_plain_operator(operator: object) -> bool:
    """Whether an operator has a schema, as those that take functions, such as `torch.cond`, have not."""
    return isinstance(operator, _OPERATOR)


def node_number(node: torch.autograd.graph.Node) -> int:
    """Return what `next_node_number` was when this node was made."""
    return node._sequence_nr()


def has_backward_hooks_inside(module: nn.Module) -> bool:
    """Whether any submodule has a hook on its gradients."""
    inside = (each for each in module.modules() if each is not module)
    return any(each._backward_hooks or each._backward_pre_hooks or any(_GLOBAL_BACKWARD_HOOKS) for each in inside)


@contextlib.contextmanager
def keeping_view_rules(tensor: Tensor) -> Iterator[None]:
    """A context after which a view may be edited in place as before, though an `autograd.Function` has returned it."""
    before = _get_creation_meta(tensor) if is_view(tensor) else None
    yield
    if before is not None:
        _set_creation_meta(tensor, before)


def is_inside_function() -> bool:
    """Whether the `apply` of an `autograd.Function` is running its forward."""
    return not _is_forward_ad_enabled()


class Interceptor:
    """Shows its owner the calls that no dispatch mode sees, on all threads, while any is inside `installed`.

    Args:
        wrap_forward: Given an `autograd.Function` and its forward, returns what is run in the forward's place.
        before_hook: Is called with each tensor that is about to be given a hook.
    """

    def __init__(self, wrap_forward: Callable[[Any, Any], Any], before_hook: Callable[[Tensor], None]) -> None:
        self._wrap_forward, self._before_hook = wrap_forward, before_hook
        self._lock, self._users, self._patches = threading.Lock(), 0, contextlib.ExitStack()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """A context in which the calls are shown, and compiled code runs eagerly: its kernels are no operators."""
        with self._lock:
            if not self._users:
                self._install()
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._patches.close()

    def _install(self) -> None:
        register_hook = Tensor.register_hook

        def get_forward(function: Any) -> Any:
            found = next(vars(base)["forward"] for base in function.__mro__ if "forward" in vars(base))
            forward = found.__get__(None, function) if inspect.ismethoddescriptor(found) else found
            return self._wrap_forward(function, forward)

        def note_and_register(tensor: Tensor, hook: Any) -> Any:
            self._before_hook(tensor)
            return register_hook(tensor, hook)

        self._patches.enter_context(torch.compiler.set_stance("force_eager"))
        # Patching `apply` would miss the usual alias, `f = Function.apply`. That still looks `forward` up each time.
        self._patches.enter_context(patched(FunctionMeta, forward=property(get_forward)))
        self._patches.enter_context(patched(Tensor, register_hook=note_and_register))
