"""The contenders by name. Each is imported only in the processes that run it."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

# FSDP2's groupings: how many layers it gathers at a time. With None, a whole network stays gathered until its backward.
GROUPINGS = {"fsdp2": 1, **{f"fsdp2-by-{layers}": layers for layers in (2, 4, 8)}, "fsdp2-whole": None}
# A loop with a `GradScaler` of its own and torch's clipping: whether its Adam is fused.
SCALERS = {"scaler": True, "scaler-unfused": False}

# The module, the function in it, and its options.
_HOMES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "plain": ("pytorch", "plain", {}),
    "lightning-ddp": ("trainers", "lightning_ddp", {}),
    "zero-redundancy": ("pytorch", "zero_redundancy", {}),
    **{name: ("fsdp2", "train", {"layers": layers}) for name, layers in GROUPINGS.items()},
    **{f"{name}-hybrid": ("fsdp2", "train", {"layers": layers, "hybrid": True}) for name, layers in GROUPINGS.items()},
    **{f"two-engines-{stage}": ("stock", "two_engines", {"stage": stage}) for stage in (1, 2, 3)},
    "merged-adam": ("stock", "merged_adam", {}),
    **{f"ganzero-{stage}": ("ours", "direct", {"stage": stage}) for stage in range(4)},
    "ganzero-3-keep-whole": ("ours", "direct", {"stage": 3, "keep_whole": ["discriminator"]}),
    "ganzero-3-roomy": ("ours", "roomy", {}),
    **{f"ganzero-{stage}-hybrid": ("ours", "hybrid", {"stage": stage}) for stage in (1, 2, 3)},
    **{f"plain-{form}": ("scaled", "plain", {"fused": fused}) for form, fused in SCALERS.items()},
    **{
        f"ganzero-{stage}-{form}": ("scaled", "ours", {"stage": stage, "fused": fused})
        for stage in range(3)
        for form, fused in SCALERS.items()
    },
    **{f"strategy-{stage}": ("trainers", "strategy", {"stage": stage}) for stage in range(4)},
    **{f"module-{stage}": ("trainers", "scheduled", {"stage": stage}) for stage in range(4)},
}
NAMES = list(_HOMES)
_ON_REQUEST = (*SCALERS, "-hybrid", "-roomy", "strategy-3", "module-0", "module-1", "module-3")
DEFAULT = [name for name in NAMES if not name.endswith(_ON_REQUEST)]


def is_ours(name: str) -> bool:
    return name.startswith(("ganzero-", "strategy-", "module-"))


def load(name: str) -> Callable[[Any], Any]:
    module, function, options = _HOMES[name]
    return functools.partial(getattr(importlib.import_module(f"zero.contenders.{module}"), function), **options)
