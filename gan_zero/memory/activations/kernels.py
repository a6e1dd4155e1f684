"""Having fake tensors take the memory that a GPU's kernels would.

Torch runs no backward on fake CUDA tensors unless the machine has a GPU. So without one they are CPU tensors, and the
operators whose memory differs most get CUDA's rules.
"""

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gan_zero.patching import patched
from gan_zero.torch_private import tree_map_only
from gan_zero.torch_private.fake_tensors import added_kernels
from gan_zero.zero.layout import widened

_aten = torch.ops.aten
# Those with a large result, of the operators that autocast runs in fp32 on CUDA but not on the CPU.
IN_FP32 = (
    *(_aten.layer_norm.default, _aten.group_norm.default, _aten.softmax.int, _aten.log_softmax.int),
    *(_aten.exp.default, _aten.log.default, _aten.rsqrt.default, _aten.reciprocal.default, _aten.softplus.default),
    *(_aten.pow.Tensor_Scalar, _aten.cumsum.default, _aten.sum.dim_IntList, _aten.linalg_vector_norm.default),
    *(_aten.upsample_nearest1d.default, _aten.upsample_nearest2d.default, _aten.upsample_nearest3d.default),
    *(_aten.upsample_linear1d.default, _aten.upsample_bilinear2d.default, _aten.upsample_bicubic2d.default),
)


@contextlib.contextmanager
def gpu_kernels(device: torch.device) -> Iterator[None]:
    """A context in which fake tensors on this device behave as on a GPU."""
    with contextlib.ExitStack() as stack:
        if device.type == "cpu":
            fused: dict[Any, Any] = {
                _aten.dropout.default: _dropout,
                _aten.scaled_dot_product_attention.default: _attention,
            }
            stack.enter_context(added_kernels("AutogradCPU", fused))
            stack.enter_context(added_kernels("AutocastCPU", {op: functools.partial(_in_fp32, op) for op in IN_FP32}))
        elif importlib.util.find_spec("triton"):  # Its kernels allocate nothing, and must not get fake pointers.
            launcher = importlib.import_module("triton.runtime").KernelInterface
            stack.enter_context(patched(launcher, __getitem__=lambda *_: lambda *args, **kwargs: None))
        yield


def _in_fp32(operator: Any, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast("cpu", enabled=False):
        return operator(*tree_map_only(Tensor, lambda tensor: tensor.to(widened(tensor.dtype)), args), **kwargs)


def _dropout(tensor: Tensor, p: float, train: bool) -> Tensor:
    """Save a mask of one byte for each element, where the CPU saves a float."""
    return torch.native_dropout(tensor, p, train)[0] if train and p else tensor


def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Any = None, p: float = 0, *rest: Any, **kw: Any) -> Any:
    """Leave out the dropout, with which only the CPU gives up its fused kernel."""
    p = 0 if torch.backends.cuda.flash_sdp_enabled() else p
    return _aten.scaled_dot_product_attention.default.decompose(query, key, value, mask, p, *rest, **kw)
