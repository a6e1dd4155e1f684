"""The error for input that the user can fix. Its message is short, whatever the input."""

import reprlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gan_zero import CheckpointError

_LONGEST_LINE = 600
_MOST_LINES = 16


class InputError(ValueError):
    """Bad data, settings or weights. The message names the fix."""

    def __init__(self, message: str) -> None:
        lines = message.split("\n")
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES - 2 : -1] = ["..."]
        super().__init__("\n".join(shortened(line, _LONGEST_LINE) for line in lines))


@contextmanager
def exit_on_input_error() -> Iterator[None]:
    """Ends a command with the message about bad input, or after Ctrl-C, with no traceback."""
    try:
        yield
    except (InputError, CheckpointError) as error:
        raise SystemExit(f"error: {error}") from None
    except OSError as error:
        if error.filename is None:
            raise
        raise SystemExit(
            f"error: {shortened(str(error.filename2 or error.filename), 200)}: {error.strerror}."
        ) from None
    except KeyboardInterrupt:
        print("\nStopped by Ctrl-C.", file=sys.stderr)
        raise SystemExit(130) from None


def shortened(text: str, limit: int = 60) -> str:
    """On one line, and without its middle if it is too long."""
    if len(text) > limit:
        text = f"{text[: limit // 2]}...{text[-limit // 2 :]}"
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def shown(value: object) -> str:
    """A value as a message quotes it. Only what is shown is visited, so size and depth cost nothing."""
    if value is None:
        return "empty"
    if isinstance(value, int) and abs(value) >= 10**30:
        return "a number of more than 30 digits"
    return f'"{shortened(value)}"' if isinstance(value, str) else shortened(reprlib.repr(value))


def listing(items: Sequence[str], limit: int = 10) -> str:
    """The first items, one on each indented line, and a count of the rest."""
    lines = [*items[:limit], *([f"and {len(items) - limit} more"] if len(items) > limit else [])]
    return "".join(f"\n  {shortened(line, 240)}" for line in lines) + "\n"
