"""`ShardedTensor`: a gradient, a moment or a weight that has its whole shape, though this rank holds only a part.

As in torch, a tensor is a view of a storage. The `ShardedStorage` knows where the values are, and how to gather them:

| Storage | Holds | In |
|---|---|---|
| `SlicedStorage` | This rank's run of the elements of a moment, or of whatever an optimizer computes | `sliced` |
| `PendingGradient`, `ConsumedGradient` | A gradient before and after its step | `gradients.storage` |
| `DetachedWeight` | A stage 3 weight in a state dict | `state_dict.detached` |

An operator runs on the gathered values, unless the storage knows that its own part will do. So no result can differ
from plain torch's.
"""

from typing import Any, Protocol

import torch
from torch import Tensor

from gan_zero import torch_private
from gan_zero.torch_private import tree_leaves, tree_map_only
from gan_zero.torch_private.gradients import allow_foreach_clipping
from gan_zero.uncompiled import uncompiled
from gan_zero.zero import operators

ALIASES = (torch.ops.aten.alias.default, torch.ops.aten.detach.default)
_NO_MEMORY = (
    "gan_zero's `ShardedTensor` has no memory of its own, so it can't be a parameter's data or an input of a C++ "
    "extension. Use `tensor.full_tensor()` in its place, on every rank."
)


