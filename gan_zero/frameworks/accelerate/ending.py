"""Making the prepared models and optimizers whole again, before `end_training` destroys the process group."""

import collections
import gc
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gan_zero.comm.group import Group
from gan_zero.frameworks.accelerate.whole_weights import has_room
from gan_zero.frameworks.builder import GANZeroBuilder
from gan_zero.torch_private import tree_leaves
from gan_zero.zero.layout import HALF, parameters_of
from gan_zero.zero.optimizer import make_plain, player_of
from gan_zero.zero.stage3.parameter import shard_of
from gan_zero.zero.stage3.weights import unshard_model
from gan_zero.zero.state import ShardedState
from gan_zero.zero.tensor import ShardedTensor, gather_all

_WHAT = "accelerator.end_training()"
# What any `Accelerator` has prepared, in order. They all share the process group, so the first to end ends them all.
_prepared = weakref.WeakKeyDictionary[Any, list[weakref.ref[Any]]]()
_kept: list[Any] = []  # What stays sharded. A rank must still have its part when it serves the others at its exit.


def remember(*objects: GANZeroBuilder | nn.Module | Optimizer) -> None:
    """Note objects whose sharded values need the default process group."""
    if (group := Group()).size > 1:
        _prepared.setdefault(group.process_group, []).extend(map(weakref.ref, objects))


def make_whole() -> bool:
    """End all training, and give every rank whole weights and optimizer state, as far as it can.

    Returns whether nothing is left sharded. That takes all ranks, and enough memory.
    """
    if (group := Group()).size == 1 or not (references := _prepared.get(group.process_group)):
        return True
    gc.collect()
    found = [reference() for reference in references]
    if group.try_agree(_WHAT, priority=2) is None:  # Above that of `save_state`.
        _kept.extend(found)
        return False
    objects = list(dict.fromkeys(group.select(_WHAT, found, lambda each: each is not None, on="all")))
    builders = [each for each in objects if isinstance(each, GANZeroBuilder)]
    for builder in builders:
        builder.close()
    states = [(each, state) for each in builders if (state := each.state) is not None]
    # The main process may have cast its model, to save it.
    staying = dict(group.select(_WHAT, states, lambda pair: _has_no_plain_form(pair[1]), on="any"))
    fixed = {param for state in staying.values() for param in state.slots}
    networks = [each for each in objects if isinstance(each, nn.Module) and fixed.isdisjoint(each.parameters())]
    optimizers = [
        each
        for each in objects
        if isinstance(each, Optimizer) and player_of(each) and fixed.isdisjoint(parameters_of(each))
    ]
    sharded: list[Tensor] = [param for param in nn.ModuleList(networks).parameters() if shard_of(param)]
    for optimizer in optimizers:
        sharded += [each for each in tree_leaves(list(optimizer.state.values())) if isinstance(each, ShardedTensor)]
    if group.agree(_WHAT, not _fit(sharded, group.size)):
        _kept.extend(objects)
        return False
    for optimizer in optimizers:
        for param in filter(optimizer.state.__contains__, parameters_of(optimizer)):
            optimizer.state[param] = gather_all(optimizer.state[param])
        make_plain(optimizer)
    for network in networks:
        unshard_model(network)
    for builder in (each for each in builders if each not in staying):
        builder.forget()
    _kept.extend(staying)
    return not staying


def _has_no_plain_form(state: ShardedState) -> bool:
    """Return whether a checkpoint of this state has masters or averages, which plain modules would lose."""
    return bool(state.averages) or any(slot.player and slot.param.dtype in HALF for slot in state.slots.values())


def _fit(tensors: Iterable[Tensor], ranks: int) -> bool:
    """Return whether these tensors, whole, have room on their devices."""
    sizes = collections.Counter[torch.device]()
    for tensor in tensors:
        sizes[tensor.device] += tensor.nbytes
    return all(has_room(device, size, ranks) for device, size in sizes.items())
