"""The contenders by name. Each is imported only in the processes that run it."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

# The module, the function in it, and its stage if it takes one.
_HOMES: dict[str, tuple[str, str, tuple[int, ...]]] = {
    "plain": ("pytorch", "plain", ()),
    "lightning-ddp": ("trainers", "lightning_ddp", ()),
    "zero-redundancy": ("pytorch", "zero_redundancy", ()),
    "fsdp2": ("pytorch", "fsdp2", ()),
    **{f"two-engines-{stage}": ("stock", "two_engines", (stage,)) for stage in (1, 2, 3)},
    "merged-adam": ("stock", "merged_adam", ()),
    **{f"ganzero-{stage}": ("ours", "direct", (stage,)) for stage in range(4)},
    "ganzero-3-roomy": ("ours", "roomy", ()),
    **{f"strategy-{stage}": ("trainers", "strategy", (stage,)) for stage in range(4)},
    **{f"module-{stage}": ("trainers", "scheduled", (stage,)) for stage in range(4)},
}
NAMES = list(_HOMES)
DEFAULT = [name for name in NAMES if name not in ("strategy-3", "module-0", "module-1", "module-3")]


def is_ours(name: str) -> bool:
    return name.startswith(("ganzero-", "strategy-", "module-"))


def load(name: str) -> Callable[[Any], Any]:
    module, function, stage = _HOMES[name]
    train = getattr(importlib.import_module(f"zero.contenders.{module}"), function)
    return functools.partial(train, stage=stage[0]) if stage else train
