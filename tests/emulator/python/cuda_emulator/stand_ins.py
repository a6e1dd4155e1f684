"""Arithmetic for operators whose CPU kernel is missing or takes other types: batch norm, and its synchronized form."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cuda_emulator.host import map_leaves


def _widen(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in (torch.half, torch.bfloat16) else value


def _other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _per_channel(values: Tensor | None, x: Tensor, default: float = 1.0) -> Tensor | float:
    return default if values is None else values.view(-1, *[1] * (x.ndim - 2))


def native_batch_norm_backward(*args: Any) -> tuple[Tensor, ...]:
    """CUDA saves float32 statistics for 16-bit inputs, a mixture that the CPU kernel refuses."""
    return torch.ops.aten.native_batch_norm_backward(*map_leaves(_widen, args))


def batch_norm_stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_widen(x), _other_dims(x), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    x: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = _widen(counts).sum()
    shares = _widen(counts)[:, None] / total
    mean = (shares * means).sum(0)
    variance = (shares * (invstds**-2 - eps + (means - mean).square())).sum(0)
    for running, value in ((running_mean, mean), (running_var, variance * total / (total - 1))):
        if running is not None:
            running.lerp_(value.to(running.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    normalized = (x - _per_channel(mean, x)) * _per_channel(invstd, x)
    return normalized * _per_channel(weight, x) + _per_channel(bias, x, default=0.0)


def batch_norm_backward_reduce(
    grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, *unused: Any
) -> tuple[Tensor, ...]:
    sum_dy = _widen(grad).sum(_other_dims(x))
    sum_dy_xmu = (grad * (x - _per_channel(mean, x))).sum(_other_dims(x))
    return sum_dy, sum_dy_xmu, sum_dy_xmu * invstd, sum_dy


def batch_norm_backward_elemt(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    projection = (x - _per_channel(mean, x)) * _per_channel(invstd.square() * sum_dy_xmu / total, x)
    return (grad - _per_channel(sum_dy / total, x) - projection) * _per_channel(invstd, x) * _per_channel(weight, x)


STAND_INS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        native_batch_norm_backward,
        batch_norm_stats,
        batch_norm_gather_stats_with_counts,
        batch_norm_elemt,
        batch_norm_backward_reduce,
        batch_norm_backward_elemt,
    )
}
