"""The `gan-zero` command. Start at `main`, below.

Each public module of this package adds its subcommands in `add_parsers(subparsers)`, and sets the function that
does the work with `set_defaults(run=...)`. That function takes the parsed arguments and returns an exit status or
None. It alone imports torch and the like, so that `--help` answers at once.
"""

import argparse
import functools
import importlib
import io
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import Any

import gan_zero
from gan_zero.text import printable

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return its exit status: 1 for bad input, which is explained on stderr."""
    arguments, rest = (parser := _parser()).parse_known_args(argv)
    if "arguments" in arguments and not any(word.startswith("-") for word in rest):
        arguments.arguments += rest  # Before Python 3.12, argparse takes such a list only ahead of the options.
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may have characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python flushes once more at exit, and would print a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, OSError) as error:
        print(*map(printable, f"gan-zero: {error}".split("\n")), sep="\n", file=sys.stderr)
        return 1
    return status or 0


def _parser() -> argparse.ArgumentParser:
    # An abbreviation that works today would be broken by the next option that begins alike.
    exact: Any = functools.partial(argparse.ArgumentParser, allow_abbrev=False)
    parser = exact(prog="gan-zero", description="Tools for training with gan_zero.")
    parser.add_argument("--version", action="version", version=f"gan-zero {gan_zero.__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True, parser_class=exact)
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            importlib.import_module(f"{__name__}.{module.name}").add_parsers(subparsers)
    return parser
