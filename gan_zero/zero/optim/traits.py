"""What gan_zero knows of an optimizer before training: from its class, or else from two steps of a copy.

Only a known class is trusted to work on plain slices or on one tensor at a time. The copy's steps can only show that an
optimizer won't run on `ShardedTensor`s. Any other runs on those, and is exact whatever it does.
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
from gan_zero.zero import operators
from gan_zero.zero.layout import parameters_of
from gan_zero.zero.state_dict import random_state

_TORCH = ("Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
# By name, as their packages need not have been imported.
CPU_ADAM, FUSED_ADAM = "deepspeed.ops.adam.cpu_adam.DeepSpeedCPUAdam", "deepspeed.ops.adam.fused_adam.FusedAdam"
_ELEMENTWISE = {*(f"torch.optim.{name.lower()}.{name}" for name in _TORCH), CPU_ADAM, FUSED_ADAM}
_PER_TENSOR = {"torch.optim.Adafactor", "torch.optim.Muon", "transformers.optimization.Adafactor"}
_BOOKKEEPING = ("zero_grad", "state_dict", "load_state_dict", "add_param_group")
_SHAPE = (67, 71)  # Above the size at which 8-bit optimizers begin to work in blocks.
_STEPS = 2


@dataclasses.dataclass(frozen=True)
class OptimizerTraits:
    is_elementwise: bool = False  # Its step updates each element from that element's own gradient and state.
    is_per_tensor: bool = False  # Its step needs whole tensors, but updates each without the others.
    needs_wholes: str | None = None  # Why its code can't run on `ShardedTensor`s, as in "it runs kernels of its own".

    @property
    def is_known(self) -> bool:
        return self.is_elementwise or self.is_per_tensor


def examine(optimizer: Optimizer, device: torch.device) -> OptimizerTraits:
    """Find the traits of a plain optimizer whose masters will be on this device. It leaves no trace."""
    cls = type(optimizer)
    needs_wholes = "it refers to its parameters outside its groups" if _refers_to_parameters(optimizer) else None
    base = _known_base(cls)
    if base is not Optimizer and not any(hasattr(base, name) for name in _own_members(cls)):
        return OptimizerTraits(class_name(base) in _ELEMENTWISE, class_name(base) in _PER_TENSOR, needs_wholes)
    return OptimizerTraits(needs_wholes=needs_wholes or _probe(optimizer, device))


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def is_a(optimizer: Optimizer, *names: str) -> bool:
    """Do `isinstance` for classes that are given by name."""
    return any(class_name(base) in names for base in type(optimizer).__mro__)


def own_methods(cls: type) -> set[str]:
    """Return the methods that the user's class adds or overrides, and that may work on weights or state."""
    return {name for name in _own_members(cls) if inspect.isfunction(inspect.getattr_static(cls, name))}


def closure_parameter(cls: type[Optimizer]) -> inspect.Parameter | None:
    return inspect.signature(cls.step).parameters.get("closure")


def step_copy(
    optimizer: Optimizer,
    group: dict[str, Any],
    values: Tensor,
    step: Callable[[Optimizer, Tensor], object] = lambda twin, param: twin.step(),
) -> tuple[Tensor, dict[str, Any]]:
    """Step a copy of the optimizer on one parameter, with a group's options. Returns the parameter and its state.

    `values` holds the parameter's first values, and then the gradient of each step.
    """
    param, twin = nn.Parameter(values[0].clone()), _empty_copy(optimizer)
    twin.param_groups = [{**copy.deepcopy(_options(group)), "params": [param]}]
    # Some optimizers, Adagrad for one, make their state in the constructor.
    for model, state in list(optimizer.state.items())[:1]:
        for key, value in state.items():
            per_element = isinstance(value, Tensor) and value.shape == model.shape and key != "step"
            twin.state[param][key] = torch.zeros_like(param) if per_element else copy.deepcopy(value)
    with torch_private.without_step_hooks(twin), torch.compiler.set_stance("force_eager"):
        for gradient in values[1:]:
            param.grad = gradient.clone()
            step(twin, param)
    return param.detach(), twin.state[param]


def _known_base(cls: type) -> type:
    return next((base for base in cls.__mro__ if class_name(base) in _ELEMENTWISE | _PER_TENSOR), Optimizer)


