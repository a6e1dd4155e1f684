"""Stage 3: a traced, scripted or exported network reads its weights without Python, so they must be whole."""

import contextlib
import gc
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from gan_zero import torch_private
from gan_zero.zero.stage3.shard import Shard

HOW_TO_EXPORT = (
    "A network whose weights are sharded at stage 3 can't be traced, scripted or exported. Enter "
    "`with gan_zero.gathered(network):` on every rank, and export or copy it there, on any rank."
)


def refuse_export() -> NoReturn:
    raise RuntimeError(HOW_TO_EXPORT)


def require_not_exporting() -> None:
    if torch_private.is_exporting():
        refuse_export()


@contextlib.contextmanager
def noticing_torchscript(shards: Sequence[Shard]) -> Iterator[list[Shard]]:
    """Afterwards, the list holds those of these weights that a TorchScript module made meanwhile still shares."""
    counts = [torch_private.count_references(shard.param) for shard in shards]
    shared: list[Shard] = []
    yield shared
    # A graph or a view adds a reference too. The counts only spare most calls the search.
    if any(torch_private.count_references(shard.param) > count for shard, count in zip(shards, counts, strict=True)):
        gc.collect()  # Tracing leaves modules behind in cycles.
        modules: list[Any] = list(filter(torch_private.is_scripted, gc.get_objects()))
        found = {id(param) for module in modules for param in module.parameters()}
        shared += [shard for shard in shards if id(shard.param) in found and shard.pins == 1]
    if shared:
        warnings.warn(
            f"Stage 3 keeps {shared[0].name} and its network whole from now on, because a TorchScript module shares "
            "them. Delete that module before leaving `gathered`, or trace a `copy.deepcopy` of the network.",
            stacklevel=2,
        )
