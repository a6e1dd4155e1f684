"""The start-up check: this package relies on private names, so only one minor version of DeepSpeed is accepted."""

import contextlib
import importlib
import importlib.metadata
import logging
from collections.abc import Iterator

from packaging.specifiers import SpecifierSet

from gan_zero.signatures import describe_change

VERSIONS = ">=0.20.3,<0.21"  # As in `pyproject.toml`.
_NEWEST_TESTED = "0.20.4"


def check_version(version: str) -> None:
    """Raise unless gan_zero has been tested with this minor version of DeepSpeed."""
    if not SpecifierSet(VERSIONS).contains(version, prereleases=True):
        raise RuntimeError(
            f"gan_zero has not been tested with DeepSpeed {version}, and can't promise exact results with it. "
            f'Run `pip install "deepspeed{VERSIONS}"`.'
        )


def require_methods(cls: type, **methods: str | None) -> None:
    """Raise unless the class has these methods, with these parameters, or with any for `None`.

    An override of a method that was renamed would silently stop overriding.
    """
    for name, parameters in methods.items():
        fault = None if hasattr(cls, name) else "is gone"
        if fault or (parameters is not None and (fault := describe_change(getattr(cls, name), parameters))):
            raise RuntimeError(
                f"DeepSpeed's `{cls.__name__}.{name}` {fault}, so gan_zero can't use this release. "
                f"Run `pip install --force-reinstall --no-deps deepspeed=={_NEWEST_TESTED}`."
            )


def import_deepspeed() -> None:
    """Check DeepSpeed's version, and import it without the warning that it gives where there is no GPU."""
    check_version(importlib.metadata.version("deepspeed"))
    with logging_only_errors():
        importlib.import_module("deepspeed")


@contextlib.contextmanager
def logging_only_errors() -> Iterator[None]:
    """Drop DeepSpeed's warnings and notes. This uses a filter, since importing DeepSpeed sets its logger's level."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    (logger := logging.getLogger("DeepSpeed")).addFilter(is_error)
    try:
        yield
    finally:
        logger.removeFilter(is_error)
