"""Saving and loading the partial sums of `accumulate`. `checkpoint.sums` describes their parts.

A save reduces nothing, so it changes no bit of the run. On the same layout each rank takes its own parts back. On any
other, it adds up all the parts for the elements that it owns.
"""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gan_zero.checkpoint import CheckpointError, Piece, Reader, Snapshot
from gan_zero.checkpoint.sums import SUMS, SavedSum, local_key, reduced_key, saved_sums
from gan_zero.comm import collectives
from gan_zero.zero.gradients import fp32_sums
from gan_zero.zero.gradients.all_reduce import Gradients
from gan_zero.zero.gradients.partial_sums import PartialSum, as_gradient
from gan_zero.zero.gradients.reduce_scatter import ShardedGradients
from gan_zero.zero.gradients.storage import Parts, PendingGradient
from gan_zero.zero.layout import Slot, mask_of, widened
from gan_zero.zero.state import ShardedState
from gan_zero.zero.state_dict.model_entries import flat
from gan_zero.zero.tensor import storage_of


def add_sums(state: ShardedState, snapshot: Snapshot) -> None:
    """Add this rank's parts of each partial sum to a snapshot. Collective, if there is one."""
    if not state.sums:
        return
    if isinstance(state.gradients, ShardedGradients):
        state.gradients.wait_for_copies()
    snapshot.state[SUMS] = {label: total.progress() | {"layout": _layout(state)} for label, total in state.sums.items()}
    for label, total in state.sums.items():
        parts = {state.slots[param]: parts_of(gradient) for param, gradient in total.gradients.items()}
        own = mask_of(slot for slot, each in parts.items() if each.reduced is not None or each.local is None)
        sharded = state.group.agree(f'saving the gradients that phase "{label}" has accumulated', own)
        for slot in state.slots.values():
            each, shape = parts.get(slot, Parts()), tuple(slot.shape)
            if each.local is not None:
                local = each.local.detach().to_dense()
                data = flat(functools.partial(local.reshape, -1), local.is_contiguous())
                snapshot.pieces.append(Piece(local_key(label, state.group.rank, slot.name), shape, 0, data))
            if slot.bit & sharded and slot.size:
                data = torch.zeros(slot.size, dtype=widened(slot.param.dtype)) if each.reduced is None else each.reduced
                key = reduced_key(label, state.group.replicas.rank, slot.name)
                snapshot.pieces.append(Piece(key, shape, slot.start, data))


def load_sums(state: ShardedState, reader: Reader) -> None:
    """Replace the partial sums with those of a checkpoint. Collective."""
    state.sums.clear()
    if SUMS not in reader.sections:
        return
    slots = {slot.name: slot for slot in state.slots.values()}
    with state.group.together("loading the accumulated gradients", error_type=CheckpointError):
        found = [
            (saved, {slots[name]: _read_parts(state, saved, slots[name]) for name in saved.shapes})
            for saved in saved_sums(reader)
            if _fits(saved.label, saved.shapes, {name: slot.param for name, slot in slots.items()})
        ]
    for saved, parts in found:
        gradients: dict[Tensor, Tensor] = {
            slot.param: gradient_of(state.gradients, slot, parts.pop(slot))
            for slot in state.slots.values()
            if parts.get(slot) is not None
        }
        state.sums[saved.label] = PartialSum.from_progress(saved.progress, gradients)


def save_whole_sums(sums: Mapping[str, PartialSum], model: nn.Module) -> dict[str, Any]:
    """Return sums whose gradients are whole, and alike on all ranks, as an ordinary checkpoint holds them."""
    names: dict[Tensor, str] = {param: name for name, param in model.named_parameters()} if sums else {}
    return {
        label: total.progress()
        | {"gradients": {names[p]: each.to("cpu", copy=True) for p, each in total.gradients.items() if p in names}}
        for label, total in sums.items()
    }


def load_whole_sums(sums: dict[str, PartialSum], saved: Mapping[str, Any], model: nn.Module) -> None:
    """Replace `sums` with what `save_whole_sums` returned. Each rank contributes the whole gradient to the mean."""
    sums.clear()
    for label, entry in saved.items():
        params, gradients = dict(model.named_parameters()), entry["gradients"]
        if _fits(label, {name: tuple(each.shape) for name, each in gradients.items()}, params):
            loaded: dict[Tensor, Tensor] = {params[n]: as_gradient(params[n], each) for n, each in gradients.items()}
            sums[label] = PartialSum.from_progress(entry, loaded)


def _fits(label: str, shapes: Mapping[str, tuple[int, ...]], params: Mapping[str, Tensor]) -> bool:
    """Return whether the model has a parameter for each of a saved sum's gradients, and warn if not."""
    for name, shape in shapes.items():
        if name not in params or params[name].shape != shape:
            warnings.warn(
                f'The gradients that phase "{label}" had accumulated are not loaded, because the model has no {name} '
                f"of shape {shape}. The phase starts a new sum.",
                stacklevel=1,
            )
            return False
    return True


def _layout(state: ShardedState) -> dict[str, int]:
    return {"stage": state.settings.stage, "ranks": state.group.size, "replicas": state.group.replicas.size}


def parts_of(gradient: Tensor) -> Parts:
    """Return what this rank holds of the gradient in a `p.grad`."""
    storage = storage_of(gradient)
    return storage.parts if isinstance(storage, PendingGradient) else Parts(fp32_sums.precise(gradient))


def _read_parts(state: ShardedState, saved: SavedSum, slot: Slot) -> Parts | None:
    """Read what this rank is to hold of a gradient, which may be nothing. A `reduced` part is on all ranks or none."""
    if saved.layout != _layout(state):
        return Parts(reduced=saved.read(slot.name, slot.start, slot.size))
    reader, parts = saved.reader, Parts(replicas_differ=state.group.replicas.size > 1)
    if (key := local_key(saved.label, state.group.rank, slot.name)) in reader.tensors:
        parts.local = as_gradient(slot.param, reader.read(key))
    if (key := reduced_key(saved.label, state.group.replicas.rank, slot.name)) in reader.tensors:
        parts.reduced = torch.empty(slot.size, dtype=reader.tensors[key].dtype, device="cpu")
        reader.read_into(key, slot.start, parts.reduced)
    return None if parts.local is None and parts.reduced is None else parts


def gradient_of(owner: Gradients, slot: Slot, parts: Parts | None) -> Tensor:
    """Return the tensor for `p.grad` that holds these parts. Collective where gradients are not sharded."""
    assert parts is not None
    if parts.reduced is None:
        assert parts.local is not None
        return parts.local
    local = None if parts.local is None else fp32_sums.precise(parts.local)
    if isinstance(owner, ShardedGradients) and slot.sliced:
        storage = PendingGradient(slot, owner, local)
        storage.parts.reduced = None if slot.master is None else parts.reduced.to(slot.master)
        storage.parts.replicas_differ, storage.parts.shared_since = parts.replicas_differ, 0
        return storage.tensor(slot)
    whole = collectives.gather_uneven(owner.group.shards, parts.reduced, slot.start, slot.shape, owner.device)
    return as_gradient(slot.param, whole if local is None else whole + local)
