"""Finding the repeated blocks that `recompute` should name, from what each module's forward leaves allocated."""

import collections
import functools
import re
from collections.abc import Iterable, Iterator, Mapping

from torch import nn

from gan_zero.recomputation.modules import recomputed_in
from gan_zero.schedule import Phase, ScheduleError

_LARGEST_SHARE = 1 / 8  # Of a network's activations. Backward holds one block's, so a larger one is looked into.
_SMALLEST_SHARE = 1 / 2000


def find_blocks(model: nn.Module, kept: Mapping[nn.Module, int]) -> tuple[str, ...]:
    """Return patterns for the blocks of a phase. `kept` has the bytes of each module that built a graph in it."""
    paths = {module: path.replace("._orig_mod", "") for path, module in model.named_modules()}
    blocks = dict.fromkeys(_blocks_in(model, kept, 0))

    @functools.cache
    def matches_only_blocks(pattern: str) -> bool:
        try:
            return blocks.keys() >= set(matching(model, [pattern]))
        except ScheduleError:  # It matches a list of modules.
            return False

    patterns: dict[str, None] = {}
    for block in blocks:
        parts = paths[block].split(".")
        for index in reversed(range(len(parts))):  # A number becomes `*`, unless that would match other modules.
            wider = [*parts[:index], re.sub(r"\d+", "*", parts[index]), *parts[index + 1 :]]
            if wider != parts and matches_only_blocks(".".join(wider)):
                parts = wider
        patterns[".".join(parts)] = None
    return tuple(patterns)


def matching(model: nn.Module, patterns: Iterable[str]) -> list[nn.Module]:
    """Return the modules that a phase with these patterns would recompute."""
    return recomputed_in(Phase(name="any", recompute=tuple(patterns)), model)


def _blocks_in(parent: nn.Module, kept: Mapping[nn.Module, int], total: int) -> Iterator[nn.Module]:
    """Yield the outermost blocks below a module. `total` is the bytes of the network that it is in, or 0."""
    children = list(parent.children())
    is_list = isinstance(parent, nn.Sequential | nn.ModuleList | nn.ModuleDict)
    kinds = collections.Counter(map(type, children))
    blocks = [
        child
        for child in children
        if total and child in kept and list(child.children()) and (is_list or kinds[type(child)] > 1)
    ]
    # All are treated alike, so that one pattern names them.
    largest = max((kept[block] for block in blocks), default=0)
    for child in children:
        inner = list(_blocks_in(child, kept, total or kept.get(child, 0)))
        if child not in blocks or (inner and largest > total * _LARGEST_SHARE):
            yield from inner
        elif largest > total * _SMALLEST_SHARE:
            yield child
