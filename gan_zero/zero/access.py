"""Whole weights, at any stage. Both functions also serve a module that no `GANZero` trains."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gan_zero.ranks import Ranks
from gan_zero.zero.comm import collectives
from gan_zero.zero.comm.channel import Channel
from gan_zero.zero.registry import timeout_of
from gan_zero.zero.weights.hooks import saving_by_reference
from gan_zero.zero.weights.parameter import shard_of


def full_state_dict(module: nn.Module) -> dict[str, Any]:
    """Collective: a copy of the plain state dict on rank 0's CPU, and an empty dict on the other ranks.

    Sharded weights are gathered one tensor at a time.
    """
    ranks = Ranks(timeout_of(module))
    ranks.meet("gan_zero.full_state_dict(module)")
    entries = module.state_dict(keep_vars=True)
    state: Any = collections.OrderedDict()
    copies: dict[int, Tensor] = {}  # Tied weights stay tied.
    for key, value in entries.items():
        if isinstance(value, Tensor) and id(value) not in copies:
            whole = value if (shard := shard_of(value)) is None else shard.store.fetch(shard)
            copies[id(value)] = whole.detach().to("cpu", copy=True) if ranks.rank == 0 else torch.empty(0)
            del whole
        if ranks.rank == 0:
            state[key] = copies.get(id(value), value)
    if ranks.rank == 0 and hasattr(entries, "_metadata"):
        state._metadata = entries._metadata
    return state


@contextlib.contextmanager
def gathered(module: nn.Module) -> Iterator[None]:
    """Collective: a context in which the module's weights are whole, so that any one rank may use them.

    Edits are kept. If the ranks edit differently, all end up with rank 0's values.
    """
    with whole_weights(module, "gan_zero.gathered(module)"):
        yield
        if dist.is_initialized() and dist.get_world_size() > 1:
            # No short timeout here: one rank may well spend minutes on pictures or metrics.
            Channel.current().agree("leaving gan_zero.gathered(module)")
            collectives.broadcast(module.parameters())


@contextlib.contextmanager
def whole_weights(module: nn.Module, what: str) -> Iterator[None]:
    Ranks(timeout_of(module)).meet(what)
    shards = [shard for param in module.parameters() if (shard := shard_of(param)) is not None]
    if not shards:
        yield
        return
    store = shards[0].store
    released_later = any(not shard.pins for shard in shards)
    store.pin(shards)
    try:
        with saving_by_reference(store) if released_later else contextlib.nullcontext():
            yield
    finally:
        store.unpin(shards)
