"""`gan-zero inspect`, `verify` and `export`."""

import argparse
import collections
import contextlib
import functools
import math
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from gan_zero.text import align, printable, readable_size

if TYPE_CHECKING:
    from gan_zero.checkpoint import Reader, TensorInfo


def add_parsers(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    """Add the subcommands `inspect`, `verify` and `export`."""

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        parser = subparsers.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        parser.add_argument("checkpoint", help="a checkpoint directory, such as last.ckpt or s3://bucket/last.ckpt")
        return parser

    inspect = command("inspect", "show what a checkpoint holds")
    inspect.add_argument("--tensors", action="store_true", help="also list every tensor")
    inspect.set_defaults(run=functools.partial(_on_one_save, _inspect))

    verify = command("verify", "check every byte of a checkpoint against its checksums")
    verify.set_defaults(run=functools.partial(_on_one_save, _verify))

    export = command("export", "write a checkpoint as one ordinary file")
    export.add_argument("output", help="NAME.safetensors or NAME.pt for weights, NAME.ckpt for a Lightning checkpoint")
    export.add_argument("--submodule", metavar="NAME", help="only this part, such as generator, with relative keys")
    average = export.add_mutually_exclusive_group()
    average.add_argument("--ema", action="store_true", help="averaged weights in place of the live ones")
    average.add_argument("--ema-of", metavar="NAME", help="the same, from the EMA of this submodule alone")
    export.add_argument(
        "--adapter",
        metavar="NAME",
        nargs="?",
        const="default",
        help="only this LoRA adapter, or the default one; the output is then a folder for peft and diffusers",
    )
    export.add_argument("--no-optimizers", action="store_true", help="leave optimizer state out of a .ckpt")
    export.add_argument("--force", action="store_true", help="overwrite the output if it exists")
    export.set_defaults(run=functools.partial(_on_one_save, _export))

    for parser in (inspect, export):
        parser.add_argument("--trust", action="store_true", help="load pickled objects, which can run code")
    for parser in (verify, export):
        parser.add_argument("--quiet", action="store_true", help="show no progress bar")


def _on_one_save(command: Callable[[argparse.Namespace], int | None], arguments: argparse.Namespace) -> int | None:
    """Run a command, and run it again if a newer save replaces its checkpoint meanwhile."""
    from gan_zero.checkpoint.reader import again_if_replaced

    return again_if_replaced(command)(arguments)


def _inspect(arguments: argparse.Namespace) -> int:
    from gan_zero.checkpoint import CheckpointError, Reader
    from gan_zero.checkpoint.errors import ReplacedError

    reader = Reader(arguments.checkpoint, weights_only=not arguments.trust, check_files=False)
    files, problems = reader.files, reader.find_bad_files()
    status = 1 if problems else 0

    def section(name: str) -> dict[str, Any]:
        try:
            return reader.state(name) if name in reader.sections else {}
        except ReplacedError:
            raise
        except CheckpointError as error:
            problems.append(str(error))
            return {}

    trainer, players, model = section("trainer"), section("players"), section("model")
    print(printable(str(reader.path)))
    _print_table(
        [
            ("format", reader.version),
            ("saved by", _count(reader.world_size, "rank")),
            ("size", f"{readable_size(sum(files.values()))} in {_count(len(files), 'file')}"),
            ("sections", ", ".join(reader.sections) or "none"),
            *((name, trainer[name]) for name in ("epoch", "global_step") if name in trainer),
            *_fine_tuning_rows(model),
        ]
    )
    print()
    _print_table([("contents", "tensors", "elements", "size", "dtype"), *_contents(reader)])
    if players:
        print()
        header = ("player", "optimizer", "tensors", "lr", "steps", "skipped")
        _print_table([header, *(_player_row(name, player) for name, player in players.items())])
    if arguments.tensors:
        print()
        _print_table([(key, list(info.shape), _dtypes([info])) for key, info in reader.tensors.items()])
    for problem in dict.fromkeys(problems):
        print(f"gan-zero: {printable(problem)}", file=sys.stderr)
    return status


def _verify(arguments: argparse.Namespace) -> None:
    from gan_zero.checkpoint import Reader
    from gan_zero.checkpoint.plain import byte_bar

    reader = Reader(arguments.checkpoint, check_files=False)
    total = sum(reader.files.values())
    with byte_bar("Verifying", total, not arguments.quiet) as bar:
        reader.verify(bar.update)
    print(f"{printable(str(reader.path))} is intact: {readable_size(total)} in {_count(len(reader.files), 'file')}.")


def _export(arguments: argparse.Namespace) -> None:
    from gan_zero.checkpoint import Reader
    from gan_zero.checkpoint.adapter import export_from_checkpoint
    from gan_zero.checkpoint.export import export
    from gan_zero.checkpoint.paths import locate

    reader = Reader(arguments.checkpoint, weights_only=not arguments.trust)
    ema = arguments.ema if arguments.ema_of is None else arguments.ema_of
    if (name := arguments.adapter) is not None:
        options = {"submodule": arguments.submodule, "ema": ema, "overwrite": arguments.force}
        export_from_checkpoint(reader, arguments.output, name, **options)
        print(f'Wrote the adapter "{printable(name)}" to {printable(arguments.output)}.')
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        export(
            reader,
            arguments.output,
            submodule=arguments.submodule,
            ema=ema,
            optimizers=not arguments.no_optimizers,
            overwrite=arguments.force,
            progress=not arguments.quiet,
        )
    for warning in caught:
        print(f"gan-zero: {printable(str(warning.message))}", file=sys.stderr)
    print(f"Wrote {printable(arguments.output)} ({readable_size(locate(arguments.output).stat().st_size)}).")


def _fine_tuning_rows(model: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if frozen := model.get("frozen"):
        networks = ", ".join(dict.fromkeys(key.split(".")[0] if "." in key else "the root" for key in frozen))
        elements = sum(math.prod(entry["shape"]) for entry in frozen.values())
        yield "left out", f"{_count(len(frozen), 'frozen weight')} of {networks}, with {elements:,} elements"
    for adapter in model.get("adapters", ()):
        yield "adapter", f'"{adapter["name"]}" in {adapter["network"] or "the root"}'


def _contents(reader: "Reader") -> list[tuple[Any, ...]]:
    groups = collections.defaultdict(list)
    for key, info in reader.tensors.items():
        kind, _, rest = key.partition("/")
        if kind == "weights":
            label = f"weights of {rest.split('.')[0] if '.' in rest else 'the root'}"
        elif kind == "ema":
            label = f"EMA of {unquote(rest.split('/')[0]) or 'the root'}"
        elif kind == "sums":
            label = f"accumulated gradients of {unquote(rest.split('/')[0])}"
        elif kind == "optimizer":
            label = f"optimizer state {unquote(rest.split('/')[0])}"
        else:
            label = "buffers of all ranks" if kind == "buffers" else kind
        groups[label].append(info)
    return [
        (
            label,
            len(infos),
            f"{sum(i.numel for i in infos):,}",
            readable_size(sum(i.nbytes for i in infos)),
            _dtypes(infos),
        )
        for label, infos in groups.items()
    ]


def _player_row(name: str, player: dict[str, Any]) -> tuple[Any, ...]:
    groups = player["param_groups"]
    steps = sorted({int(step) for step in _numbers(player["state"].values(), "step")})
    return (
        name,
        player["class"].rpartition(".")[2],
        sum(len(group["params"]) for group in groups),
        ", ".join(dict.fromkeys(f"{rate:g}" for rate in _numbers(groups, "lr"))) or "-",
        f"{steps[0]} to {steps[-1]}" if len(steps) > 1 else steps[0] if steps else "-",
        player.get("skipped", 0),
    )


def _numbers(entries: Iterable[Any], key: str) -> Iterator[float]:
    """Yield the numbers under `key`, and pass over other values: an optimizer may keep anything there."""
    for entry in entries:
        with contextlib.suppress(LookupError, TypeError, ValueError, OverflowError, RuntimeError):
            if math.isfinite(number := float(entry[key])):
                yield number


def _print_table(rows: list[tuple[Any, ...]]) -> None:
    for line in align([[str(cell) for cell in row] for row in rows]):
        print(f"  {line}")


def _dtypes(infos: "list[TensorInfo]") -> str:
    return ", ".join(dict.fromkeys(str(info.dtype).removeprefix("torch.") for info in infos))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
