"""The parser, and the options and types that the commands share."""

import re
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from .architecture import DTYPES
from .errors import shortened, shown

_LIGHTNING_PRECISIONS = {"32": "fp32", "32-true": "fp32", "bf16-mixed": "bf16", "16": "fp16", "16-mixed": "fp16"}
_MOST_NUMBERS = 10**6


class Parser(ArgumentParser):
    """An argument parser that takes no abbreviations, which a new option could break, and gives errors of one line."""

    def __init__(self, description: str | None) -> None:
        super().__init__(description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {shortened(message, 300)}. --help lists the options.\n")


def at_least(lowest: int, most: int = 10**9) -> Callable[[str], int]:
    """Return an argparse type for whole numbers from `lowest` to `most`."""

    def whole_number(text: str) -> int:
        if not re.fullmatch(r"\s*\+?\d[\d_]{0,20}\s*", text) or not lowest <= int(text) <= most:
            raise ArgumentTypeError(f"{shown(text)} is not a whole number from {lowest} to {most}")
        return int(text)

    return whole_number


def boolean(text: str) -> bool:
    if text.lower() in ("1", "true", "yes", "on"):
        return True
    if text.lower() in ("0", "false", "no", "off"):
        return False
    raise ArgumentTypeError(f"{shown(text)} is neither true nor false; use 1 or 0")


def precision(text: str) -> str:
    name = _LIGHTNING_PRECISIONS.get(text, text)
    if name not in DTYPES:
        raise ArgumentTypeError(f"{shown(text)} is not offered; use one of {', '.join(DTYPES)}")
    return name


def number_list(text: str) -> list[int]:
    """Parse a list of numbers and ranges: `1,4-6` is 1, 4, 5 and 6."""
    numbers: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,20})\s*(?:-\s*(\d{1,20})\s*)?", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < 2**32:
            raise ArgumentTypeError(f"{shown(part)} is not a number or a rising range below 2^32; write them as 1,4-6")
        span = range(int(match[1]), int(match[2] or match[1]) + 1)
        if len(numbers) + len(span) > _MOST_NUMBERS:
            raise ArgumentTypeError(f"these are more than {_MOST_NUMBERS:,} numbers; give them in parts")
        numbers += span
    return numbers


def add_network_argument(parser: ArgumentParser) -> None:
    kinds = "a checkpoint, a run, a folder of runs, or a state dict"
    parser.add_argument("--network", type=Path, required=True, metavar="PATH", help=kinds)


def add_label_arguments(parser: ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--class", dest="class_index", type=int, metavar="N", help="for a conditional network")
    add("--label", type=float, nargs="+", metavar="X", help="for one trained on label vectors")


def add_fid_arguments(add: Callable[..., object]) -> None:
    add("--fid-network", metavar="NAME", help="inception (the default), timm/MODEL, or module:function")
    add("--fid-size", type=at_least(8, 4096), metavar="PIXELS", help="input size for a timm model (its own)")
    add("--fid-samples", type=at_least(2), metavar="N", help="generated images (50000)")
