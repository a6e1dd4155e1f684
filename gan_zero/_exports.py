"""The public names, each imported when it is first asked for: torch, DeepSpeed and Lightning take seconds to load."""

import importlib
from typing import Any

_ON_LIGHTNING = ("EMA", "GANZeroModule", "GANZeroStrategy")
_HOMES = {
    "CheckpointError": "gan_zero.checkpoint",
    "CollectiveError": "gan_zero.comm.errors",
    "GANZero": "gan_zero.core",
    "Schedule": "gan_zero.schedule",
    "ScheduleError": "gan_zero.schedule",
    "free_devices": "gan_zero.comm.free_devices",
    "full_state_dict": "gan_zero.zero.full_weights",
    "gathered": "gan_zero.zero.full_weights",
    "load_metadata": "gan_zero.checkpoint",
    "load_weights": "gan_zero.checkpoint",
    "memory_report": "gan_zero.memory.report",
}
NAMES = sorted([*_ON_LIGHTNING, *_HOMES])


def load(package: str, name: str, lightning_classes: str) -> Any:
    if name not in NAMES:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES.get(name, lightning_classes)), name)
