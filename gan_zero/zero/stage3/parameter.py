"""Stage 3: what a parameter is while only its partition is here.

It keeps its identity, shape, dtype and device, so optimizers, summaries and autograd see nothing new. Its data is one
NaN, repeated. Its class is `ShardedParameter`, which gathers the values for any operation that needs them: no read
outside the module's forward can see that NaN, and no edit is lost.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from gan_zero import torch_private
from gan_zero.torch_private import tree_leaves, tree_map_only
from gan_zero.uncompiled import uncompiled
from gan_zero.zero.stage3.saved_tensors import SavingByReference
from gan_zero.zero.stage3.shard import SHARD, Shard

_DATA: Any = torch_private.data_property

_PROPERTIES = (
    "shape", "dtype", "device", "layout", "ndim", "itemsize", "nbytes", "requires_grad", "grad", "grad_fn",
    "grad_dtype", "is_leaf", "retains_grad", "output_nr", *torch_private.PROPERTIES_WITHOUT_VALUES,
    "is_cpu", "is_cuda", "is_meta", "is_mps", "is_xpu", "is_xla", "is_sparse",
    "is_sparse_csr", "is_mkldnn", "is_quantized", "is_nested",
)  # fmt: skip
_METHODS = (
    "size", "dim", "ndimension", "numel", "nelement", "element_size", "is_floating_point", "is_complex", "get_device",
    "is_inference", "requires_grad_", "retain_grad", "register_hook", "register_post_accumulate_grad_hook", "new_empty",
    "new_zeros", "new_ones", "new_full", "new_tensor", "__len__", "__hash__", "__dir__",
)  # fmt: skip
WITHOUT_VALUES: set[Any] = {
    *(getattr(getattr(Tensor, name), verb) for name in _PROPERTIES if hasattr(Tensor, name)
      for verb in ("__get__", "__set__", "__delete__")),
    *(getattr(Tensor, name) for name in _METHODS),
    torch.numel, torch.is_floating_point, torch.is_complex, torch_private.has_compatible_shallow_copy_type,
    torch.empty_like, torch.zeros_like, torch.ones_like, torch.full_like, torch.rand_like, torch.randn_like,
}  # fmt: skip
CONVERSIONS: set[Any] = {Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.float, Tensor.bfloat16, Tensor.half, Tensor.double}


_detach_hooks: list[Callable[[nn.Parameter], Tensor]] = []
_assignment_hooks: list[Callable[[nn.Parameter], None]] = []


@contextlib.contextmanager
def on_detach(hook: Callable[[nn.Parameter], Tensor]) -> Iterator[None]:
    """A context in which `param.detach()` of a resharded parameter returns `hook(param)`, and gathers nothing."""
    _detach_hooks.append(hook)
    try:
        yield
    finally:
        _detach_hooks.pop()


@contextlib.contextmanager
def before_assignment(hook: Callable[[nn.Parameter], None]) -> Iterator[None]:
    """A context in which `param.data = values` first calls `hook(param)`, while the old values can still be read."""
    _assignment_hooks.append(hook)
    try:
        yield
    finally:
        _assignment_hooks.pop()


def _assign(param: nn.Parameter, values: Tensor) -> None:
    """Serve `param.data = values`."""
    if values is not param:  # `module.to` assigns what it did not convert.
        values = values.detach()
        for hook in _assignment_hooks:
            hook(param)
        param.__dict__[SHARD].owner.replace(param.__dict__[SHARD], values)


def shard_of(param: Tensor) -> Shard | None:
    return param.__dict__.get(SHARD)


def set_data(param: Tensor, data: Tensor) -> None:
    with torch_private.without_subclasses(), torch_private.outside_func_transforms():
        _DATA.__set__(param, data)


def set_values(param: Tensor, cls: type[nn.Parameter], data: Tensor) -> None:
    """Change its class and its data together. This runs around every forward."""
    param.__class__ = BoundParameter
    if torch_private.in_func_transform():
        set_data(param, data)
    else:
        _DATA.__set__(param, data)
    param.__class__ = cls


def raw_data(param: Tensor) -> Tensor:
    with torch_private.without_subclasses():
        return _DATA.__get__(param)


class _Lend(torch.autograd.Function):
    """The gathered values in the parameter's place: gradients pass through to it."""

    @staticmethod
    def forward(ctx: Any, param: Tensor, whole: Tensor) -> Tensor:
        return whole.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _Partitioned(nn.Parameter):
    """`ds_tensor` and `ds_numel` are how tools that know DeepSpeed size a stage 3 parameter."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Loaders replace a parameter with `type(old)(values)`, which has no shard."""
        return nn.Parameter(*args, **kwargs)

    @property
    def ds_tensor(self) -> Tensor:
        return self.__dict__[SHARD].partition.tensor

    @property
    def ds_numel(self) -> int:
        return self.numel()

    def set_(self, source: Tensor) -> Tensor:  # type: ignore[override]
        """Parametrizations call this, and torch does not dispatch it."""
        self.data = source
        return self


