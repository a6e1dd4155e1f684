"""A stage 3 weight in a state dict: a `ShardedTensor` that costs nothing until its values are used."""

import contextlib
import copy
import weakref
from typing import Any

from torch import Tensor, nn

from gan_zero.zero.stage3.parameter import ShardedParameter, on_detach, shard_of
from gan_zero.zero.state_dict.contents import tensors_in
from gan_zero.zero.state_dict.stored import Stored
from gan_zero.zero.tensor import ALIASES, ShardedStorage, ShardedTensor, make_views, storage_of, strided_as

_alive: "weakref.WeakSet[DetachedWeight]" = weakref.WeakSet()


class DetachedWeight(ShardedStorage):
    """The storage of `param.detach()` while a model saves or loads. Each use of its values gathers the weight."""

    def __init__(self, param: nn.Parameter) -> None:
        self.param, self.nbytes = param, param.nbytes
        _alive.add(self)

    def describe(self) -> str:
        return "a stage 3 weight"

    def values(self) -> Tensor:
        """Return the whole weight. One rank may call this alone."""
        if self.whole is not None:
            return self.whole
        if (shard := shard_of(self.param)) is None:
            return self.param.detach()
        return shard.whole.detach() if shard.is_pinned and shard.whole is not None else shard.owner.read(shard)

    def gather(self, tensor: ShardedTensor, *, keep: bool = False) -> Tensor:
        whole = self.values().contiguous()  # A weight keeps its memory format if the user holds that memory.
        if keep:
            self.whole = whole
        return strided_as(whole, tensor)

    def local(self) -> Tensor:
        shard = shard_of(self.param)
        return self.values().reshape(-1) if shard is None or self.whole is not None else shard.owned

    def after_write(self, *, was_whole: bool) -> None:
        if (shard := shard_of(self.param)) is not None and shard.whole is not None:
            if self.whole is not None and not was_whole and not shard.whole.is_contiguous():
                shard.whole.copy_(self.whole)
            shard.mark_edited()  # Version counters don't count what happens below autograd.
        if not was_whole:
            self.whole = None

    def set_data(self, tensor: ShardedTensor, value: Tensor) -> None:
        storage = DetachedWeight(self.param)
        storage.whole = plain_values(value).detach().contiguous()
        storage.nbytes = storage.whole.nbytes
        tensor.become(ShardedTensor.contiguous_of(storage, value.shape, value))

    def dispatch(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func.is_view and func not in ALIASES:
            return make_views(func, args, kwargs, self.nbytes)
        return super().dispatch(func, args, kwargs)


def detach(param: nn.Parameter) -> ShardedTensor:
    return ShardedTensor.contiguous_of(DetachedWeight(param), param.shape, param)


def detaching_lazily() -> contextlib.AbstractContextManager[None]:
    """Return a context in which `state_dict` gathers nothing."""
    return on_detach(detach)


def keep_old_values(param: nn.Parameter) -> None:
    """Give the old values to what was detached earlier, before `param.data = values`."""
    for storage in list(_alive):
        if storage.param is param:
            storage.whole = storage.values()


def weight_behind(value: Any) -> Any:
    """Return the parameter that a detached weight stands for, or its own values if it has any, or else the value."""
    if type(storage := storage_of(value)) is not DetachedWeight:
        return value
    if storage.whole is not None:
        return value.full_tensor()
    param = storage.param
    return param if (value.shape, value.dtype) == (param.shape, param.dtype) and value.is_contiguous() else value


def is_lazy(value: Any) -> bool:
    """Return whether this is a tensor whose values are on other ranks or on disk."""
    return isinstance(value, ShardedTensor | Stored)


def plain_values(tensor: Tensor) -> Tensor:
    """Return a tensor's values, which may have to be gathered or read."""
    return tensor.full_tensor() if isinstance(tensor, ShardedTensor | Stored) else tensor


def with_values(value: Any) -> Any:
    """Return any object, or a copy of it with plain tensors on the CPU in place of the sharded and the lazy ones."""
    tensors = {id(tensor): tensor for tensor in tensors_in(value)}
    plain = {key: _on_cpu(each) for key, each in tensors.items() if is_lazy(each) or isinstance(each, ShardedParameter)}
    return copy.deepcopy(value, tensors | plain) if plain else value


def _on_cpu(tensor: Tensor) -> Tensor:
    if isinstance(tensor, ShardedParameter):
        return nn.Parameter(_on_cpu(detach(tensor)), tensor.requires_grad)
    return plain_values(tensor).detach().to("cpu", copy=True)
