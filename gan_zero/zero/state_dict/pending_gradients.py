"""Saving and loading the gradients in `p.grad` that no step has used yet, as in the middle of an accumulation.

A checkpoint holds one copy of each, the mean over the ranks. A save leaves the run's own gradients as they are.
"""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from gan_zero.checkpoint import Deferred, Reader, Snapshot
from gan_zero.checkpoint.keys import gradient_key
from gan_zero.comm import collectives
from gan_zero.zero.gradients.reduce_scatter import ShardedGradients
from gan_zero.zero.gradients.storage import Parts
from gan_zero.zero.layout import Slot, parameters_of, widened
from gan_zero.zero.player import Player
from gan_zero.zero.state import ShardedState
from gan_zero.zero.state_dict.model_entries import flat, pieces_of
from gan_zero.zero.state_dict.sums import gradient_of, parts_of


@torch.no_grad()
def add_gradients(state: ShardedState, players: Collection[Player], snapshot: Snapshot) -> None:
    """Add this rank's part of these players' pending gradients to a snapshot. Collective."""
    if state.closed:
        return
    gradients, group, what = state.gradients, state.group, "saving the gradients that no step has used"
    if isinstance(gradients, ShardedGradients):
        gradients.wait_for_copies()
    slots = list(dict.fromkeys(slot for player in players for slot in player.runner.slots))
    parts = {slot: parts_of(g) for slot in gradients.unconsumed(slots) if (g := slot.param.grad) is not None}
    if not (slots := group.select(what, slots, parts.__contains__, on="any")):
        return
    parts = {slot: parts.get(slot, Parts()) for slot in slots}
    unreduced = set(
        group.select(what, slots, lambda s: parts[s].local is not None or parts[s].replicas_differ, on="any")
    )
    for slot, each in parts.items():
        data: Tensor | Deferred
        if slot not in unreduced and each.reduced is not None:
            data = each.reduced
        elif slot not in unreduced:
            data = torch.zeros(slot.size, dtype=widened(slot.param.dtype), device="cpu")
        elif group.size == 1 and each.local is not None and each.reduced is None:
            data = flat(functools.partial(slot.own, whole := each.local.detach().to_dense()), whole.is_contiguous())
        else:
            data = _own_part_of_mean(state, slot, each)
        snapshot.pieces.extend(pieces_of(gradient_key(slot.name), slot, data, group))


@torch.no_grad()
def load_gradients(player: Player, description: Mapping[str, Any], reader: Reader) -> None:
    """Give a player the pending gradients of the saved one: by name, or by position if the names differ. Collective."""
    slots = [player.slot_of(param) for param in parameters_of(player.optimizer)]
    names = [name for group in description.get("param_groups", ()) for name in group["params"]]
    if set(names) == {slot.name for slot in slots}:
        names = [slot.name for slot in slots]
    for slot, key in zip(slots, map(gradient_key, names), strict=False):
        if (saved := reader.tensors.get(key)) is not None and tuple(saved.shape) == slot.shape:
            own = torch.empty(slot.size, dtype=widened(slot.param.dtype), device="cpu")
            if slot.size:
                reader.read_into(key, slot.start, own)
            slot.param.grad = gradient_of(player.runner.gradients, slot, Parts(reduced=own))


def _own_part_of_mean(state: ShardedState, slot: Slot, parts: Parts) -> Tensor:
    """Return this rank's elements of a gradient that is not yet averaged, in host memory. Collective."""
    total = torch.zeros(slot.shape, dtype=widened(slot.param.dtype), device=state.device)
    if parts.local is not None:
        total.add_(parts.local).div_(state.group.size)
    if parts.reduced is not None:
        slot.own(total).add_(parts.reduced.to(total.device), alpha=1 / state.group.replicas.size)
    return slot.own(collectives.all_reduce(state.group, total)).to("cpu", copy=True)
