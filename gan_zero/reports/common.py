"""Finding the run that a report is about, describing its settings, and saving a picture."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from gan_zero.text import printable
from gan_zero.zero import registry
from gan_zero.zero.state import ShardedState

Exchange = Callable[[Any], list[Any]]  # Takes this rank's value, and returns every rank's.
SHOWN_SETTINGS = ("stage", "precision", "offload_optimizer", "offload_parameters", "keep_whole")  # By `describe_setup`.
MOST_RANKS_LISTED = 8  # A table of more ranks sums them up.


def find_run(module: nn.Module, function: str, hint: str = "") -> tuple[ShardedState, Exchange]:
    """Return the state that trains a module, and an exchange among its ranks. `function` is the user's call."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"`{function}` takes the module that is being trained, not a {type(module).__name__}.")
    if (state := registry.find(module)) is None:
        raise ValueError(
            f"Nothing shards this module. Call `{function}` during `fit` under `GANZeroStrategy`, or after building "
            f"a `GANZero` on the module.{hint}"
        )
    return state, functools.partial(registry.group_of(module).meet, f"gan_zero.{function}(module)")


def shard_size_of(state: ShardedState) -> int | None:
    """Return how many ranks share one copy of the state, or `None` if all do."""
    return state.group.shards.size if state.group.replicas.size > 1 else None


def describe_setup(world_size: int, settings: Any, shard_size: int | None) -> str:
    """Return the end of a report's heading, such as "2 ranks: stage 2, 32-true"."""
    options = [f"shard_size={shard_size}"] if shard_size and settings.stage else []
    for name in ("offload_optimizer", "offload_parameters", *["keep_whole"] * (settings.stage == 3)):
        if value := getattr(settings, name):
            options.append(name if value is True else printable(f"{name}={list(value)}"))
    ranks = f"{world_size} rank{'s' * (world_size > 1)}"
    return f"{ranks}: {', '.join([f'stage {settings.stage}', settings.precision, *options])}"


def require_one_of(name: str, value: str | None, allowed: Sequence[str | None]) -> None:
    if value not in allowed:
        raise ValueError(f"There is no {name} {value!r}. Use one of: {', '.join(filter(None, allowed))}.")


@contextlib.contextmanager
def needing_matplotlib() -> Iterator[None]:
    """Say what to install, if an import in this block fails."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("Drawing the report needs matplotlib. Run `pip install matplotlib`.") from error


def save_figure(figure: Any, path: str | os.PathLike[str]) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
