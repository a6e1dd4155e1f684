"""Fake tensors, which have a shape and a device but no memory, and kernels that last for one block."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from gan_zero.torch_private import find, has_storage, storage_id

_FakeTensorMode: Any = find("_subclasses.fake_tensor.FakeTensorMode")
NEEDS_VALUES = (
    find("_subclasses.fake_tensor.DataDependentOutputException"),
    find("_subclasses.fake_tensor.DynamicOutputShapeException"),
)
_READ_SCALAR, _DEVICE = find("ops.aten._local_scalar_dense.default"), find("ops.prim.device.default")
cast = find("ops.aten._to_copy.default")
FUSED_RNNS = (find("ops.aten.mkldnn_rnn_layer.default"), find("ops.aten._cudnn_rnn.default"))
_FakeTensor = find("_subclasses.fake_tensor.FakeTensor")
_swap_values = find("_C._swap_tensor_impl")
_scoped_library = find("library._scoped_library")
_has_kernel = find("_C._dispatch_has_kernel_for_dispatch_key")


class FakeMode(_FakeTensorMode):
    """Torch's mode for fake tensors, which calls `after` with the result of each operator that a program runs.

    It remembers the results' layouts. Torch's own cache also serves symbolic shapes, and takes thrice as long.
    """

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self._is_inside = False
        self._layouts: dict[Any, tuple[Any, ...]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled in this mode, so no operator need pay for turning that off.

    def after(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        raise NotImplementedError

    def made_up_float(self) -> float:
        """Return what `item` gives for a floating-point tensor."""
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE and not self.in_kernel_invocation:
            return args[0].fake_device
        kwargs = kwargs or {}
        if self._is_inside or func.namespace == "prim":  # Torch runs some operators as several others.
            return super().__torch_dispatch__(func, types, args, kwargs)
        self._is_inside = True
        try:
            result = self._run(func, types, args, kwargs)
        except NEEDS_VALUES:
            if func is not _READ_SCALAR or not args[0].is_floating_point():
                raise
            return self.made_up_float()
        finally:
            self._is_inside = False
        self.after(func, args, kwargs, result)
        return result

    def _run(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        key = func, _describe(args), *kwargs, _describe(kwargs.values()), torch.get_default_dtype()
        if (layout := self._layouts.get(key)) is not None:
            is_view, offset, shape, stride, dtype, device = layout
            meta = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
            return _FakeTensor(
                self, meta.set_(args[0].untyped_storage(), offset, shape, stride) if is_view else meta, device
            )
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func.namespace == "aten" and not func._schema.is_mutable and _is_plain(result):
            is_view = bool(args) and isinstance(args[0], Tensor) and storage_id(result) == storage_id(args[0])
            self._layouts[key] = (
                is_view,
                result.storage_offset(),
                result.shape,
                result.stride(),
                result.dtype,
                result.device,
            )
        return result


def _is_plain(value: Any) -> bool:
    """Whether it is a fake tensor about which there is nothing to know but its layout."""
    return type(value) is _FakeTensor and value.constant is None and not value.is_complex() and has_storage(value)


def _describe(values: Iterable[Any]) -> tuple[Any, ...]:
    """Return what decides the layout of an operator's result. With any unusual tensor, it equals nothing else."""
    found: list[Any] = []
    for value in values:
        if not isinstance(value, Tensor):
            found.append(_describe(value) if isinstance(value, list | tuple) else (type(value), value))
        elif _is_plain(value):
            found.append((value.shape, value.stride(), value.storage_offset(), value.dtype, value.fake_device))  # type: ignore[attr-defined]
        else:
            found.append(object())
    return tuple(found)


def make_fake(tensor: Tensor, mode: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Turn a parameter or a buffer into a fake one, in place, so that its optimizer still has it."""
    fake = _FakeTensor(mode, torch.empty_like(tensor, device="meta", dtype=dtype), device)
    vars(fake).update(vars(tensor), _is_param=isinstance(tensor, torch.nn.Parameter))
    fake.requires_grad_(tensor.requires_grad)
    # `swap_tensors` refuses a tensor that anything refers to, as an RNN does, or the graph of `weight_norm`'s weight.
    tensor.__class__, fake.__class__ = type(fake), type(tensor)
    tensor.__dict__, fake.__dict__ = vars(fake), vars(tensor)
    _swap_values(tensor, fake)


@contextlib.contextmanager
def added_kernels(key: str, kernels: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Give operators these kernels for a dispatch key, unless they have their own."""
    with _scoped_library("aten", "IMPL") as library:
        for operator, kernel in kernels.items():
            if not _has_kernel(operator.name(), key):
                library.impl(operator, kernel, key)
        yield
