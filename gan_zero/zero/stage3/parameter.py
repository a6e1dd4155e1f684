"""Stage 3: what a parameter is while only its partition is here.

Its class is `ShardedParameter`, which gathers the values for any operation that needs them, and keeps edits. See
`gan_zero.zero.weights.on_use`.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from gan_zero import torch_private
from gan_zero.patching import registered
from gan_zero.recomputation.tape import note_gathered
from gan_zero.torch_private import tree_leaves, tree_map_only
from gan_zero.uncompiled import uncompiled
from gan_zero.zero.stage3.gather import outside_autograd
from gan_zero.zero.stage3.saved_tensors import SavingByReference
from gan_zero.zero.stage3.shard import SHARD, Shard, State
from gan_zero.zero.tensor import ShardedTensor
from gan_zero.zero.weights.on_use import CONVERSIONS, ServedParameter, raw_data, set_data

_DATA: Any = torch_private.data_property
# The operators of torch's own layers. Each takes its input, its weight and its bias first.
_AUTOCAST_OPERATORS = {
    F.linear, torch.conv1d, torch.conv2d, torch.conv3d,
    torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d,
}  # fmt: skip


class _Forwards(threading.local):
    depth = 0  # How many forwards of hooked modules and compiled regions this thread is inside.
    autocast_shards: Sequence[Shard] = ()  # Gathered for the innermost one's operator, and perhaps `rounded`.


forwards = _Forwards()
_detach_hooks: list[Callable[[nn.Parameter], Tensor]] = []
_assignment_hooks: list[Callable[[nn.Parameter], None]] = []


def on_detach(hook: Callable[[nn.Parameter], Tensor]) -> contextlib.AbstractContextManager[None]:
    """A context in which `param.detach()` of a resharded parameter returns `hook(param)`, and gathers nothing."""
    return registered(_detach_hooks, hook)


def before_assignment(hook: Callable[[nn.Parameter], None]) -> contextlib.AbstractContextManager[None]:
    """A context in which `param.data = values` first calls `hook(param)`, while the old values can still be read."""
    return registered(_assignment_hooks, hook)


def shard_of(param: Tensor) -> Shard | None:
    """Return the record of a parameter that stage 3 has sharded, or `None` for any other tensor."""
    return param.__dict__.get(SHARD)


def new_stub(param: Tensor, name: str, device: torch.device) -> Tensor:
    """Return a tensor of this parameter's shape and dtype that takes no memory, and raises an error when it is read."""
    stub = torch.empty((), dtype=param.dtype, device=device).expand(param.shape)
    name_stub(stub, name)
    return stub


def name_stub(stub: Tensor, name: str) -> None:
    """Set the name of the parameter in a stub's error."""
    torch_private.refuse_access(
        stub,
        f"The sharded parameter {name} is an input of code that gan_zero can't gather it for, such as a `torch.func` "
        "transform, a TorchScript function or a C++ extension. Pass `p.detach()` in its place, or `p.view_as(p)` to "
        "backpropagate to it; or name its module in `keep_whole`.",
    )


def set_values(param: Tensor, cls: type[nn.Parameter], data: Tensor) -> None:
    """Change a parameter's class and its data together. This runs around every forward, so it avoids `set_data`."""
    param.__class__ = Stage3Parameter
    if torch_private.in_func_transform():
        set_data(param, data)
    else:
        _DATA.__set__(param, data)
    param.__class__ = cls


