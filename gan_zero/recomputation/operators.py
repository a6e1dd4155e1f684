"""What recording and replaying must know about torch's operators."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gan_zero.torch_private import schema_of
from gan_zero.torch_private.recording import is_plain_operator, math_attention

# Batch norm and cuDNN's RNNs write these arguments, though their schemas don't say so.
_WRITTEN_IN_SECRET = ("running_mean", "running_var", "dropout_state")


@dataclasses.dataclass(frozen=True)
class Traits:
    """What an operator does besides computing its result."""

    names: tuple[str, ...]  # Of its arguments.
    written: tuple[str, ...]
    is_foreign: bool  # It is another library's, and may draw without saying so.
    is_random: bool
    is_view: bool
    is_collective: bool  # It works in place, and perhaps later.
    is_blank: bool  # It allocates a tensor for others to fill.
    is_fused_attention: bool

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return a call's arguments by name. Those at their defaults may be missing."""
        return dict(zip(self.names, args, strict=False)) | kwargs

    def written_in(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """Return the tensors that a call edits."""
        return tensors_in(list(map(self.by_name(args, kwargs).get, self.written))) if self.written else []

    def may_draw(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether a call may use a random generator."""
        if self.is_fused_attention:
            return bool(self.by_name(args, kwargs).get("dropout_p"))
        return self.is_random or self.is_foreign


@functools.cache
def traits_of(operator: Any) -> Traits:
    """Return the traits of an operator, from its schema."""
    if not is_plain_operator(operator):
        raise RuntimeError(f"`recompute` can't replay `{operator}`. Leave the module that calls it out of `recompute`.")
    schema = schema_of(operator)
    namespace, _, name = schema.name.partition("::")
    names = tuple(argument.name for argument in schema.arguments)
    declared = [each.name for each in schema.arguments if each.alias_info is not None and each.alias_info.is_write]
    is_collective = namespace == "c10d"
    return Traits(
        names=names,
        written=names if is_collective else (*declared, *(each for each in _WRITTEN_IN_SECRET if each in names)),
        is_foreign=namespace not in ("aten", "prim", "c10d"),
        is_random=torch.Tag.nondeterministic_seeded in operator.tags,
        is_view=operator.is_view,
        is_collective=is_collective,
        is_blank=namespace == "aten" and name.removeprefix("new_").startswith(("empty", "zeros")),
        is_fused_attention=name.startswith("_scaled_dot_product_") and "math" not in name,
    )


def map_leaves(kind: Any, change: Callable[[Any], Any], tree: Any) -> Any:
    """Return nested lists, tuples and dicts with `change(leaf)` in place of each leaf of this type."""
    if isinstance(tree, kind):
        return change(tree)
    if type(tree) is tuple or type(tree) is list:
        return type(tree)([map_leaves(kind, change, each) for each in tree])
    if type(tree) is dict:
        return {key: map_leaves(kind, change, each) for key, each in tree.items()}
    return tree


def tensors_in(tree: Any) -> list[Tensor]:
    """Return the tensors in nested lists, tuples and dicts."""
    found: list[Tensor] = []
    map_leaves(Tensor, found.append, tuple(tree) if isinstance(tree, tuple) else tree)
    return found


def default_generator(device: torch.device) -> torch.Generator | None:
    """Return the generator from which a device draws, or `None` if it has none, as for fake tensors without a GPU."""
    if device.type == "cpu":
        return torch.default_generator
    module = getattr(torch, device.type, None)
    generators = getattr(module, "default_generators", ())
    return generators[module.current_device() if device.index is None else device.index] if generators else None


def unfused_attention(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], strides: tuple[int, ...]) -> Tensor:
    """Return the result of a fused attention operator, with these strides, from operators that have all derivatives."""
    given = traits_of(operator).by_name(args, kwargs)
    if given.get("dropout_p"):
        raise RuntimeError(
            "A gradient penalty needs the second derivative of attention, which torch's fused kernels lack, and no "
            "other kernel drops the same elements. Set the attention's dropout to 0, or run the network inside "
            "`torch.nn.attention.sdpa_kernel(SDPBackend.MATH)`."
        )
    query, key, mask = given["query"], given["key"], given.get("attn_mask", given.get("attn_bias"))
    options = {"scale": given.get("scale"), "enable_gqa": query.size(-3) != key.size(-3)}
    result, _ = math_attention(query, key, given["value"], mask, 0.0, given.get("is_causal", False), **options)
    # The views that follow were chosen for the fused kernel's layout.
    return result if result.stride() == strides else result.new_empty_strided(result.shape, strides).copy_(result)
