"""The start-up check: this package relies on private names, so only one minor version of DeepSpeed is accepted."""

import importlib
import importlib.metadata
import logging
from types import ModuleType

from packaging.specifiers import SpecifierSet

VERSIONS = ">=0.20.3,<0.21"  # As in `pyproject.toml`.


def check_version(version: str) -> None:
    if not SpecifierSet(VERSIONS).contains(version, prereleases=True):
        raise RuntimeError(
            f"gan_zero has not been tested with DeepSpeed {version}, and can't promise exact results with it. "
            f'Run `pip install "deepspeed{VERSIONS}"`.'
        )


def require_methods(cls: type, *names: str) -> None:
    """An override of a method that was renamed would silently stop overriding."""
    if missing := [name for name in names if not hasattr(cls, name)]:
        raise RuntimeError(
            f"DeepSpeed's {cls.__name__} lacks {', '.join(missing)}, so this is not a build that gan_zero was tested "
            f'with. Run `pip install --force-reinstall --no-deps "deepspeed{VERSIONS}"`.'
        )


def import_deepspeed() -> ModuleType:
    check_version(importlib.metadata.version("deepspeed"))
    # Without a GPU it warns on import. A filter, as the import itself sets this logger's level.
    logger = logging.getLogger("DeepSpeed")
    logger.addFilter(_is_error)
    try:
        return importlib.import_module("deepspeed")
    finally:
        logger.removeFilter(_is_error)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR
