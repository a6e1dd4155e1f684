"""`gan-zero plan`."""

import argparse
import ast
import re
from typing import Any

from gan_zero.text import align, printable

_UNITS = {"k": 1, "m": 2, "g": 3, "t": 4}
_PRECISIONS = ("32-true", "bf16-mixed", "16-mixed", "bf16-true", "16-true", "64-true")
_WORDS = {"true": True, "false": False, "null": None, "none": None}


def add_parsers(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    """Add the subcommand `plan`."""
    parser = subparsers.add_parser(
        "plan",
        help="work out the memory per GPU at each stage",
        description="Build a module on the meta device, and tabulate its model state per GPU. This imports and runs "
        "the module's file.",
        epilog="example: gan-zero plan train.py:MyGAN width=1024 --gpus 8,64 --memory 80GB --ema-of generator",
    )
    parser.add_argument("module", help="file.py:Class or package.module:Class; or a function that returns the module")
    parser.add_argument("arguments", nargs="*", metavar="NAME=VALUE", help="constructor arguments: literals, or text")
    parser.add_argument("--gpus", default="1,8", metavar="N[,N...]", help="numbers of GPUs, over all nodes (1,8)")
    parser.add_argument("--memory", metavar="SIZE", help="one card's memory, such as 24GB or 80GiB")
    parser.add_argument("--precision", choices=_PRECISIONS, help="only this one")
    parser.add_argument("--shard-size", metavar="N", help="shard within each run of N GPUs, such as a node's (all)")
    submodules: dict[str, Any] = {"action": "append", "default": [], "metavar": "SUBMODULE"}
    parser.add_argument("--keep-whole", **submodules, help="at stage 3, keep its weights whole")
    parser.add_argument("--offload-parameters", **submodules, help="at stage 3, keep its weights in host memory")
    parser.add_argument("--ema-of", **submodules, help="count an EMA of it")
    parser.set_defaults(run=_plan)


def _plan(arguments: argparse.Namespace) -> None:
    gpus, keywords = _counts(arguments.gpus), dict(map(_keyword, arguments.arguments))
    card_bytes = None if arguments.memory is None else _bytes(arguments.memory)
    options: dict[str, Any] = {
        "shard_size": None if arguments.shard_size is None else _shard_size(arguments.shard_size, gpus),
        "keep_whole": arguments.keep_whole,
        "offload_parameters": arguments.offload_parameters or False,
    }

    from gan_zero.memory.estimate import Estimator
    from gan_zero.memory.meta_model import build
    from gan_zero.memory.plan import format_table
    from gan_zero.zero.settings import Settings
    from gan_zero.zero.stage3.placement import check_names

    module, optimizers = build(arguments.module, keywords)
    check_names(module, Settings(stage=3, **options))
    estimator = Estimator(module, optimizers, arguments.ema_of)
    assumed = "" if hasattr(module, "configure_optimizers") else " (assumed)"
    players = [[name, type(o).__name__ + assumed, estimator.elements(name)] for name, o in optimizers.items()]
    players += [["no player", "", estimator.elements(None)]] * bool(estimator.elements(None))
    print(type(module).__name__)
    print(*align([[f"  {name}", str(kind), f"{count:,} parameters"] for name, kind, count in players], 2), sep="\n")
    headings = {"32-true": "32-true, bf16-mixed or 16-mixed", "bf16-true": "bf16-true"}
    for precision, heading in ({arguments.precision: arguments.precision} if arguments.precision else headings).items():
        table = format_table(estimator, Settings(stage=3, precision=precision, **options), gpus, card_bytes)
        given = (f"{name}={value}" for name, value in options.items() if value)
        print(f"\nModel state per GPU: {printable('; '.join([heading, *given]))}\n", *table, sep="\n")
    print(
        "\nModel state is weights, optimizer state, buffers, any EMA, and one player's gradients.\n"
        "Activations come on top, as do CUDA's context and the layers and buckets in flight."
    )
    if any(len(players) > 1 for players in estimator.held_at_once):
        print("This module's schedule holds several gradients at once. The table has them all.")
    for name, count in estimator.frozen.items():
        print(
            f'{count:,} parameters of "{printable(name)}" are frozen. '
            "If you thaw them, add their gradients and optimizer state."
        )
    for name in estimator.on_owners:
        print(f'The optimizer of "{printable(name)}" keeps each tensor\'s state on one GPU. The table has the fullest.')
    for name, reason in estimator.unsharded.items():
        print(f'The optimizer of "{printable(name)}" keeps its whole state on every rank, as {printable(reason)}.')


def _counts(text: str) -> list[int]:
    if not re.fullmatch(r"[1-9]\d{0,8}(,[1-9]\d{0,8})*", text.replace(" ", "")):
        raise ValueError(f'--gpus must be numbers from 1 up, such as 8 or 1,8,64, not "{text}".')
    return list(dict.fromkeys(map(int, text.replace(" ", "").split(","))))


def _shard_size(text: str, gpus: list[int]) -> int:
    if not re.fullmatch(r"[1-9]\d{0,8}", text):
        raise ValueError(f'--shard-size must be a number from 1 up, such as the 8 GPUs of a node, not "{text}".')
    if uneven := [count for count in gpus if count > int(text) and count % int(text)]:
        raise ValueError(f"--shard-size {text} does not divide {uneven[0]} GPUs. Give --gpus multiples of {text}.")
    return int(text)


def _bytes(text: str) -> int:
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) *([kmgt])(i?)b?", text.strip().lower())
    if match is None or not float(match[1]):
        raise ValueError(f'--memory must be a size with its unit, such as 24GB or 80GiB, not "{text}".')
    return int(float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2]])


def _keyword(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise ValueError(f'"{text}" is not a constructor argument. Write it as NAME=VALUE, such as width=512.')
    try:
        return name, _WORDS[value.lower()] if value.lower() in _WORDS else ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return name, value
