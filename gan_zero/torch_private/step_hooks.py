"""The wrapper that torch puts around an optimizer's `step`, to run the hooks and to open a profiler's range."""

from collections.abc import Callable
from typing import Any

from gan_zero.torch_private import find

_WRAPPER = find("optim.Optimizer.profile_hook_step", "func")(lambda: None).__code__


def without_hooks(step: Any) -> Callable[..., Any] | None:
    """Return the function inside that wrapper, or `None` if `step` is anything but one such wrapper."""
    if getattr(step, "__code__", None) is not _WRAPPER or getattr(step.__wrapped__, "hooked", False):
        return None
    return step.__wrapped__
