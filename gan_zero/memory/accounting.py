"""Counting the bytes of model state that this rank holds, from the tensors themselves."""

import collections
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gan_zero import torch_private
from gan_zero.torch_private import tree_leaves
from gan_zero.zero.gradients import fp32_sums
from gan_zero.zero.gradients.storage import PendingGradient
from gan_zero.zero.sliced import SlicedStorage
from gan_zero.zero.stage3.parameter import shard_of
from gan_zero.zero.state import ShardedState
from gan_zero.zero.tensor import ShardedTensor, storage_of

KINDS = ("weights", "gradients", "optimizer", "ema", "buffers")
NO_PLAYER = "no player"


class Account(NamedTuple):
    """What a count of bytes is for: one kind of state, of one player, in one place."""

    place: str  # "device" or "host"
    player: str
    kind: str


class _Holding(NamedTuple):
    """A tensor that this rank holds, and whose it is."""

    tensor: Tensor
    player: str | None
    kind: str
    offloaded: bool = False  # On a CPU run, where all tensors have one device, this alone tells the two places apart.


def count_state(state: ShardedState) -> dict[Account, int]:
    """Return the bytes of weights, gradients, optimizer state, averages and buffers that this rank holds now."""
    return _count(
        [*_weights(state), *_gradients(state), *_optimizers(state), *_averages(state), *_buffers(state)], state
    )


def count_gradients(state: ShardedState) -> dict[Account, int]:
    """Return the bytes of gradients that this rank holds now."""
    return _count(_gradients(state), state)


def _count(holdings: Iterable[_Holding], state: ShardedState) -> dict[Account, int]:
    """Count each storage once. A byte goes to the first tensor that covers it, and padding to the storage's first."""
    storages: dict[tuple[torch.device, int], list[tuple[Account, Tensor]]] = collections.defaultdict(list)
    for holding in holdings:
        for tensor in _dense_parts(holding.tensor):
            on_host = holding.offloaded if state.device.type == "cpu" else tensor.is_cpu
            account = Account("host" if on_host else "device", holding.player or NO_PLAYER, holding.kind)
            storages[tensor.device, tensor.untyped_storage().data_ptr()].append((account, tensor))
    counts: collections.Counter[Account] = collections.Counter()
    for tensors in storages.values():
        first, left, covered = tensors[0][0], tensors[0][1].untyped_storage().nbytes(), 0
        # The sort is stable, and an alias starts at or after what it aliases, which is listed before it.
        for account, tensor in sorted(tensors, key=lambda entry: entry[1].data_ptr()):
            start = tensor.storage_offset() * tensor.element_size()
            new = min(max(int(start) + tensor.nbytes - max(int(start), covered), 0), left)
            covered = max(covered, int(start) + tensor.nbytes)
            counts[account] += new
            left -= new
        counts[first] += left
    return {account: count for account, count in counts.items() if count}


def _dense_parts(tensor: Tensor) -> list[Tensor]:
    if tensor.is_sparse:
        return [torch_private.sparse_indices(tensor), torch_private.sparse_values(tensor)]
    if hasattr(tensor, "__tensor_flatten__"):  # A wrapper, as quantized optimizers keep.
        return [part for name in tensor.__tensor_flatten__()[0] for part in _dense_parts(getattr(tensor, name))]
    return [tensor] if tensor.layout == torch.strided and tensor.numel() else []


def _weights(state: ShardedState) -> Iterator[_Holding]:
    # A weight in a flat buffer has a storage of its own, but no memory of its own.
    in_buffers = set()
    for bucket in state.buckets:
        if bucket.flat is not None:
            for slot, offset in zip(bucket.slots, bucket.offsets, strict=True):
                in_buffers.add((view := bucket.flat[offset : offset + slot.shape.numel()]).data_ptr())
                yield _Holding(view, slot.player, "weights")
    for slot in state.slots.values():
        if (shard := shard_of(slot.param)) is None:
            if slot.param.layout != torch.strided or slot.param.data_ptr() not in in_buffers:
                yield _Holding(slot.param, slot.player, "weights")
            continue
        yield _Holding(shard.partition.tensor, slot.player, "weights", slot.offloaded)
        if shard.whole is not None and shard.is_copy:
            yield _Holding(shard.whole, slot.player, "weights")
        if shard.rounded is not None:
            yield _Holding(shard.rounded, slot.player, "weights")


def _gradients(state: ShardedState) -> Iterator[_Holding]:
    current = [(slot, slot.param.grad) for slot in state.slots.values()]
    aside = [(state.slots[param], each) for total in state.sums.values() for param, each in total.gradients.items()]
    for slot, gradient in current + aside:
        if isinstance(storage := storage_of(gradient), PendingGradient):
            for part, offloaded in ((storage.parts.local, False), (storage.parts.reduced, True)):
                if part is not None:
                    yield _Holding(part, slot.player, "gradients", offloaded and state.settings.offload_optimizer)
        elif gradient is not None and not isinstance(gradient, ShardedTensor):
            yield _Holding(gradient, slot.player, "gradients")
            if (total := fp32_sums.sums.get(gradient)) is not None:
                yield _Holding(total, slot.player, "gradients")


def _optimizers(state: ShardedState) -> Iterator[_Holding]:
    for player in state.all_players:
        masters = [slot.master for slot in player.slots.values() if slot.master is not slot.weight]
        for value in tree_leaves([masters, list(player.optimizer.state.values())]):
            storage = storage_of(value)
            for held in (storage.elements, storage.whole) if isinstance(storage, SlicedStorage) else (value,):
                if isinstance(held, Tensor) and not isinstance(held, ShardedTensor):
                    yield _Holding(held, player.name, "optimizer", state.settings.offload_optimizer)


def _averages(state: ShardedState) -> Iterator[_Holding]:
    settings, params = state.settings, dict(state.model.named_parameters())
    for average in state.averages.values():
        for name, tensor in average.tensors.items():
            if name not in params:
                yield _Holding(tensor, _player_of_buffer(state, name), "ema")
                continue
            # An average lies with the most precise copy of its weight.
            slot, of_master = state.slots[params[name]], tensor.dtype != params[name].dtype
            offloaded = settings.offload_optimizer if of_master and slot.player else slot.offloaded
            yield _Holding(tensor, slot.player, "ema", offloaded)


def _buffers(state: ShardedState) -> Iterator[_Holding]:
    for name, buffer in state.model.named_buffers():
        yield _Holding(buffer, _player_of_buffer(state, name), "buffers")


def _player_of_buffer(state: ShardedState, name: str) -> str | None:
    """Return the player whose parameters fill the nearest module around a buffer that has any."""
    while name := name.rpartition(".")[0]:
        params = state.model.get_submodule(name).parameters()
        if players := {state.slots[param].player for param in params if param in state.slots}:
            players.discard(None)
            return players.pop() if len(players) == 1 else None
    return None