class _Gathered(torch.autograd.Function):
    """Returns the gathered values in the parameter's place, and passes their gradient on to the parameter."""

    @staticmethod
    def forward(ctx: Any, param: Tensor, whole: Tensor) -> Tensor:
        return whole.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class Stage3Parameter(nn.Parameter):
    """A parameter that has a shard. While it is unsharded, this is its class, which adds no cost to operations."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Return a plain parameter. Loaders replace a parameter with `type(old)(values)`, which has no shard."""
        return nn.Parameter(*args, **kwargs)

    @property
    def ds_tensor(self) -> Tensor:
        """This rank's partition. With `ds_numel`, it lets tools that know DeepSpeed size the parameter."""
        shard = self.__dict__[SHARD]
        shard.owner.release_unused([shard])  # Such a tool may write to it.
        return shard.partition.tensor

    @property
    def ds_numel(self) -> int:
        return self.numel()

    @property
    @uncompiled
    def data(self) -> Tensor:
        """The whole values. An edit through them would leave no trace, so each access counts as one."""
        whole = _read(self).data if isinstance(self, ShardedParameter) else raw_data(self)
        # The compiler edits nothing. One rank may compile again alone, and must not then differ from the others.
        if not torch_private.is_inspecting():
            self.__dict__[SHARD].mark_edited()
        return whole

    @data.setter
    @uncompiled
    def data(self, value: Tensor) -> None:
        if value is not self:  # `module.to` assigns what it did not convert.
            value = value.full_tensor() if isinstance(value, ShardedTensor) else value.detach()
            for hook in _assignment_hooks:
                hook(self)
            self.__dict__[SHARD].owner.replace(self.__dict__[SHARD], value)

    def set_(self, source: Tensor) -> Tensor:  # type: ignore[override]
        """Assign `data`. Parametrizations call this, and torch does not dispatch it."""
        self.data = source
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        if id(self) not in memo:
            memo[id(self)] = nn.Parameter(self.detach().clone(), self.requires_grad)
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter, (self.detach(), self.requires_grad)


def _undispatched(name: str) -> Any:
    """Return a property for an attribute of tensors. It is faster than going through `__torch_function__`."""
    attribute, without_subclasses = getattr(Tensor, name), torch_private.without_subclasses

    def read(param: Tensor) -> Any:
        with without_subclasses():
            return attribute.__get__(param)

    def write(param: Tensor, value: Any) -> None:
        with without_subclasses():
            attribute.__set__(param, value)

    return property(uncompiled(read), uncompiled(write), attribute.__delete__)


