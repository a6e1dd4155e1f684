"""The errors that checkpoints raise."""

import contextlib
import errno
from collections.abc import Iterator


class CheckpointError(OSError):
    """A checkpoint could not be written, read or converted."""

    __module__ = "gan_zero"  # The public path, for pickles.


class ReplacedError(CheckpointError):
    """A newer save replaced the checkpoint while it was being read."""


@contextlib.contextmanager
def as_checkpoint_error(action: str, path: object) -> Iterator[None]:
    """Raise the block's `OSError` as a `CheckpointError` with the path, which `write` and `fsync` leave out."""
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        fix = " Free some space, or save somewhere else." if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        reason = str(error.strerror or error).rstrip(".") or type(error).__name__  # fsspec's timeout has no text.
        raise CheckpointError(f"Could not {action} {path}: {reason}.{fix}") from error


def cancelled_save(path: object) -> CheckpointError:
    """Return the error for a save that another job has cancelled."""
    return CheckpointError(
        f"Another job saved to {path}, or removed it, during this save, so this save was cancelled. Stop one of the "
        "two jobs, or give each its own directory."
    )


def foreign_manifest(path: object) -> CheckpointError:
    """Return the error for a manifest.json that another program wrote."""
    return CheckpointError(f"Saving would overwrite {path}, which is not ours. Save to another path.")


def not_removed(path: object) -> CheckpointError:
    """Return the error for removing a directory that is no checkpoint."""
    return CheckpointError(f"{path} is not a checkpoint, so it was not removed. Delete it yourself if need be.")
