"""Stage 3: a traced, scripted or exported network reads its weights without Python, so they must be whole."""

import contextlib
import functools
import gc
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch

from gan_zero import torch_private
from gan_zero.patching import patched
from gan_zero.zero.stage3.shard import SHARD, Shard, State

HOW_TO_EXPORT = (
    "A network whose weights are sharded at stage 3 can't be traced, scripted or exported. Enter "
    "`with gan_zero.gathered(network):` on every rank, and export or copy it there, on any rank."
)


def refuse_export() -> NoReturn:
    """Raise the error that says how to export a sharded network."""
    raise RuntimeError(HOW_TO_EXPORT)


def require_not_exporting() -> None:
    """Raise that error if torch is tracing or exporting now."""
    if torch_private.is_exporting():
        refuse_export()


@functools.cache
def watch_torch_export() -> None:
    """Have `torch.export` raise that error before it starts the compiler, which would bury it in its own."""

    def check(module: torch.nn.Module) -> None:
        if any(SHARD in vars(param) and not vars(param)[SHARD].is_unsharded for param in module.parameters()):
            refuse_export()

    torch_private.before_export(check)


@contextlib.contextmanager
def noticing_torchscript(shards: Sequence[Shard]) -> Iterator[list[Shard]]:
    """Yield a list that afterwards holds those of these pinned weights that a new TorchScript module still shares."""
    shared: list[Shard] = []
    if not shards or not hasattr(torch.jit, "ScriptModule"):
        yield shared
        return
    made, initialize = list[weakref.ref[Any]](), torch.jit.ScriptModule.__init__

    def note_and_initialize(module: Any, /, *args: Any, **kwargs: Any) -> None:
        made.append(weakref.ref(module))
        initialize(module, *args, **kwargs)

    with patched(torch.jit.ScriptModule, __init__=note_and_initialize):  # No hook of torch's reports a new one.
        yield shared
    if made:
        gc.collect()  # Tracing leaves modules behind in cycles.
        found = {id(param) for each in made if (module := each()) is not None for param in module.parameters()}
        ending = (shard for shard in shards if shard.state is State.GATHERED and shard.states.count(shard.state) == 1)
        shared += [shard for shard in ending if id(shard.param) in found]
    if shared:
        warnings.warn(
            f"Stage 3 keeps {shared[0].name} and its network whole from now on, because a TorchScript module shares "
            "them. Delete that module before leaving `gathered`, or trace a `copy.deepcopy` of the network.",
            stacklevel=2,
        )
