"""Whole weights, at any stage. These functions also take a module that no `GANZero` trains."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from gan_zero import torch_private
from gan_zero.comm import collectives
from gan_zero.comm.calls import Priority
from gan_zero.comm.group import Group
from gan_zero.uncompiled import uncompiled, uncompiled_context
from gan_zero.zero.buffers.broadcast import Buffers
from gan_zero.zero.gradients.bare_backward import BareBackwards
from gan_zero.zero.registry import finish_checks, group_of
from gan_zero.zero.stage3 import compiled
from gan_zero.zero.stage3.coordinator import holder_of
from gan_zero.zero.stage3.exporting import noticing_torchscript
from gan_zero.zero.stage3.parameter import shard_of
from gan_zero.zero.stage3.saved_tensors import SavingByReference
from gan_zero.zero.stage3.shard import Shard, State
from gan_zero.zero.stage3.weights import shards_of
from gan_zero.zero.state_dict.detached import weight_behind, with_values
from gan_zero.zero.state_dict.modules import map_tensors, state_dict_of
from gan_zero.zero.state_dict.on_demand import serving_reads
from gan_zero.zero.weights import arrival


@uncompiled
def full_state_dict(module: nn.Module) -> dict[str, Any]:
    """Return a copy of the plain state dict, on the CPU. Sharded weights are gathered one tensor at a time.

    If all ranks call it, rank 0 gets the copy, and the others an empty dict. A rank that calls it alone gets the copy.
    """
    finish_checks(module)
    group, what = group_of(module), "gan_zero.full_state_dict(module)"
    if not group.is_connected:  # Then nothing is sharded, and connecting would need the other ranks.
        return _copy_of(state_dict_of(module)) if group.rank == 0 else collections.OrderedDict()
    if group.try_agree(what, priority=Priority.READING) is None:
        return _copy_of(state_dict_of(module))
    with group.together(what), serving_reads(module, group):
        entries = state_dict_of(module)
        return _copy_of(entries) if group.rank == 0 else collections.OrderedDict()


def _copy_of(entries: dict[str, Any]) -> dict[str, Any]:
    copies = map_tensors(entries, lambda tensor: copy_to_host(weight_behind(tensor)))
    state = collections.OrderedDict(
        (key, copies[key] if key in copies else with_values(value)) for key, value in entries.items()
    )
    if (metadata := torch_private.metadata_of(entries)) is not None:
        torch_private.set_metadata(state, metadata)
    return state


@uncompiled
def barrier(module: nn.Module) -> None:
    """Wait for all ranks that train this module, and meanwhile serve those that read its sharded state. Collective."""
    group_of(module).agree("gan_zero.barrier(module)")


def copy_to_host(tensor: Tensor) -> Tensor:
    """Return a copy of a tensor on the CPU. A sharded weight is gathered."""
    whole = tensor if (shard := shard_of(tensor)) is None else holder_of(shard).fetch(shard)
    return whole.detach().to("cpu", copy=True)


@uncompiled_context
def gathered(module: nn.Module) -> Iterator[None]:
    """A context in which the module's weights are whole, so that any one rank may use them. Collective.

    Edits are kept. If the ranks edit differently, all end up with rank 0's values.
    """
    finish_checks(module)
    group = group_of(module)
    with whole_weights(module, group, "gan_zero.gathered(module)"):
        shards = shards_of(module.parameters())
        with noticing_torchscript(shards) as scripted:
            yield
        # With no timeout: a rank may spend minutes on pictures.
        if kept := group.select("leaving gan_zero.gathered(module)", shards, lambda each: each in scripted, on="any"):
            holder_of(shards[0]).make_persistent(kept)
        if ending := [shard for shard in shards if shard.state is State.GATHERED]:
            held = group.select("finding the views that outlast gathered", ending, _has_views, on="any")
            holder_of(shards[0]).keep_referenced(held)
        collectives.broadcast(group, module.parameters())


def _has_views(shard: Shard) -> bool:
    """Whether any tensor shares an unsharded weight's values, beside the parameter and the shard's own."""
    return torch_private.count_sharers(shard.param) > 2


@contextlib.contextmanager
def whole_weights(module: nn.Module, group: Group, what: str) -> Iterator[None]:
    """A context like `gathered`, which leaves it to the caller to keep the ranks' weights alike. Collective."""
    with _pinned(module, group, what), BareBackwards.unwatched(), Buffers.suspended():
        yield


@contextlib.contextmanager
def _pinned(module: nn.Module, group: Group, what: str) -> Iterator[None]:
    group.meet(what)
    arrival.wait_for(module.parameters())
    if not (shards := shards_of(module.parameters())):
        yield
        return
    coordinator = holder_of(shards[0])
    released_later = any(not shard.is_pinned for shard in shards)
    coordinator.pin(shards)
    try:
        saving = SavingByReference(coordinator) if released_later else contextlib.nullcontext()
        with compiled.as_plain_model(module), saving:
            yield
    finally:
        coordinator.unpin(shards)