class ShardedParameter(_Partitioned):
    @classmethod
    @uncompiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.autograd.grad or func is torch.autograd.backward:
            return _differentiate(func, args, kwargs)
        with torch_private.without_subclasses():
            if func in WITHOUT_VALUES:
                return func(*args, **kwargs)
            if func in CONVERSIONS and isinstance(args[0], cls):
                sample = args[0].new_empty(0)
                if "memory_format" not in kwargs and func(sample, *args[1:], **kwargs) is sample:
                    return args[0]
            lent: list[tuple[Tensor, Tensor]] = []
            passing: list[Shard] = []  # Lent for this operation of a forward, and for no longer unless it must be.
            in_forward = _in_pass()

            def lend(param: Tensor) -> Tensor:
                shard = param.__dict__[SHARD]
                if in_forward and not shard.owner.is_lent(shard):
                    passing.append(shard)
                # To `torch.func` the stand-in is then a captured tensor, as the parameter would be.
                with _without_func_levels():
                    whole = shard.owner.lend_to_forward(shard) if in_forward else shard.owner.lend(shard)
                    lent.append((_Lend.apply(param, whole) if param.requires_grad else whole, param))
                return lent[-1][0]

            args, kwargs = tree_map_only(cls, lend, (args, kwargs))
            if not lent:  # Hidden in a container that pytrees don't open.
                raise RuntimeError(f"Call {func} on a sharded weight inside `with gan_zero.gathered(module):`.")
        # Hooks that are open already are ours, or else checkpointing's, which must see the same tensors both times.
        saves = passing and torch_private.top_saved_tensors_hooks() is None
        with SavingByReference(passing[0].owner) if saves else contextlib.nullcontext():
            result = func(*args, **kwargs)
        if passing and (storages := _storages_in(result)) is not None:
            for shard in passing:
                if shard.whole is not None and shard.whole.untyped_storage().data_ptr() not in storages:
                    shard.owner.cancel_loan(shard)
        name = getattr(func, "__name__", "")
        in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        return next((param for alias, param in lent if alias is result), result) if in_place else result

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        if id(self) not in memo:
            memo[id(self)] = self.__dict__[SHARD].owner.copy(self)
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter, (_borrow(self), self.requires_grad)

    @uncompiled
    def detach(self) -> Tensor:
        return _detach_hooks[-1](self) if _detach_hooks else super().detach()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Sharded parameter of shape {tuple(self.shape)}; see its values inside `gan_zero.gathered(module)`"

    @property
    @uncompiled
    def data(self) -> Tensor:
        whole = _borrow(self)
        self.__dict__[SHARD].edited = True
        return whole.data

    @data.setter
    @uncompiled
    def data(self, value: Tensor) -> None:
        _assign(self, value)


class BoundParameter(_Partitioned):
    """A sharded parameter that is whole for now. It costs nothing, but notices `.data`, whose edits leave no trace."""

    @property
    @uncompiled
    def data(self) -> Tensor:
        # One rank may compile again while the others do not, and they must not differ in what they think edited.
        self.__dict__[SHARD].edited |= not torch_private.is_called_by_compiler()
        return raw_data(self)

    @data.setter
    @uncompiled
    def data(self, value: Tensor) -> None:
        _assign(self, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        if id(self) not in memo:
            memo[id(self)] = nn.Parameter(self.detach().clone(), self.requires_grad)
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter, (self.detach(), self.requires_grad)


@uncompiled
def _borrow(param: Tensor) -> Tensor:
    shard = param.__dict__[SHARD]
    with _without_func_levels():
        return shard.owner.lend_to_forward(shard) if _in_pass() else shard.owner.lend(shard)


def _in_pass() -> bool:
    """All ranks run the same forwards and backwards, so they need not announce what they read there."""
    return torch_private.in_backward() or torch_private.in_forward()


def _without_func_levels() -> contextlib.AbstractContextManager[Any]:
    return torch_private.without_func_levels() if torch_private.in_func_transform() else contextlib.nullcontext()


def _storages_in(result: Any) -> set[int] | None:
    """Their addresses, or `None` if the result holds something that may point anywhere, such as an array."""
    leaves = [result] if type(result) is Tensor else [leaf for leaf in tree_leaves(result) if leaf is not None]
    leaves = [torch.func.debug_unwrap(leaf) if type(leaf) is Tensor else leaf for leaf in leaves]
    # A function that returns nothing, as `dist.all_reduce` does, may have written with no trace.
    if leaves and all(type(leaf) is Tensor and torch_private.has_storage(leaf) for leaf in leaves):
        return {leaf.untyped_storage().data_ptr() for leaf in leaves}
    return None


def _differentiate(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Name the parameters by their edges in the graph. Disabling the dispatch would disable it inside backward too."""
    probing = func is torch.autograd.grad
    inputs = args[1] if probing else kwargs["inputs"]
    with torch_private.without_subclasses():
        edges = tuple(get_gradient_edge(x) if isinstance(x, ShardedParameter) else x for x in inputs)
    if not probing:
        return func(*args, **{**kwargs, "inputs": edges})
    gradients = func(args[0], edges, **{**kwargs, "materialize_grads": False})
    if not kwargs.get("materialize_grads"):
        return gradients
    return tuple(torch.zeros_like(x) if g is None else g for x, g in zip(inputs, gradients, strict=True))
