"""The operators that torch's clipping and its `GradScaler` apply to lists of gradients."""

import importlib

from gan_zero.torch_private import find

_aten = find("ops.aten")
unscale_operator = find("_amp_foreach_non_finite_check_and_unscale_.default", root=_aten)
foreach_scalings = tuple(
    find(f"_foreach_{name}_.{factor}", root=_aten) for name in ("mul", "div") for factor in ("Tensor", "Scalar")
)
# Has torch's clipping pass a subclass of `Tensor` to those operators, and not call one for each tensor.
allow_foreach_clipping = find(
    "_foreach_supported_types", root=importlib.import_module("torch.utils._foreach_utils")
).append