class ShardedParameter(Stage3Parameter, ServedParameter):
    """The class of a parameter while it is resharded. It gathers the values for each operation that needs them."""

    grad = _undispatched("grad")  # Each step uses it a dozen times.

    @staticmethod
    def call_with_values(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch_private.in_compiler():  # It asks for the layout, and its guards will see the stub's.
            with torch_private.without_subclasses():
                return func(*args, **kwargs)
        if func in _AUTOCAST_OPERATORS and (shards := _gathered_for_autocast(args[1:3])):
            return _call_under_autocast(func, args, kwargs, shards)
        if func is torch.autograd.grad or func is torch.autograd.backward:
            return _differentiate(func, args, kwargs)
        if func in CONVERSIONS and isinstance(args[0], ShardedParameter) and "memory_format" not in kwargs:
            with torch_private.without_subclasses(), torch_private.outside_selective_checkpoint():
                if func(sample := args[0].new_empty(0), *args[1:], **kwargs) is sample:
                    return args[0]
        return _call_on_gathered(func, args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        if id(self) not in memo:
            memo[id(self)] = self.__dict__[SHARD].owner.copy(self.__dict__[SHARD])
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter, (_read(self), self.requires_grad)

    @uncompiled
    def detach(self) -> Tensor:
        return _detach_hooks[0](self) if _detach_hooks else super().detach()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Sharded parameter of shape {tuple(self.shape)}; see its values inside `gan_zero.gathered(module)`"


def _gathered_for_autocast(weights: tuple[Any, ...]) -> list[Shard]:
    """Return the shards of those resharded weights whose layer has gathered all that autocast will keep of them."""
    shards = [each.__dict__[SHARD] for each in weights if isinstance(each, ShardedParameter)]
    shards = [shard for shard in shards if shard in forwards.autocast_shards]
    if not shards or not torch.is_autocast_enabled(device_type := shards[0].owner.device.type):
        return []
    dtypes = torch.float32, torch.get_autocast_dtype(device_type)
    return [shard for shard in shards if shard.gathered is not None and shard.gathered.dtype in dtypes]


def _call_under_autocast(
    func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], shards: list[Shard]
) -> Any:
    """Call an operator with the gathered values in these parameters. Autocast rounds `rounded` ones without loss."""
    try:
        with torch_private.outside_selective_checkpoint(), outside_autograd():
            for shard in shards:  # Autocast's cache and autograd need the parameter itself, in its own dtype.
                set_values(shard.param, Stage3Parameter, shard.gathered.to(shard.stub.dtype))
        return func(*args, **kwargs)
    finally:
        for shard in shards:
            set_values(shard.param, ShardedParameter, shard.stub)


def _call_on_gathered(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call an operation with the whole values in place of each sharded parameter. Collective."""
    replaced: list[tuple[Tensor, Tensor]] = []  # Each tensor of whole values, with its parameter.
    temporary: list[Shard] = []  # Gathered for this operation of a pass, and released unless it returns a view.

    def gather(param: Tensor) -> Tensor:
        shard = param.__dict__[SHARD]
        if _in_pass() and shard.state is State.SHARDED:
            temporary.append(shard)
        whole = _read(param)
        if param.requires_grad and torch.is_grad_enabled():
            with _without_func_levels():  # To `torch.func` it is then a captured tensor, as the parameter would be.
                whole = _Gathered.apply(param, whole)
        note_gathered(whole, param)
        replaced.append((whole, param))
        return whole

    with torch_private.without_subclasses():
        if not kwargs and all(isinstance(each, Tensor | float | int) for each in args):  # Pytrees are slow.
            args = tuple([gather(each) if isinstance(each, ShardedParameter) else each for each in args])
        else:
            args, kwargs = tree_map_only(ShardedParameter, gather, (args, kwargs))
    if not replaced:  # The parameter is hidden in a container that pytrees don't open.
        raise RuntimeError(f"Call {func} on a sharded weight inside `with gan_zero.gathered(module):`.")
    name = getattr(func, "__name__", "")
    with SavingByReference(temporary[0].owner, temporary, name) if temporary else contextlib.nullcontext():
        result = func(*args, **kwargs)
    if temporary and (storages := _storages_in(result)) is not None:
        for shard in temporary:
            if shard.whole is not None and torch_private.storage_id(shard.whole) not in storages:
                with torch_private.outside_selective_checkpoint():
                    shard.owner.end_read(shard)
    in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    return next((param for whole, param in replaced if whole is result), result) if in_place else result


@uncompiled
def _read(param: Tensor) -> Tensor:
    """Return a tensor on the whole values of a resharded parameter. Collective."""
    shard = param.__dict__[SHARD]
    with _without_func_levels(), torch_private.outside_selective_checkpoint():
        return shard.owner.read_in_pass(shard) if _in_pass() else shard.owner.read(shard)


def _in_pass() -> bool:
    """Whether a forward or a backward is running. All ranks run those, so they need not announce what they read."""
    return forwards.depth > 0 or torch_private.in_backward()


def _without_func_levels() -> contextlib.AbstractContextManager[Any]:
    return torch_private.without_func_levels() if torch_private.in_func_transform() else contextlib.nullcontext()


def _storages_in(result: Any) -> set[int] | None:
    """Return the ids of its storages, or `None` if it holds something that may point anywhere, such as an array."""
    leaves = [result] if type(result) is Tensor else [leaf for leaf in tree_leaves(result) if leaf is not None]
    leaves = [torch.func.debug_unwrap(leaf) if type(leaf) is Tensor else leaf for leaf in leaves]
    # A function that returns nothing, as `dist.all_reduce` does, may have written with no trace.
    if leaves and all(type(leaf) is Tensor and torch_private.has_storage(leaf) for leaf in leaves):
        return {torch_private.storage_id(leaf) for leaf in leaves}
    return None


def _differentiate(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `autograd.grad` or `autograd.backward`, with the sharded inputs named by their edges in the graph.

    Disabling the dispatch instead would disable it inside backward too.
    """
    returns_gradients = func is torch.autograd.grad
    inputs = args[1] if returns_gradients else kwargs["inputs"]
    with torch_private.without_subclasses():
        edges = tuple(get_gradient_edge(x) if isinstance(x, ShardedParameter) else x for x in inputs)
    if not returns_gradients:
        return func(*args, **{**kwargs, "inputs": edges})
    gradients = func(args[0], edges, **{**kwargs, "materialize_grads": False})
    if not kwargs.get("materialize_grads"):
        return gradients
    return tuple(torch.zeros_like(x) if g is None else g for x, g in zip(inputs, gradients, strict=True))
