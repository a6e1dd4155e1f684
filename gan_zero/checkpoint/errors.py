"""The errors that checkpoints raise."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path


class CheckpointError(OSError):
    """A checkpoint could not be written, read or converted."""


class ReplacedError(CheckpointError):
    """A newer save replaced the checkpoint while it was being read."""


@contextlib.contextmanager
def naming(action: str, path: Path) -> Iterator[None]:
    """Put the path into the operating system's errors, which leave it out for `write` and `fsync`."""
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        fix = " Free some space, or save somewhere else." if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        raise CheckpointError(f"Could not {action} {path}: {error.strerror or error}.{fix}") from error
