"""The public names, each imported when it is first asked for: torch, DeepSpeed and Lightning take seconds to load."""

import importlib
import importlib.util
from typing import Any

_ON_LIGHTNING = ("EMA", "FabricStrategy", "GANZeroModule", "GANZeroStrategy")
_MODULES = {
    "Accelerator": "gan_zero.frameworks.accelerate.accelerator",
    "CheckpointError": "gan_zero.checkpoint",
    "CollectiveError": "gan_zero.comm.errors",
    "GANZero": "gan_zero.core",
    "Schedule": "gan_zero.schedule",
    "ScheduleError": "gan_zero.schedule",
    "ShardedTensor": "gan_zero.zero.tensor",
    "barrier": "gan_zero.zero.full_weights",
    "export_adapter": "gan_zero.zero.state_dict.adapters",
    "free_devices": "gan_zero.comm.free_devices",
    "full_state_dict": "gan_zero.zero.full_weights",
    "gathered": "gan_zero.zero.full_weights",
    "load_metadata": "gan_zero.checkpoint",
    "load_weights": "gan_zero.checkpoint",
    "memory_report": "gan_zero.memory.report",
    "recompute": "gan_zero.recomputation.modules",
    "skip_on_error": "gan_zero.zero.skip_on_error",
    "time_report": "gan_zero.timing.report",
}
# A name whose optional package is missing is not listed, so that `import *` works without that package.
_UNAVAILABLE = {
    name: extra for name, extra in {"Accelerator": "accelerate"}.items() if not importlib.util.find_spec(extra)
}
NAMES = sorted({*_ON_LIGHTNING, *_MODULES} - _UNAVAILABLE.keys())


def load(package: str, name: str, lightning_classes: str) -> Any:
    """Import a public name of `package`. `lightning_classes` is the module that has those built on Lightning."""
    if extra := _UNAVAILABLE.get(name):
        raise ImportError(f"`{package}.{name}` needs {extra}. Run `pip install {extra}`.")
    if name not in NAMES:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    found = getattr(importlib.import_module(_MODULES.get(name, lightning_classes)), name)
    found.__module__ = package if name in _ON_LIGHTNING else "gan_zero"  # A pickle then names this path.
    return found
