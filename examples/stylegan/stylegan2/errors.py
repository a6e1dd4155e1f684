"""The error for input that the user can fix."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gan_zero import CheckpointError


class InputError(ValueError):
    """Bad data, settings or weights. The message names the fix."""


@contextmanager
def exit_on_input_error() -> Iterator[None]:
    """Ends a command with the message about bad input and no traceback."""
    try:
        yield
    except (InputError, CheckpointError) as error:
        raise SystemExit(f"error: {error}") from None


def listing(items: Sequence[str], limit: int = 10) -> str:
    """The first items, one on each indented line, and a count of the rest."""
    lines = [*items[:limit], *([f"and {len(items) - limit} more"] if len(items) > limit else [])]
    return "".join(f"\n  {line}" for line in lines) + "\n"
