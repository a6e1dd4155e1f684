"""Copying a bucket's gradients into the one buffer that a collective sends."""

import itertools
from collections.abc import Container

import torch
from torch import Tensor

from gan_zero import torch_private
from gan_zero.zero.gradients import fp32_sums
from gan_zero.zero.layout import Bucket, Slot, widened
from gan_zero.zero.streams import record_use


@torch.no_grad()
def pack_flat(
    gradients: dict[Slot, Tensor], summed: Container[Slot], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Copy whole gradients into one buffer, and those of its dtype move into it. The `summed` give their fp32 sums."""
    flat = torch.empty(sum(slot.shape.numel() for slot in gradients), dtype=dtype, device=device)
    views = _views(flat, gradients)
    values = [fp32_sums.precise(each) if slot in summed else each for slot, each in gradients.items()]
    torch_private.foreach_copy_(views, values)
    record_use(gradients.values(), device)
    for gradient, view in zip(gradients.values(), views, strict=True):
        if gradient.dtype == dtype:
            gradient.data = view
    return flat


@torch.no_grad()
def unpack_flat(gradients: dict[Slot, Tensor], summed: Container[Slot], flat: Tensor) -> None:
    """Give the gradients what their buffer now holds, unless they lie in it."""
    if flat.dtype == (dtype := next(iter(gradients)).param.dtype):
        return
    converted = _views(flat.to(dtype), gradients)
    for (slot, gradient), view, total in zip(gradients.items(), converted, _views(flat, gradients), strict=True):
        gradient.data = view
        if slot in summed:
            fp32_sums.attach(gradient, total.float())


def _views(flat: Tensor, gradients: dict[Slot, Tensor]) -> list[Tensor]:
    """Cut a buffer into a view for each gradient, in that one's memory format, which fused optimizers need."""
    spans = flat.split([slot.shape.numel() for slot in gradients])
    return [
        span.view(slot.shape)
        if gradient.is_contiguous()
        else span.as_strided(slot.shape, torch.empty_like(gradient, device="meta").stride())
        for (slot, gradient), span in zip(gradients.items(), spans, strict=True)
    ]


def pack_rows(bucket: Bucket, gradients: list[Tensor | None], ranks: int, device: torch.device) -> Tensor:
    """Make one row for each rank, laid out like its partition of the bucket. Missing gradients count as zeros."""
    flat = [None if gradient is None else gradient.reshape(-1) for gradient in gradients]
    dtype = bucket.slots[0].param.dtype
    if any(gradient is not None and gradient.dtype != dtype for gradient in flat):  # Some are fp32 sums.
        dtype = widened(dtype)
    if bucket.flat is None:
        return _pack_partitions(bucket, flat, ranks, torch.empty(0, dtype=dtype, device=device))
    lengths = [end - offset for offset, end in itertools.pairwise([*bucket.offsets, len(bucket.flat)])]
    gaps = [length - (0 if each is None else len(each)) for each, length in zip(flat, lengths, strict=True)]
    zeros, spans = torch.zeros(max(gaps), dtype=dtype, device=device), []
    for gradient, gap in zip(flat, gaps, strict=True):
        if gradient is not None:
            spans.append(gradient)
        if gap:
            spans.append(zeros[:gap])
    return torch.cat(spans).view(ranks, -1)


def _pack_partitions(bucket: Bucket, gradients: list[Tensor | None], ranks: int, like: Tensor) -> Tensor:
    """Do `pack_rows` for stage 3. Torch cuts each tensor into equal chunks, so one with longer partitions is padded."""
    shares = [len(slot.deepspeed_param.ds_tensor) for slot in bucket.slots]
    lengths = {
        place: share * ranks
        for place, (gradient, share) in enumerate(zip(gradients, shares, strict=True))
        if gradient is None or gradient.dtype != like.dtype or -(-len(gradient) // ranks) != share
    }
    padded = dict(zip(lengths, like.new_zeros(sum(lengths.values())).split(list(lengths.values())), strict=True))
    if present := {place: gradient for place in padded if (gradient := gradients[place]) is not None}:
        torch_private.foreach_copy_(
            [padded[place][: len(each)] for place, each in present.items()], [*present.values()]
        )
    return torch_private.chunk_cat([padded.get(place, each) for place, each in enumerate(gradients)], 0, ranks)
