"""Checksums by which the ranks compare tensors. They depend on every bit, and on its position. None is ever stored."""

import ctypes
from collections.abc import Sequence

import torch
import xxhash
from torch import Tensor

# Small enough that products fit in int64, and sums over the ranks in float64. It is far from any power of two.
PRIME = 2_038_074_743
_ROW = 2039  # In words of 64 bits. It is a prime, so that these rows don't line up with a weight's own.
_MULTIPLIER = 0x2545F4914F6CDD1D


def checksums(tensors: Sequence[Tensor | None], device: torch.device) -> Tensor:
    """Return a vector on `device`, with a number below `PRIME` for each tensor and 0 for `None`. It never waits.

    To be compared, two lists must have tensors of the same sizes, on the same kinds of device.
    """
    on_host = [host_checksum(each) % PRIME if each is not None and each.is_cpu else 0 for each in tensors]
    if device.type == "cpu":
        return torch.tensor(on_host, device=device)
    found = _device_checksums([None if each is None or each.is_cpu else each for each in tensors], device)
    if any(on_host):
        found += _on_device(on_host, device)
    return found


def host_checksum(tensor: Tensor) -> int:
    """Return a hash of a dense tensor's bits. One on a GPU is first copied to the host."""
    host = tensor if tensor.is_cpu and tensor.is_contiguous() else tensor.cpu().contiguous()
    if not (address := host.data_ptr()):
        return 0
    # `Tensor.numpy` would mark the storage as never to be resized.
    return xxhash.xxh3_64_intdigest((ctypes.c_char * host.nbytes).from_address(address))


def _device_checksums(tensors: Sequence[Tensor | None], device: torch.device) -> Tensor:
    """Summarise each tensor, and add up each summary with another factor for every position."""
    pieces, ends = [torch.zeros(1, dtype=torch.int64, device=device)], [0]
    for tensor in tensors:
        summary = [] if tensor is None or not tensor.numel() else _summary(tensor)
        pieces += summary
        ends.append(ends[-1] + sum(each.numel() for each in summary))
    if not ends[-1]:
        return pieces[0].new_zeros(len(tensors))
    words = torch.cat(pieces).remainder_(PRIME)  # Otherwise two changes of the highest bit would cancel.
    factors = torch.arange(len(words), device=device).mul_(_MULTIPLIER)
    totals = words.mul_(factors.bitwise_xor_(factors >> 32)).cumsum(0)
    return totals.index_select(0, _on_device(ends, device)).diff().remainder_(PRIME)


def _on_device(numbers: list[int], device: torch.device) -> Tensor:
    """Copy numbers to a GPU without waiting for it."""
    return torch.tensor(numbers, device="cpu").pin_memory().to(device, non_blocking=True)


def _summary(tensor: Tensor) -> list[Tensor]:
    """Lay a tensor's bits out in rows. Returns the sums of the rows and of the columns, and what fills no row.

    A value that moves changes its row or its column. A factor for each element would take a copy of the tensor.
    """
    flat = tensor.detach().reshape(-1)
    if flat.stride(0) != 1 or flat.data_ptr() % 8 or flat.storage_offset() * flat.itemsize % 8:
        flat = flat.clone(memory_format=torch.contiguous_format)
    rest = []
    if spare := flat.nbytes % 8:
        flat, tail = flat.view(torch.uint8).split([flat.nbytes - spare, spare])
        rest = [tail.long()]
    words = flat.view(torch.int64)
    if (rows := words.numel() // _ROW) < 4:
        return [words, *rest]
    table = words.as_strided((rows, _ROW), (_ROW, 1))
    end = words[rows * _ROW :]
    if flat.data_ptr() != tensor.data_ptr():  # A view would keep the whole copy alive.
        end = end.clone()
    return [table.sum(0), table.sum(1), end, *rest]