def _own_members(cls: type) -> set[str]:
    """Return the names of what a class has added to its known base, or changed there. Torch wraps each `step`."""
    base = _known_base(cls)
    return {
        name
        for name, member in inspect.getmembers_static(cls)
        if not name.startswith("__") and name not in _BOOKKEEPING
        if inspect.unwrap(member) is not inspect.unwrap(inspect.getattr_static(base, name, base))
    }


def _probe(optimizer: Optimizer, device: torch.device) -> str | None:
    """Step a copy with each distinct group's options. Returns why it can't run on `ShardedTensor`s, if that shows."""
    random = torch.Generator().manual_seed(0)
    values = torch.randn(_STEPS + 1, *_SHAPE, generator=random, dtype=torch.float32, device="cpu").to(device)
    for group in {repr(_options(group)): group for group in optimizer.param_groups}.values():
        try:
            # One that raises may want `train()` called first, say. Nothing follows from that.
            with contextlib.suppress(Exception), random_state.kept(device):
                step_copy(optimizer, group, values, _Probe().step)
        except _NeedsWholes as finding:
            return str(finding)
    return None


class _NeedsWholes(BaseException):
    """Ends a probe. It is no `Exception`, which the optimizer might catch."""


class _Probe(torch_private.TorchDispatchMode):
    """Watches the operators that a step calls."""

    def step(self, twin: Optimizer, param: Tensor) -> None:
        before, address = param.detach().clone(), param.data_ptr()
        self._written: set[int] = set()
        closure: dict[str, Any] = {"closure": lambda: torch.ones((), device="cpu")}
        with self:
            twin.step(**closure if closure_parameter(type(twin)) else {})
        if param.data_ptr() == address and address not in self._written and not torch.equal(param, before):
            raise _NeedsWholes("it runs kernels of its own")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:  # Such an optimizer may give each rank other work.
            raise _NeedsWholes("it runs collectives of its own")
        if torch.Tag.inplace_view in func.tags and args[0].numel() == _SHAPE[0] * _SHAPE[1]:
            raise _NeedsWholes(f"it calls `{func.overloadpacket.__name__}`, which changes a tensor's shape in place")
        arguments = operators.by_name(func, args, kwargs or {})
        written = torch_private.tree_leaves([arguments.get(name) for name in operators.written_arguments(func)])
        self._written.update(each.data_ptr() for each in written if isinstance(each, Tensor))
        return func(*args, **kwargs or {})


def _options(group: dict[str, Any]) -> dict[str, Any]:
    options = {key: value for key, value in group.items() if key not in ("params", "param_names", "initial_lr", "name")}
    if options.get("lr") is not None:
        options["lr"] = 0.1  # A warm-up may have set it to 0, at which an optimizer may do nothing.
    return options


def _own_attributes(optimizer: Optimizer) -> dict[str, Any]:
    return {k: v for k, v in vars(optimizer).items() if k not in ("step", "state", "param_groups", "_player")}


def _empty_copy(optimizer: Optimizer) -> Any:
    """Copy an optimizer without its groups, state and hooks."""
    cls: Any = type(optimizer)
    twin: Any = object.__new__(_without_finalizer(cls))
    attributes = _own_attributes(optimizer)
    memo = {id(value): value for value in attributes.values() if inspect.ismodule(value)}  # Such as a kernel's.
    memo[id(optimizer)] = twin  # A scheduler that the optimizer holds must step the copy.
    for name, value in attributes.items():
        vars(twin)[name] = type(value)() if name.endswith("_hooks") else copy.deepcopy(value, memo)
    twin.param_groups, twin.state = [], collections.defaultdict(dict)
    return twin


@functools.cache
def _without_finalizer(cls: type) -> type:
    """Make a subclass for a copy, which shares any native handle with the original and must not free it."""
    return type(cls.__name__, (cls,), {"__del__": lambda self: None})


def _refers_to_parameters(optimizer: Optimizer) -> bool:
    """Return whether it holds a list of them, a mapping keyed by them or by their `id`, or their module."""
    ids = {id(param) for param in parameters_of(optimizer)}
    held = list(_own_attributes(optimizer).values())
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
