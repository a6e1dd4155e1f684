"""Types for command-line options."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable

from .architecture import DTYPES

_LIGHTNING_PRECISIONS = {"32": "fp32", "32-true": "fp32", "bf16-mixed": "bf16", "16": "fp16", "16-mixed": "fp16"}


def at_least(lowest: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < lowest:
            raise ArgumentTypeError(f"{text} is too small; use {lowest} or more")
        return int(text)

    return whole_number


def boolean(text: str) -> bool:
    if text.lower() in ("1", "true", "yes", "on"):
        return True
    if text.lower() in ("0", "false", "no", "off"):
        return False
    raise ArgumentTypeError(f'"{text}" is neither true nor false; use 1 or 0')


def precision(text: str) -> str:
    name = _LIGHTNING_PRECISIONS.get(text, text)
    if name not in DTYPES:
        raise ArgumentTypeError(f'"{text}" is not offered; use one of {", ".join(DTYPES)}')
    return name


def number_list(text: str) -> list[int]:
    """`1,4-6` is 1, 4, 5 and 6."""
    numbers: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < 2**32:
            raise ArgumentTypeError(f'"{part}" is not a number or a rising range below 2^32; write them as 1,4-6')
        numbers += range(int(match[1]), int(match[2] or match[1]) + 1)
    return list(dict.fromkeys(numbers))
