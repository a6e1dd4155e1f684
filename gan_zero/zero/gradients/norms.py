"""The ways to spell a gradient's Euclidean norm, which still work after the step has freed its values.

An operator that keeps the norm, such as `flatten`, `float` or `cat`, gives another tensor of which only that is known.
"""

from typing import Any

import torch
from torch import Tensor

from gan_zero import torch_private
from gan_zero.torch_private import tree_map_only
from gan_zero.zero.tensor import ALIASES, ShardedStorage, ShardedTensor, storage_of

aten = torch.ops.aten
_KEEPING_ELEMENTS = (*ALIASES, aten.view.default, aten.clone.default, aten.cat.default, torch_private.to_copy)


class KnownByNorm(ShardedStorage):
    """A storage of which only the norm is left, or else the sum if it holds the squares of a gradient."""

    name: str
    is_squared = False

    def known_norm(self) -> Tensor | None:
        """Return the norm of the gradient, if it is known."""
        raise NotImplementedError


class _Derived(KnownByNorm):
    """The result of an operator on consumed gradients."""

    def __init__(self, name: str, norm: Tensor, *, is_squared: bool) -> None:
        self.name, self._norm, self.is_squared = name, norm, is_squared

    def known_norm(self) -> Tensor:
        return self._norm

    def describe(self) -> str:
        return f"computed from the gradient of {self.name}, consumed by step"

    def gather(self, tensor: ShardedTensor, *, keep: bool = False) -> Tensor:
        raise consumed_error(self.name)

    def local(self) -> Tensor:
        raise consumed_error(self.name)

    def dispatch(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (result := from_norms(func, args, kwargs)) is None:
            raise consumed_error(self.name)
        return result


def consumed_error(name: str) -> RuntimeError:
    return RuntimeError(
        f"The gradient of {name} was consumed by its optimizer's last step, which keeps at most its Euclidean norm. "
        "Read or clip a player's gradients between backward and step, or call `optimizer.zero_grad()` right after "
        "each step."
    )


def norm_order(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> float | None:
    """Return the order of the norm, if the operator takes one over all elements."""
    if func is not aten.linalg_vector_norm.default or len(args) > 3 or kwargs.keys() - {"dtype"}:
        return None
    if len(args) == 3 and args[2] is not None and len(args[2]) != args[0].ndim:
        return None
    return order if (order := float((*args, 2)[1])) > 0 else None


def from_norms(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the result of an operator on tensors that are known by their norms, or `None` if those don't tell it."""
    if not args:
        return None
    # In inference mode, operators such as `reshape` arrive as they are.
    if torch.is_inference_mode_enabled() and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    tensors = args[0] if func is aten.cat.default else args[:1]
    storages = [storage_of(tensor) for tensor in tensors]
    norms = [storage.known_norm() if isinstance(storage, KnownByNorm) else None for storage in storages]
    if len(known := [each for each in norms if each is not None]) < len(norms):
        return None
    if len({storage.is_squared for storage in storages}) > 1:
        return None
    tensor, storage = tensors[0], storages[0]
    norm = known[0] if len(known) == 1 else torch.stack(known).norm()
    dtype = kwargs.get("dtype") or tensor.dtype.to_real()
    if not storage.is_squared and norm_order(func, args, kwargs) == 2:
        return norm.to(tensor.device, dtype, copy=True)
    if storage.is_squared and func in (aten.sum.default, aten.mean.default):
        return (norm.square() / (tensor.numel() if func is aten.mean.default else 1)).to(tensor.device, dtype)
    squares = not storage.is_squared and not tensor.is_complex() and _is_square(func, args)
    if not squares and func not in (*_KEEPING_ELEMENTS, aten.abs.default):
        return None
    device = kwargs.get("device") or tensor.device
    options = {name: value for name, value in kwargs.items() if name in ("dtype", "memory_format")}
    like = func(*tree_map_only(ShardedTensor, _on_meta, args), **options)
    if not like.is_floating_point():
        return None
    return ShardedTensor.of(_Derived(storage.name, norm, is_squared=storage.is_squared or squares), like, device)


def _is_square(func: Any, args: tuple[Any, ...]) -> bool:
    return (func is aten.pow.Tensor_Scalar and args[1] == 2) or (func is aten.mul.Tensor and _is_same(*args))


def _is_same(first: Tensor, second: Any) -> bool:
    return storage_of(first) is storage_of(second) and first.shape == second.shape


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
