"""Serving a weight when it is used, for parameters whose values are not on this rank yet.

That is a sharded weight at stage 3, and one that a step is still gathering. It keeps its identity, shape, dtype and
device, so optimizers, summaries and autograd see nothing new. Its class gets the values for any operation that needs
them. Code that bypasses the class, such as TorchScript, finds a stub that raises an error when it is read.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gan_zero import torch_private
from gan_zero.uncompiled import uncompiled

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
# The operations that need only a tensor's shape, dtype and other attributes.
WITHOUT_VALUES: set[Any] = {
    *(getattr(getattr(Tensor, name), verb) for name in _PROPERTIES if hasattr(Tensor, name)
      for verb in ("__get__", "__set__", "__delete__")),
    *(getattr(Tensor, name) for name in _METHODS),
    torch.numel, torch.is_floating_point, torch.is_complex, torch_private.has_compatible_shallow_copy_type,
    torch.empty_like, torch.zeros_like, torch.ones_like, torch.full_like, torch.rand_like, torch.randn_like,
}  # fmt: skip
CONVERSIONS: set[Any] = {Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.float, Tensor.bfloat16, Tensor.half, Tensor.double}


class ServedParameter(nn.Parameter):
    """The base of the classes that a parameter has while its data is a stub."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Return a plain parameter. Loaders replace a parameter with `type(old)(values)`."""
        return nn.Parameter(*args, **kwargs)

    @classmethod
    @uncompiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        if func not in WITHOUT_VALUES:
            return cls.call_with_values(func, args, kwargs or {})
        with torch_private.without_subclasses():
            return func(*args, **kwargs or {})

    @staticmethod
    def call_with_values(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call an operation that needs the values of the parameters of this class among its arguments."""
        raise NotImplementedError


def raw_data(param: Tensor) -> Tensor:
    """Return `param.data` without serving it, and without counting it as an edit."""
    with torch_private.without_subclasses():
        return _DATA.__get__(param)


def set_data(param: Tensor, data: Tensor) -> None:
    """Assign `param.data`, unseen by its class."""
    with torch_private.without_subclasses(), torch_private.outside_func_transforms():
        _DATA.__set__(param, data)
