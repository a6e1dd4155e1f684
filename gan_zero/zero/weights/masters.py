"""Keeping weights and their masters alike. A master is an fp32 copy, or an offloaded one, or both.

Version counters miss edits through `.data`, so an element counts as edited if its master no longer rounds to it.
Offloaded masters go to the device for that comparison, and only a flag for each bucket comes back.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gan_zero import torch_private
from gan_zero.zero.layout import Slot
from gan_zero.zero.offload import Span, copy_stream, spans_of

_Pairs = tuple[list[Tensor], list[Tensor]]  # Masters, and their weights.


def with_edits(precise: Tensor, rounded: Tensor) -> Tensor:
    """Return `precise`, but for the elements of `rounded` that it does not round to."""
    rounded = rounded.to(precise.device, non_blocking=precise.is_cuda)
    if rounded.dtype == precise.dtype:
        return rounded
    return torch.where(precise.to(rounded.dtype) == rounded, precise, rounded)


def is_offloaded(master: Tensor, weight: Tensor) -> bool:
    return master.is_cpu and weight.is_cuda


def take_edits(slots: Sequence[Slot]) -> None:
    """Carry the user's edits of the weights over to the masters, which the host may then write."""
    others, (masters, weights) = _sorted_out(slots)
    for master, weight in zip(*others, strict=True):
        master.copy_(with_edits(master, weight))
    if edited := find_edits(masters, weights):
        stream = copy_stream(weights[0].device)
        for span, copy in stream.to_device(edited):
            for master, weight in zip(span.views(copy), span.pick(weights), strict=True):
                master.copy_(with_edits(master, weight))
            stream.to_host(copy, span.covering)
        stream.wait()


def find_edits(masters: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Span]:
    """Return the buckets of these offloaded masters in which a weight was edited. It reads the device once."""
    if not masters:
        return []
    stream, spans, flags = copy_stream(weights[0].device), spans_of(masters), []
    for span, copy in stream.to_device(spans):
        expected = copy.to(weights[span.places[0]].dtype)
        torch_private.foreach_copy_(span.views(found := expected.clone()), span.pick(weights))
        bits = torch.int16 if found.itemsize == 2 else torch.int32  # As floats, NaN would differ and -0.0 would not.
        flags.append((found.view(bits) != expected.view(bits)).any())
    differs = stream.to_host(torch.stack(flags))
    stream.wait()
    return [span for span, flag in zip(spans, differs.tolist(), strict=True) if flag]


def give_updates(slots: Sequence[Slot]) -> None:
    """Copy the masters to the weights."""
    others, (masters, weights) = _sorted_out(slots)
    if masters:
        for span, copy in copy_stream(weights[0].device).to_device(spans_of(masters)):
            torch_private.foreach_copy_(span.pick(weights), span.views(copy))
    stream = None
    for master, weight in zip(*others, strict=True):
        if master.is_cuda and weight.is_cpu:  # Only the weight is offloaded.
            stream = copy_stream(master.device)
            stream.to_host(master.to(weight.dtype), weight)
        else:
            weight.copy_(master)
    if stream is not None:
        stream.wait()


def _sorted_out(slots: Sequence[Slot]) -> tuple[_Pairs, _Pairs]:
    """Split the masters that are apart from their weights into two lists, the second for the offloaded ones."""
    found: tuple[_Pairs, _Pairs] = ([], []), ([], [])
    for slot in slots:
        if slot.master is not slot.weight:
            assert slot.master is not None and slot.weight is not None
            masters, weights = found[is_offloaded(slot.master, slot.weight)]
            masters.append(slot.master)
            weights.append(slot.weight.detach())
    return found
