"""`gan-zero plan`."""

import argparse
import ast
import re
from typing import Any

from gan_zero.text import printable

_UNITS = {"k": 1, "m": 2, "g": 3, "t": 4}
_PRECISIONS = ("32-true", "bf16-mixed", "16-mixed", "bf16-true", "16-true", "64-true")
_WORDS = {"true": True, "false": False, "null": None, "none": None}


def add_parsers(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    """Add the subcommand `plan`."""
    parser = subparsers.add_parser(
        "plan",
        help="work out the memory per GPU, and the fastest settings that fit",
        description="Run a module's phases on fake tensors, and tabulate their peaks per GPU under each setting. It "
        "needs no GPU and none of the model's memory. This imports and runs the module's file.",
        epilog="example: gan-zero plan train.py:MyGAN width=1024 --batch 8x3x256x256 --gpus 8 --memory 80GB",
    )
    parser.add_argument("module", help="file.py:Class or package.module:Class; or a function that returns the module")
    parser.add_argument("arguments", nargs="*", metavar="NAME=VALUE", help="constructor arguments: literals, or text")
    parser.add_argument(
        "--batch",
        action="append",
        default=[],
        help="one GPU's batch: 8x3x256x256; 8x3x256x256,8:int64; image=8x3x256x256,label=8:int64; a size for the "
        "module's own loader; or file.py:function that returns a batch or a loader",
    )
    parser.add_argument("--gpus", default="1,8", metavar="N[,N...]", help="numbers of GPUs, over all nodes (1,8)")
    parser.add_argument("--memory", metavar="SIZE", help="one card's memory, such as 24GB or 80GiB")
    parser.add_argument("--precision", choices=_PRECISIONS, help="the trainer's (with a batch, 32-true)")
    parser.add_argument("--shard-size", metavar="N", help="shard within each run of N GPUs, such as a node's (all)")
    submodules: dict[str, Any] = {"action": "append", "default": [], "metavar": "SUBMODULE"}
    parser.add_argument("--keep-whole", **submodules, help="at stage 3, keep its weights whole")
    parser.add_argument("--offload-parameters", **submodules, help="at stage 3, keep its weights in host memory")
    parser.add_argument("--ema-of", **submodules, help="count an EMA of it")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="whose kernels to plan for (cuda)")
    parser.add_argument("--picture", metavar="FILE", help="also draw the peaks, as .png, .svg or .pdf")
    parser.set_defaults(run=_plan)


def _plan(arguments: argparse.Namespace) -> None:
    gpus, keywords = _counts(arguments.gpus), dict(map(_keyword, arguments.arguments))
    card_bytes = None if arguments.memory is None else _bytes(arguments.memory)
    options: dict[str, Any] = {
        "shard_size": None if arguments.shard_size is None else _shard_size(arguments.shard_size, gpus),
        "keep_whole": arguments.keep_whole,
        "offload_parameters": arguments.offload_parameters or False,
    }

    from gan_zero.memory import plan
    from gan_zero.memory.activations.batch import has_loader, read_batch
    from gan_zero.memory.activations.dry_run import DryRun
    from gan_zero.memory.estimate import Estimator
    from gan_zero.memory.meta_model import build
    from gan_zero.memory.search import Planner
    from gan_zero.zero.settings import Settings
    from gan_zero.zero.stage3.placement import check_names

    module, optimizers = build(arguments.module, keywords)
    fixed = Settings(stage=3, precision=arguments.precision or "32-true", **options)
    check_names(module, fixed)
    estimator, planner, notes = Estimator(module, optimizers, arguments.ema_of), None, []
    if arguments.batch or has_loader(module):
        try:
            batch = read_batch(arguments.batch, module)
            run = DryRun(module, optimizers, batch, fixed.precision, on_gpu=arguments.device == "cuda")
            planner = Planner(estimator, run)
        except ValueError as error:
            if arguments.batch or arguments.picture:
                raise
            notes = str(error).splitlines()  # Nobody has asked for the loader, and the model state needs none.
    elif arguments.picture:
        raise ValueError("--picture draws the peak of each phase, which needs a batch. Add one: --batch 8x3x256x256.")
    lines = plan.players(estimator, optimizers)
    if planner is None:
        lines += plan.model_state(estimator, fixed, gpus, card_bytes, also_half=not arguments.precision)
    else:
        answers = [plan.answer(planner, fixed, count, card_bytes) for count in gpus]
        lines += plan.peaks(planner, fixed, answers)
    print(*map(printable, [*lines, *plan.optimizer_notes(estimator), *notes]), sep="\n")
    if planner is not None and arguments.picture:
        plan.save_picture(planner, answers, arguments.picture)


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
