"""The collectives that move weights and gradients. Precede each with an agreement, such as `group.agree(what)`."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gan_zero import activity, launch_order, torch_private
from gan_zero.comm.group import Group
from gan_zero.comm.subgroups import Ranks

SUM, MAX = dist.ReduceOp.SUM, dist.ReduceOp.MAX
_BROADCAST_BYTES = 2**24


def _function(name: str, older_name: str) -> Callable[..., Any]:
    """A function of `torch.distributed` that has been renamed."""
    return getattr(dist, name, None) or getattr(dist, older_name)


class Started:
    """A collective that has been started on `tensor`, and that no later one can overtake on the GPU.

    If NCCL does not see to that, the current stream waits for it. The host goes on, but the GPU loses the overlap.
    """

    def __init__(self, work: Any, tensor: Tensor, purpose: activity.Wait) -> None:
        self._work, self._purpose = work, purpose
        if tensor.is_cuda and not launch_order.is_kept_by_nccl():
            self.wait()

    def wait(self) -> None:
        """Wait for the result. On a GPU only the current stream does."""
        with activity.waiting(self._purpose):
            self._work.wait()


def _others_share(group: Ranks, tensor: Tensor) -> float:
    """Return the bytes that each rank sends when a ring scatters or gathers this tensor."""
    return tensor.nbytes * (group.size - 1) / group.size


def all_reduce(group: Ranks, tensor: Tensor, operation: Any = SUM, *, purpose: activity.Wait = "reduce") -> Tensor:
    """Reduce the tensor over the ranks, in place, and return it."""
    if group.size > 1:
        with activity.sending(purpose, 2 * _others_share(group, tensor)), activity.waiting(purpose):
            dist.all_reduce(tensor, operation, group.process_group)
    return tensor


def start_all_reduce(group: Ranks, tensor: Tensor) -> Started:
    """Begin to sum in place."""
    with activity.sending("reduce", 2 * _others_share(group, tensor)):
        return Started(dist.all_reduce(tensor, group=group.process_group, async_op=True), tensor, "reduce")


def start_reduce_scatter(group: Ranks, rows: Tensor, dtype: torch.dtype) -> Callable[[], Tensor]:
    """Begin to sum row `r` of every rank's `rows` onto rank `r`. The returned function waits for this rank's sum."""
    if len(rows) == 1:
        return lambda: rows[0].to(dtype)
    if rows.is_cpu:
        # Gloo's reduce-scatter is a whole all-reduce and a copy: over twice as slow as exchanging the rows.
        received = torch.empty_like(rows)
        with activity.sending("reduce", _others_share(group, rows)):
            work = dist.all_to_all_single(received, rows, group=group.process_group, async_op=True)
            exchange = Started(work, rows, "reduce")

        def add_rows() -> Tensor:
            exchange.wait()
            total = received[0].to(dtype) + received[1]
            for row in received[2:]:
                total += row
            return total

        return add_rows
    total, reduce_scatter = torch.empty_like(rows[0]), _function("reduce_scatter_single", "reduce_scatter_tensor")
    with activity.sending("reduce", _others_share(group, rows)):
        work = reduce_scatter(total, rows.view(-1), group=group.process_group, async_op=True)
        reduction = Started(work, rows, "reduce")

    def wait() -> Tensor:
        reduction.wait()
        return total.to(dtype)

    return wait


def start_all_gather(group: Ranks, flat: Tensor, all_gather: Callable[..., Any] | None = None) -> list[Started]:
    """Begin to fill `flat` in place, each rank supplying its own equal share. `all_gather` replaces torch's."""
    rows, ranks = flat.view(group.size, -1), group.process_group
    with activity.sending("gather", _others_share(group, flat)):
        # Gloo's all-gather goes through a buffer, which takes up to four times as long. But among more ranks its ring
        # crosses between nodes less often than broadcasts do.
        if flat.is_cpu and group.size == 2:
            works = [dist.broadcast(row, group=ranks, async_op=True, group_src=rank) for rank, row in enumerate(rows)]
        else:
            all_gather = all_gather or _function("all_gather_single", "all_gather_into_tensor")
            works = [all_gather(flat, rows[group.rank], group=ranks, async_op=True)]
        return [Started(work, flat, "gather") for work in works]


def gather_uneven(group: Ranks, piece: Tensor, start: int, shape: torch.Size, device: torch.device) -> Tensor:
    """The whole tensor, bit for bit, of which each rank holds the flat `piece` that begins at its `start`."""
    whole = torch.zeros(shape.numel(), dtype=piece.dtype, device=device)
    whole[start : start + piece.numel()] = piece
    if whole.numel():
        # Summed as integers: a float sum would turn -0.0 into 0.0.
        all_reduce(group, whole.view(torch.int32 if whole.nbytes % 4 == 0 else torch.uint8), purpose="gather")
    return whole.view(shape)


def all_to_all(group: Ranks, flat: Tensor, sent: list[int], received: list[int]) -> Tensor:
    """Send each rank its run of `flat`, and return the runs that they send here. The lists give the lengths."""
    result = flat.new_empty(sum(received))
    to_others = (sum(sent) - sent[group.rank]) * flat.element_size()
    with activity.sending("all_to_all", to_others), activity.waiting("all_to_all"):
        dist.all_to_all_single(result, flat, received, sent, group=group.process_group)
    return result


def broadcast(group: Group, tensors: Iterable[Tensor]) -> None:
    """Give every rank the values of rank 0."""
    if group.size == 1:
        return
    by_device: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        if tensor.numel() and tensor.layout == torch.strided:
            # An expanded tensor can't be written to, but the elements that it repeats can.
            data = tensor.data[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
            # Torch copies a lone tensor onto a view of itself, and refuses if their strides differ in name.
            by_device.setdefault(data.device, []).append(data.view(-1) if data.is_contiguous() else data)
    for device, alike in by_device.items():
        sent = sum(_others_share(group, tensor) for tensor in alike)
        with activity.sending("broadcast", sent), activity.waiting("broadcast"):
            torch_private.broadcast_coalesced(group.process_group_for(device), alike, _BROADCAST_BYTES, 0)