class ShardedStorage:
    """What a `ShardedTensor` shares with its views."""

    whole: Tensor | None = None  # The gathered values, while they are kept. They are then all that counts.

    def describe(self) -> str:
        """Say what it holds, for `repr`. It sends nothing."""
        raise NotImplementedError

    def gather(self, tensor: "ShardedTensor", *, keep: bool = False) -> Tensor:
        """Return the whole values of one of its tensors. Collective.

        With `keep`, the result becomes the storage's own, because the caller may write to it at any later time.
        """
        raise NotImplementedError

    def local(self) -> Tensor:
        """Return the elements that this rank holds, as a flat tensor."""
        raise NotImplementedError

    def set_data(self, tensor: "ShardedTensor", value: Tensor) -> None:
        """Do `tensor.data = value`."""
        self.gather(tensor, keep=True).data = value.full_tensor() if isinstance(value, ShardedTensor) else value

    def untyped_storage(self, tensor: "ShardedTensor") -> torch.UntypedStorage:
        """Do `tensor.untyped_storage()`, by which savers such as safetensors tell which tensors are tied."""
        return self.gather(tensor, keep=True).untyped_storage()

    def deep_copy(self, tensor: "ShardedTensor") -> Tensor:
        return self.gather(tensor).clone()

    def after_write(self, *, was_whole: bool) -> None:
        """Take in what an operator has written to the gathered values. `was_whole` if they had been kept before."""

    def dispatch(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an operator whose first `ShardedTensor` is one of this storage's."""
        return ShardedTensor.of(self, args[0]) if func in ALIASES else run_on_wholes(func, args, kwargs)


class GradientSource(Protocol):
    """Where `p.grad` comes from, for a `ShardedTensor` that an optimizer is given as a parameter."""

    def get(self) -> Tensor | None: ...

    def set(self, gradient: Tensor | None) -> None: ...


class ShardedTensor(Tensor):
    """A tensor with its whole shape, of which this rank holds only a part.

    Use it as any tensor, and in the same way on every rank: an operator that needs the other ranks' parts gathers them.
    """

    __torch_function__ = torch_private.no_torch_function
    sharded_storage: ShardedStorage
    gradient_source: GradientSource | None = None

    @classmethod
    def of(cls, storage: ShardedStorage, like: Tensor, device: torch.device | None = None) -> "ShardedTensor":
        """Make a view of `storage` with the shape, strides and dtype of `like`, by default on the device of that."""
        made = torch_private.make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device or like.device
        )
        return _holding(made, storage)

    @classmethod
    def contiguous_of(cls, storage: ShardedStorage, shape: torch.Size, like: Tensor) -> "ShardedTensor":
        """Make a view of all of `storage`, in row-major order, with the dtype and device of `like`."""
        return _holding(torch_private.make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device), storage)

    def become(self, other: "ShardedTensor") -> None:
        """Take another's storage, shape and dtype, as assigning to `.data` does."""
        torch_private.data_property.__set__(self, other)
        self.sharded_storage = other.sharded_storage

    @uncompiled
    def full_tensor(self) -> Tensor:
        """Return the whole values as a plain tensor, which may share memory with this one. Collective."""
        return self.sharded_storage.gather(self)

    @uncompiled
    def to_local(self) -> Tensor:
        """Return the elements that this rank holds, as a flat tensor. For a gradient it is collective."""
        return self.sharded_storage.local()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedTensor(shape={tuple(self.shape)}, {self.sharded_storage.describe()})"

    @classmethod
    @uncompiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch_private.foreach_norm_operator:
            return _each_norm(**operators.by_name(func, args, kwargs or {}))
        first = args[0] if args else None
        if isinstance(first, list) and first:
            first = first[0]
        if not isinstance(first, cls):
            first = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        return first.sharded_storage.dispatch(func, args, kwargs or {})

    # Methods and properties that bypass `__torch_dispatch__`, and so need an override each.

    @property
    def data(self) -> Tensor:
        return ShardedTensor.of(self.sharded_storage, self)

    @data.setter
    @uncompiled
    def data(self, value: Tensor) -> None:
        if value is not self:  # `module.to` assigns what it did not convert.
            self.sharded_storage.set_data(self, value)

    @property
    def grad(self) -> Tensor | None:
        return None if self.gradient_source is None else self.gradient_source.get()

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if self.gradient_source is not None:
            self.gradient_source.set(value)
        elif value is not None:
            raise RuntimeError("A `ShardedTensor` can't be given a gradient. Give it to `tensor.full_tensor()`.")

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        if requires_grad and self.gradient_source is None:  # As `nn.Parameter(tensor)` would have it.
            raise RuntimeError("gan_zero's `ShardedTensor` can't be trained. Use `tensor.full_tensor()` in its place.")
        return super().requires_grad_(requires_grad)

    def share_memory_(self) -> Tensor:
        return self

    def tolist(self) -> Any:
        return self.full_tensor().tolist()

    @uncompiled
    def numpy(self, *, force: bool = False) -> Any:
        return self.sharded_storage.gather(self, keep=True).numpy(force=force)

    @uncompiled
    def data_ptr(self) -> int:
        return self.sharded_storage.gather(self, keep=True).data_ptr()

    @uncompiled
    def untyped_storage(self) -> torch.UntypedStorage:
        return self.sharded_storage.untyped_storage(self)

    @uncompiled
    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self.sharded_storage.deep_copy(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.full_tensor().__reduce_ex__(protocol)


torch_private.allow_foreach(ShardedTensor)
allow_foreach_clipping(ShardedTensor)


def _each_norm(self: list[Tensor], ord: float = 2, **options: Any) -> list[Tensor]:
    """Do `_foreach_norm` a tensor at a time, so that those which must be gathered are never all whole at once."""
    norm = torch.ops.aten.linalg_vector_norm.default
    return [
        storage.dispatch(norm, (each, ord), options) if (storage := storage_of(each)) else norm(each, ord, **options)
        for each in self
    ]


def _holding(tensor: ShardedTensor, storage: ShardedStorage) -> ShardedTensor:
    tensor.sharded_storage = storage
    torch_private.refuse_access(tensor, _NO_MEMORY)
    return tensor


def storage_of(value: Any) -> Any:
    """Return the `ShardedStorage` of a `ShardedTensor`, and `None` for anything else."""
    return value.sharded_storage if type(value) is ShardedTensor else None


def gather_all(tree: Any, device: torch.device | str | None = None) -> Any:
    """Return nested containers with a plain copy in place of each `ShardedTensor`. Collective, if there are any."""
    if not any(isinstance(leaf, ShardedTensor) for leaf in tree_leaves(tree)):
        return tree
    if type(tree) is dict:  # Torch would rebuild every container in it, and lose the attributes of some.
        return {key: gather_all(value, device) for key, value in tree.items()}
    return tree_map_only(ShardedTensor, lambda each: each.full_tensor().to(device or each.device, copy=True), tree)


def run_on_wholes(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Gather an operator's operands, and run it. Collective."""
    arguments, written = operators.by_name(func, args, kwargs), operators.written_arguments(func)
    targets = filter(None, map(storage_of, tree_leaves([arguments.get(name) for name in written])))
    were_whole = {storage: storage.whole is not None for storage in targets}
    # A view may be written to later. A collective or a custom operator may write without saying so in its schema.
    keeps_all = func.is_view or func.namespace != "aten"

    def gather(tensor: ShardedTensor) -> Tensor:
        return tensor.sharded_storage.gather(tensor, keep=keeps_all or tensor.sharded_storage in were_whole)

    whole_args, whole_kwargs = tree_map_only(ShardedTensor, gather, (args, kwargs))
    result = func(*whole_args, **whole_kwargs)
    for storage, was_whole in were_whole.items():
        storage.after_write(was_whole=was_whole or keeps_all)
    return operators.as_returned(result, arguments, written) if written else result


def make_views(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], storage_bytes: int) -> Any:
    """Run a view operator without gathering. Its results are other strides over the same storage; see `strided_as`."""
    # In inference mode, operators such as `reshape` arrive as they are. They may return a view or a copy.
    if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    tensor = args[0]
    empty = torch.empty(storage_bytes // tensor.itemsize, dtype=tensor.dtype, device="meta")
    views = func(strided_as(empty, tensor), *args[1:], **kwargs)
    return tree_map_only(Tensor, lambda view: ShardedTensor.of(tensor.sharded_storage, view, tensor.device), views)


def strided_as(whole: Tensor, tensor: Tensor) -> Tensor:
    """Return the view of a storage's contiguous, whole values that one of its tensors stands for."""
    flat = whole.view(-1).view(tensor.dtype)
    return flat.as_strided(tensor.shape, tensor.stride(), flat.storage_offset() + tensor.storage_offset())
