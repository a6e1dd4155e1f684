"""The import paths of released versions, which a checkpoint's pickles or a `LightningCLI` file may name."""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

_LIGHTNING = "frameworks.lightning"
_CLASSES = ("EMA", "GANZeroModule", "GANZeroStrategy", "ScheduleDriver")
# For each old module, the module that each of its names is in now.
MOVED: dict[str, dict[str, str]] = {
    "devices": {"free_devices": "comm.free_devices"},
    "ranks": {"CollectiveError": "comm.errors"},
    "trainer": {},
    "trainer.extending": {"_blank": f"{_LIGHTNING}.extending"},
    "trainer.resuming": {},
    "trainer.resuming.monitors": dict.fromkeys(("Saver", "Stopper"), f"{_LIGHTNING}.resume.monitors"),
    "trainer.resuming.signals": {"_start_worker": f"{_LIGHTNING}.resume.signals"},  # On a loader that has trained.
    "trainer.standalone": dict.fromkeys(_CLASSES, f"{_LIGHTNING}.pytorch_lightning"),
    "trainer.unified": dict.fromkeys(_CLASSES, f"{_LIGHTNING}.lightning_pytorch"),
    "zero.access": dict.fromkeys(("full_state_dict", "gathered"), "zero.full_weights"),
    "zero.averaging": dict.fromkeys(("Average", "_Shadow"), "training.average"),  # In an `EMA` that has trained.
    "zero.core": {"GANZero": "core"},
    "zero.usage": {},
    "zero.usage.census": {"Account": "memory.accounting"},
    "zero.weights.hooks": dict.fromkeys(("_enter", "_leave"), "zero.stage3.hooks"),  # On a copy of a sharded module.
}


def register() -> None:
    """Nothing is imported until one of the names is asked for."""
    for old in MOVED:
        module = sys.modules[f"gan_zero.{old}"] = ModuleType(f"gan_zero.{old}")
        vars(module)["__getattr__"] = functools.partial(_find, old)
        if "." not in old:
            setattr(sys.modules["gan_zero"], old, module)


def _find(old: str, name: str) -> Any:
    if f"{old}.{name}" in MOVED:
        return sys.modules[f"gan_zero.{old}.{name}"]
    if name not in MOVED[old]:
        raise AttributeError(f"module 'gan_zero.{old}' has no attribute {name!r}")
    return getattr(importlib.import_module(f"gan_zero.{MOVED[old][name]}"), name)
