"""`gan-zero import`."""

import argparse
import os
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from gan_zero.text import align, printable

if TYPE_CHECKING:
    from gan_zero.zero.deepspeed.importing.players import ImportedPlayer

_PICKLES = "DeepSpeed's files are pickles, which can run code when they are opened."
_WORKAROUND = (
    "One optimizer held all these players, so DeepSpeed stepped each on the others' turns too, with zero gradients. "
    "Each count above is therefore of all players' updates together. The counts are kept, because the moments decayed "
    "over those steps too: Adam's second moments are too small, and its updates too large, until new gradients have "
    "replaced them. From here on a player steps only on its own turn."
)


def add_parsers(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    """Add the subcommand `import`."""
    parser = subparsers.add_parser(
        "import",
        help="convert a checkpoint of stock DeepSpeed",
        description=f"Convert a DeepSpeed checkpoint of stage 1, 2 or 3, with its optimizer's state. {_PICKLES}",
    )
    parser.add_argument("source", nargs="?", help="the folder that DeepSpeed, or Lightning's DeepSpeedStrategy, saved")
    parser.add_argument("output", help="the checkpoint to write, such as imported.ckpt")
    split = parser.add_mutually_exclusive_group()
    split.add_argument(
        "--player",
        action="append",
        type=_assignment,
        metavar="NAME=SUBMODULE,...",
        help="once for each player; by default, the optimizer's groups say who the players are",
    )
    split.add_argument(
        "--engine",
        action="append",
        type=_assignment,
        metavar="NAME=FOLDER",
        help="in place of the source, once for each engine: the name of its network, and its checkpoint",
    )
    parser.add_argument("--optimizer", metavar="CLASS", help="the optimizer that you will resume with, such as AdamW")
    parser.add_argument("--trust", action="store_true", help="load any pickled object, which can run code")
    parser.add_argument("--same-save", action="store_true", help="accept files whose counters or weights disagree")
    parser.add_argument("--force", action="store_true", help="overwrite the output if it exists")
    parser.add_argument("--quiet", action="store_true", help="show no progress bar")
    parser.set_defaults(run=_import)


def _assignment(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not name or not value:
        raise argparse.ArgumentTypeError(f"{text!r} must be a name, then =, then a value")
    return name, value


def _import(arguments: argparse.Namespace) -> None:
    if (arguments.source is None) == (arguments.engine is None):
        raise ValueError("Give a source and an output, or --engine for each engine and an output.")
    named = dict(pairs := arguments.engine or arguments.player or [])
    if len(named) < len(pairs):
        raise ValueError("Two players have the same name. Give each its own.")

    from gan_zero.checkpoint import is_checkpoint
    from gan_zero.zero.deepspeed.importing import players as split
    from gan_zero.zero.deepspeed.importing.convert import convert
    from gan_zero.zero.deepspeed.stock_checkpoint import StockCheckpoint

    if not arguments.force and (os.path.lexists(arguments.output) or is_checkpoint(arguments.output)):
        raise ValueError(f"{arguments.output} exists. Choose another output, or pass --force.")
    folders = named if arguments.engine else {"": arguments.source}
    engines = {
        name: StockCheckpoint(Path(folder), trust=arguments.trust, is_one_save=arguments.same_save)
        for name, folder in folders.items()
    }
    if arguments.engine:
        players = [split.whole(name, source) for name, source in engines.items()]
    elif arguments.player:
        players = split.by_submodules(engines[""], {name: paths.split(",") for name, paths in named.items()})
    else:
        players = split.by_groups(engines[""])
    classes = {player.name: arguments.optimizer or split.optimizer_class(player) for player in players}
    convert(engines, players, classes, arguments.output, trust=arguments.trust, progress=not arguments.quiet)

    print(f"Wrote {printable(arguments.output)}.")
    rows = [("player", "optimizer", "groups", "tensors", "steps"), *(_row(p, classes[p.name]) for p in players)]
    print(*(f"  {line}" for line in align(rows)), sep="\n")
    allowed = "anything in them" if arguments.trust else "only tensors, plain data and DeepSpeed's own records"
    notes = [f"{_PICKLES} This import allowed {allowed}."]
    if len(players) > len(engines):
        notes.append(_WORKAROUND)
    elif not arguments.engine:
        notes.append("The optimizer's groups show one player. To split it, pass --player once for each.")
    for source in engines.values():
        if source.lost:
            notes.append(
                f'DeepSpeed saved no values for {len(source.lost)} weights, such as "{source.lost[0]}". Load them '
                "yourself, and resume with `strict=False`."
            )
    for note in notes:
        print(f"\n{textwrap.fill(printable(note), 100)}")


def _row(player: "ImportedPlayer", class_name: str) -> tuple[str, ...]:
    counters = [player.source.counters[name] for name in player.parameters]
    steps = ", ".join(dict.fromkeys(str(int(each["step"])) for each in counters if "step" in each))
    return player.name, class_name.rpartition(".")[2], str(len(player.groups)), str(len(counters)), steps or "-"
