"""The collectives that move weights and gradients, over the default process group."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gan_zero.zero.comm.channel import Channel

_BROADCAST_BYTES = 2**24


def _function(name: str, older_name: str) -> Callable[..., Any]:
    return getattr(dist, name, None) or getattr(dist, older_name)


def start_reduce_scatter(rows: Tensor, dtype: torch.dtype) -> Callable[[], Tensor]:
    """Begin to sum row `r` of every rank's `rows` onto rank `r`. The returned function waits for this rank's sum."""
    if len(rows) == 1:
        return lambda: rows[0].to(dtype)
    if rows.is_cpu:
        # Gloo's reduce-scatter is a whole all-reduce and a copy: over twice as slow as exchanging the rows.
        received = torch.empty_like(rows)
        exchange: Any = dist.all_to_all_single(received, rows, async_op=True)

        def add_rows() -> Tensor:
            exchange.wait()
            total = received[0].to(dtype) + received[1]
            for row in received[2:]:
                total += row
            return total

        return add_rows
    total = torch.empty_like(rows[0])
    work = _function("reduce_scatter_single", "reduce_scatter_tensor")(total, rows.view(-1), async_op=True)

    def wait() -> Tensor:
        work.wait()
        return total.to(dtype)

    return wait


def start_all_gather(flat: Tensor) -> Any:
    """Begin to fill `flat` in place, each rank supplying its own equal share."""
    share = flat.view(dist.get_world_size(), -1)[dist.get_rank()]
    return _function("all_gather_single", "all_gather_into_tensor")(flat, share, async_op=True)


def assemble(piece: Tensor, start: int, shape: torch.Size, device: torch.device) -> Tensor:
    """The whole tensor, bit for bit, of which each rank holds the flat `piece` that begins at its `start`."""
    whole = torch.zeros(shape.numel(), dtype=piece.dtype, device=device)
    whole[start : start + piece.numel()] = piece
    if dist.get_world_size() > 1 and whole.numel():
        # Summed as integers: a float sum would turn -0.0 into 0.0.
        dist.all_reduce(whole.view(torch.int32 if whole.nbytes % 4 == 0 else torch.uint8))
    return whole.view(shape)


def broadcast(tensors: Iterable[Tensor]) -> None:
    """Give every rank the values of rank 0."""
    if dist.get_world_size() == 1:
        return
    by_device: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        if tensor.numel() and tensor.layout == torch.strided:
            # An expanded tensor can't be written to, but the elements that it repeats can.
            data = tensor.data[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
            by_device.setdefault(data.device, []).append(data)
    for device, group in by_device.items():
        dist._broadcast_coalesced(Channel.current().group_for(device), group, _BROADCAST_BYTES, 0)
