"""The error that a faulty schedule raises, and the parts of its message."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from numbers import Rational

_SHOWN_CHARACTERS = 40
_LONGEST_LINE = 500


class ScheduleError(ValueError):
    """A schedule that can't be run. The message gives the place, the fault and, on its own line, the fix."""

    __module__ = "gan_zero"  # The public path, for pickles.

    def __init__(self, message: str = "") -> None:
        # A path, an anchor or a name may be of any length. The place and the fix are at the ends of a line.
        half = _LONGEST_LINE // 2
        lines = (
            line if len(line) <= _LONGEST_LINE else f"{line[:half]}...{line[-half:]}" for line in message.split("\n")
        )
        super().__init__("\n".join(lines))


class BadValue(ScheduleError):
    """A fault in the value of one key, which the parser moves to that key's line. `keys` lead down to it."""

    def __init__(self, message: str, *keys: object) -> None:
        super().__init__(message)
        self.keys = keys


def fault(where: str, problem: str, fix: str = "") -> ScheduleError:
    """Return an error with the place and the problem on one line, and the fix on the next."""
    place = f"{where}: " if where else ""
    return ScheduleError(f"{place}{problem}\n{fix}".rstrip())


def closest(word: object, choices: Iterable[str]) -> str | None:
    """The choice that `word` is probably a misspelling of, or a shorter or longer form of."""
    typed = str(word).lower()
    by_lower_case = {choice.lower(): choice for choice in sorted(choices)}
    matches = get_close_matches(typed, by_lower_case, n=1, cutoff=0.7)
    matches += [
        choice for choice in by_lower_case if typed and (choice.startswith(typed) or typed.startswith(f"{choice}_"))
    ]
    return by_lower_case[matches[0]] if matches else None


def did_you_mean(word: object, choices: Iterable[str]) -> str:
    """A sentence to put before the fix, or nothing if no choice is close."""
    match = closest(word, choices)
    return f'Did you mean "{match}"? ' if match else ""


def show(value: object) -> str:
    """A value as a message quotes it: short, whatever its size."""
    if value is None:
        return "empty"
    if isinstance(value, Mapping):
        return "a mapping"
    if isinstance(value, list | tuple):
        return "a list"
    if isinstance(value, Rational) and max(abs(int(value.numerator)), int(value.denominator)) >= 10**_SHOWN_CHARACTERS:
        return f"a number of more than {_SHOWN_CHARACTERS} digits"  # Python refuses to print a very long one.
    text = value if isinstance(value, str) else repr(value)
    if len(text) > _SHOWN_CHARACTERS:
        text = text[:_SHOWN_CHARACTERS] + "..."
    text = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    return f'"{text}"' if isinstance(value, str) else text
