"""What can be told of an optimizer before training: from its class, and from the operators that a copy of it calls.

A trial can only show that an optimizer needs whole tensors. What it misses, `slices` notices during training.
"""

import collections
import contextlib
import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gan_zero import torch_private
from gan_zero.zero.optim import operators
from gan_zero.zero.state_dict import random_state

_TORCH = ("Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
# Known to be elementwise. DeepSpeed's are here by name, as their kernels are no operators and so can't be judged.
CPU_ADAM, FUSED_ADAM = "deepspeed.ops.adam.cpu_adam.DeepSpeedCPUAdam", "deepspeed.ops.adam.fused_adam.FusedAdam"
_STOCK = {*(f"torch.optim.{name.lower()}.{name}" for name in _TORCH), CPU_ADAM, FUSED_ADAM}
_STOCK_WHOLE_ENTRIES = frozenset(("step", "mu_product", "eta", "mu"))
_BOOKKEEPING = ("zero_grad", "state_dict", "load_state_dict", "add_param_group")
_SHAPE = (67, 71)  # Above the size at which 8-bit optimizers begin to work in blocks.
_STEPS = 2
REFERS_TO_PARAMETERS = "it refers to its parameters outside its groups"


@dataclasses.dataclass(frozen=True)
class OptimizerTraits:
    is_stock: bool = False
    obstacle: str | None = None  # Why it needs whole tensors, as in "it calls `norm`".
    # Whether it does more with a closure than to call it once, at the start, and return the loss.
    drives_closure: bool = False
    # Entries of the state that describe a whole parameter. On a parameter of one element, no shape would show that.
    whole_entries: frozenset[str] = frozenset(("step",))


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def is_a(optimizer: Optimizer, *names: str) -> bool:
    """`isinstance`, for classes that need not have been imported."""
    return any(class_name(base) in names for base in type(optimizer).__mro__)


def own_methods(cls: type) -> set[str]:
    """Those that neither torch nor a stock optimizer wrote, and that may work on weights or state."""
    return {
        name
        for base in cls.__mro__
        for name, member in vars(base).items()
        if class_name(base) not in _STOCK and not name.startswith("__") and name not in _BOOKKEEPING
        if inspect.isfunction(member) and not (inspect.unwrap(member).__module__ or "").startswith("torch.optim.")
    }


def examine(optimizer: Optimizer, device: torch.device) -> OptimizerTraits:
    if is_a(optimizer, *_STOCK) and not own_methods(type(optimizer)):
        return OptimizerTraits(is_stock=True, whole_entries=_STOCK_WHOLE_ENTRIES)
    if refers_to_parameters(optimizer):  # A copy of it would step on the real ones.
        return OptimizerTraits(obstacle=REFERS_TO_PARAMETERS, drives_closure=True)
    watch, whole_entries = _Watch(), {"step"}
    random = torch.Generator().manual_seed(0)
    values = torch.randn(_STEPS + 1, *_SHAPE, generator=random, dtype=torch.float32, device="cpu").to(device)
    for options in {repr(group): group for group in map(trial_options, optimizer.param_groups)}.values():
        # One that raises may want `train()` called first, say. Nothing follows from that.
        with contextlib.suppress(Exception), random_state.kept(device):
            _, state = train_copy(optimizer, options, values, watch.step)
            whole_entries.update(key for key, value in state.items() if getattr(value, "shape", None) != _SHAPE)
    return OptimizerTraits(False, watch.obstacle, watch.drives_closure, frozenset(whole_entries))


def closure_parameter(cls: type[Optimizer]) -> inspect.Parameter | None:
    return inspect.signature(cls.step).parameters.get("closure")


def trial_options(group: dict[str, Any]) -> dict[str, Any]:
    options = {key: value for key, value in group.items() if key not in ("params", "param_names", "initial_lr", "name")}
    if options.get("lr") is not None:
        options["lr"] = 0.1  # A warm-up may have set it to 0, at which an optimizer may do nothing.
    return options


def own_attributes(optimizer: Optimizer) -> dict[str, Any]:
    return {k: v for k, v in vars(optimizer).items() if k not in ("step", "state", "param_groups", "_player")}


def empty_copy(optimizer: Optimizer, cls: type) -> Any:
    """Of that class, with no groups, state or hooks."""
    trial: Any = object.__new__(_without_finalizer(cls))
    attributes = own_attributes(optimizer)
    memo = {id(value): value for value in attributes.values() if inspect.ismodule(value)}  # Such as a kernel's.
    memo[id(optimizer)] = trial  # A scheduler that the optimizer holds must step the copy.
    for name, value in attributes.items():
        vars(trial)[name] = type(value)() if name.endswith("_hooks") else copy.deepcopy(value, memo)
    trial.param_groups, trial.state = [], collections.defaultdict(dict)
    return trial


@contextlib.contextmanager
def bare(trial: Optimizer) -> Iterator[None]:
    """Around a copy's step: no hook runs, and nothing is compiled for its shapes."""
    with torch_private.without_step_hooks(trial), torch.compiler.set_stance("force_eager"):
        yield


@functools.cache
def _without_finalizer(cls: type) -> type:
    """A copy shares any native handle with the original, so it must not free it."""
    return type(cls.__name__, (cls,), {"__del__": lambda self: None})


def train_copy(
    optimizer: Optimizer,
    options: dict[str, Any],
    values: Tensor,
    step: Callable[[Optimizer, Tensor], object] = lambda trial, param: trial.step(),
) -> tuple[Tensor, dict[str, Any]]:
    """Step a copy on one parameter. `values` holds its start, and then each step's gradient."""
    param, trial = nn.Parameter(values[0].clone()), empty_copy(optimizer, type(optimizer))
    trial.param_groups = [{**copy.deepcopy(options), "params": [param]}]
    # Some optimizers, Adagrad for one, make their state in the constructor.
    for model, state in list(optimizer.state.items())[:1]:
        for key, value in state.items():
            per_element = isinstance(value, Tensor) and value.shape == model.shape and key != "step"
            trial.state[param][key] = torch.zeros_like(param) if per_element else copy.deepcopy(value)
    with bare(trial):
        for gradient in values[1:]:
            param.grad = gradient.clone()
            step(trial, param)
    return param.detach(), trial.state[param]


class _Watch(torch_private.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.obstacle: str | None = None
        self.drives_closure = False
        self._loss = torch.ones((), device="cpu")
        self._is_underway = False
        self._written: set[int] = set()

    def step(self, trial: Optimizer, param: Tensor) -> None:
        before, address = param.detach().clone(), param.data_ptr()
        self._is_underway, self._written = False, set()
        with self:
            options: dict[str, Any] = {"closure": self._closure} if closure_parameter(type(trial)) else {}
            trial.step(**options)
        if param.data_ptr() == address and address not in self._written and not torch.equal(param, before):
            self.obstacle = self.obstacle or "it runs kernels of its own"

    def _closure(self) -> Tensor:
        self.drives_closure |= self._is_underway
        self._is_underway = True
        return self._loss

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = operators.by_name(func, args, kwargs or {})
        tensors = _tensors(arguments)
        self.drives_closure |= any(tensor is self._loss for tensor in tensors)
        if any(tensor.numel() >= _SHAPE[0] * _SHAPE[1] for tensor in tensors):
            self._is_underway = True
            if operators.needs_whole_tensors(func):
                self.obstacle = self.obstacle or f"it calls `{func.overloadpacket.__name__}`"
        written = _tensors([arguments.get(name) for name in operators.written_arguments(func)])
        self._written.update(tensor.data_ptr() for tensor in written)
        return func(*args, **kwargs or {})


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in torch_private.tree_leaves(tree) if isinstance(leaf, Tensor)]


def refers_to_parameters(optimizer: Optimizer) -> bool:
    """Such as a list of them, a mapping keyed by them or their `id`, or their module."""
    ids = {id(param) for group in optimizer.param_groups for param in group["params"]}
    held = list(own_attributes(optimizer).values())
    held += [value for group in optimizer.param_groups for key, value in group.items() if key != "params"]
    held += [key for key in optimizer.state if not isinstance(key, Tensor)]
    return any(
        id(item) in ids or isinstance(item, nn.Module) or (type(item) is int and item in ids) for item in _walk(held)
    )


def _walk(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple | set | frozenset):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _walk(item)
    else:
        yield value
