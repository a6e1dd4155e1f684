"""Which of torch's operators give, on a slice of a tensor, that slice of their result on the whole."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from gan_zero.torch_private import schema_of

aten = torch.ops.aten

# Torch does not tag these as pointwise.
_ALSO_ELEMENTWISE = {
    "_to_copy", "clone", "copy", "fill", "zero", "masked_fill", "floor_divide", "empty_like", "zeros_like", "ones_like",
    "full_like", "_fused_adagrad", "_fused_adam", "_fused_adamw", "_fused_sgd",
}  # fmt: skip
_POINTWISE_IN_NAME_ONLY = (torch.Tag.data_dependent_output, torch.Tag.nondeterministic_seeded)
# They take only a dtype and a device from their tensor.
FACTORIES = {aten.new_empty.default, aten.new_full.default, aten.new_ones.default, aten.new_zeros.default}
# They take only a shape from it, but each element depends on its place in the random stream.
DRAWS = {aten.rand_like.default, aten.randn_like.default, aten.randint_like.default, aten.randint_like.low_dtype}


@functools.cache
def is_elementwise(operator: Any) -> bool:
    """Return whether each element of the operator's result depends only on the same element of its operands."""
    name = operator.overloadpacket.__name__.removesuffix("_")
    if name in _ALSO_ELEMENTWISE or _is_pointwise(operator):
        return True
    if not name.startswith("_foreach_"):
        return _is_pointwise(getattr(getattr(aten, name, None), operator.__name__.partition(".")[2], None))
    name = name.removeprefix("_foreach_")
    single = getattr(aten, name, None)
    if name == "max" or single is None:  # Only the `max` of two tensors is pointwise.
        return False
    return name in _ALSO_ELEMENTWISE or any(_is_pointwise(getattr(single, each)) for each in single.overloads())


def by_name(operator: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of a call by the names in the operator's schema."""
    names = (argument.name for argument in schema_of(operator).arguments)
    return dict(zip(names, args, strict=False), **kwargs)


@functools.cache
def written_arguments(operator: Any) -> tuple[str, ...]:
    """Return the names of the arguments that it writes, but for a fused optimizer's step counts, which are whole."""
    aliased = ((each.name, each.alias_info) for each in schema_of(operator).arguments if each.alias_info)
    return tuple(name for name, alias in aliased if alias.is_write and name != "state_steps")


def as_returned(result: Any, arguments: Mapping[str, Any], written: tuple[str, ...]) -> Any:
    """Return the caller's own operands in place of those that an operator has written and returned."""
    if isinstance(result, torch.Tensor):
        return arguments[written[0]]
    return result and tuple(arguments[name] for name in written)


def _is_pointwise(operator: Any) -> bool:
    tags = set(getattr(operator, "tags", ()))
    return torch.Tag.pointwise in tags and tags.isdisjoint(_POINTWISE_IN_NAME_ONLY)
