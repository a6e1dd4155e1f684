"""Single values, read by the type that their key needs.

YAML's own guesses are not used: they make `1e3` a string, `010` eight, `1:30` ninety and the name `no` false.
"""

import math
import re
import unicodedata
from decimal import Decimal
from numbers import Integral, Real

from gan_zero.schedule.errors import BadValue, show

MAX_WHOLE_NUMBER = 10**15
OPTIONAL_KEYS = ("stop", "terms", "clip_norm", "clip_value")

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_NUMBER = re.compile(rf"[+-]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][+-]?[0-9]{{1,4}})?")
_POINT_OR_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}\.[0-9]{3}")
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

COMMA_FIX = "Write numbers with a decimal point and no commas, such as 0.5, 1000 or 1_000."


def is_unset(value: object) -> bool:
    """Return whether the value is `None`, or a word for it."""
    return value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null"))


def text(key: str, value: object) -> str:
    """Return the value of `key` as a word, or raise `BadValue`."""
    if not isinstance(value, str) or not value.strip() or not value.isprintable():
        raise BadValue(f"`{key}` must be a word, but is {show(value)}.\nWrite one word after `{key}:`.", key)
    # Python normalises the names of methods in this way, so full-width letters still find theirs.
    return unicodedata.normalize("NFKC", value).strip()


def flag(key: str, value: object) -> bool:
    """Return the value of `key` as a bool, or raise `BadValue`."""
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and value.strip().lower() in _FLAGS:
        return _FLAGS[value.strip().lower()]
    raise BadValue(f"`{key}` must be true or false, but is {show(value)}.\nWrite `{key}: true` or `{key}: false`.", key)


def whole_number(key: str, value: object, *, minimum: int) -> int:
    """Return the value of `key` as an int of at least `minimum`, or raise `BadValue`."""
    exact = _decimal(key, value, "a whole number")
    if isinstance(value, str) and _POINT_OR_THOUSANDS.fullmatch(value.strip()):
        small, large = f"{exact.normalize():f}", int(exact * 1000)
        raise BadValue(f"`{key}` is {value}, which may mean {small} or {large}.\nWrite it without the point.", key)
    if exact != exact.to_integral_value():
        raise BadValue(f"`{key}` must be a whole number, but is {_bare(value)}.\nRemove the fraction.", key)
    if exact < minimum:
        raise BadValue(f"`{key}` must be at least {minimum}, but is {_bare(value)}.\nRaise it, or remove the key.", key)
    if exact > MAX_WHOLE_NUMBER:
        raise BadValue(f"`{key}` must be at most 1e15, but is {_bare(value)}.\nLower it, or remove the key.", key)
    return int(exact)


def real_number(key: str, value: object) -> float:
    """Return the value of `key` as a finite float, or raise `BadValue`."""
    number = float(_decimal(key, value, "a number"))
    if math.isinf(number):
        raise BadValue(f"`{key}` is {_bare(value)}, which is too large for a float.\nLower it.", key)
    return number


def _decimal(key: str, value: object, expected: str) -> Decimal:
    if isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
        return Decimal(value.strip())
    if isinstance(value, Integral) and not isinstance(value, bool):
        return Decimal(int(value))
    if isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value):
        return Decimal(float(value))
    fix = "Write one finite number in digits, such as 16, 1_000 or 1e3."
    if isinstance(value, str) and "," in value:
        fix = "Put several offsets in brackets: `offset: [0, 2]`." if key == "offset" else COMMA_FIX
    elif key in OPTIONAL_KEYS:
        fix += " For no limit, remove the key."
    raise BadValue(f"`{key}` must be {expected}, but is {show(value)}.\n{fix}", key)


def _bare(value: object) -> str:
    return show(value).strip('"')
