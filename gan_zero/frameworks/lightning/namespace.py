"""Importing from whichever of Lightning's two packages an object belongs to."""

import importlib
from typing import Any

_PACKAGES = {"pytorch_lightning": "gan_zero", "lightning.pytorch": "gan_zero.lightning"}
FABRIC = {"pytorch_lightning": "lightning_fabric", "lightning.pytorch": "lightning.fabric"}
_ROOTS = {root: package for package in _PACKAGES for root in (package, FABRIC[package])}


def package_of(instance: object) -> str:
    """Return "pytorch_lightning" or "lightning.pytorch", by the object's base classes."""
    modules = [cls.__module__ for cls in type(instance).__mro__]
    return next(package for module in modules for root, package in _ROOTS.items() if module.startswith(root + "."))


def lightning(instance: object, module: str = "") -> Any:
    """Import a module of the object's Lightning package, as in `lightning(trainer, "core.optimizer")`."""
    return importlib.import_module(f"{package_of(instance)}.{module}".rstrip("."))


def fabric(instance: object, module: str) -> Any:
    """Import a module of the Fabric package that goes with the object's."""
    return importlib.import_module(f"{FABRIC[package_of(instance)]}.{module}")


def usage_note(ours: object, *, for_fabric: bool = False) -> str:
    """Return words on which package our object is for, and where to import the other's class from."""
    own = package_of(ours)
    other = next(package for package in _PACKAGES if package != own)
    shown = (FABRIC[own], FABRIC[other]) if for_fabric else (own, other)
    return f"for `{shown[0]}`; for `{shown[1]}`, import it from `{_PACKAGES[other]}`"


def mixed_namespaces(ours: object, other_package: str) -> TypeError:
    """Return the error for an object of ours that is used with the other package."""
    return TypeError(
        f"This {type(ours).__name__} is built on `{package_of(ours)}`, but is used with `{other_package}`, and the two "
        f"don't mix. Import gan_zero's classes from `{_PACKAGES[other_package]}`."
    )
