"""Stage 3: gathering whole values, holding them and letting them go. The store says when."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from gan_zero.zero.adapters.partitioned import start_gather
from gan_zero.zero.comm.channel import Channel
from gan_zero.zero.weights.shard import Shard

_LARGEST_BATCH = 2**24  # Elements. A gather needs its size again as a buffer.


@contextlib.contextmanager
def plainly() -> Iterator[None]:
    # Tensors gathered in inference mode could not be used for training afterwards.
    with torch.inference_mode(False), torch.no_grad(), torch._C._DisableFuncTorch():
        yield


class Wholes:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.held: set[Shard] = set()  # Whole or arriving.
        self.by_address: dict[int, Shard] = {}  # Gathered values, each at the start of a storage of its own.

    def request(self, shards: Iterable[Shard]) -> None:
        """Collective: begin one gather of those that are not held."""
        if not (missing := [shard for shard in shards if shard not in self.held]):
            return
        finish = self._start(missing, f"gathering {missing[0].name}")

        def arrive() -> None:
            with plainly():
                for shard, whole in zip(missing, finish(), strict=True):
                    shard.arriving = None
                    self.hold(shard, whole)
                    self.by_address[whole.data_ptr()] = shard

        for shard in missing:
            shard.arriving = arrive
        self.held.update(missing)

    def wait(self, shards: Iterable[Shard]) -> None:
        for shard in shards:
            if shard.arriving:
                shard.arriving()

    def obtain(self, shards: Sequence[Shard]) -> None:
        """Collective: make any number of them whole now."""
        for batch in _batches([shard for shard in shards if shard not in self.held]):
            self.request(batch)
            self.wait(batch)
        self.wait(shards)

    def refill(self, shards: Sequence[Shard]) -> None:
        """Collective: overwrite their whole values, in place, from the partitions."""
        for batch in _batches(shards):
            finish = self._start(batch, "gathering updated weights")
            with plainly():
                torch._foreach_copy_([shard.whole for shard in batch], finish())  # type: ignore[misc]

    def hold(self, shard: Shard, whole: Tensor) -> None:
        shard.whole = whole
        self.held.add(shard)

    def drop(self, shard: Shard) -> None:
        self.wait([shard])
        if shard.whole is not None and self.by_address.get(shard.whole.data_ptr()) is shard:
            del self.by_address[shard.whole.data_ptr()]
        shard.whole = None
        self.held.discard(shard)

    def _start(self, shards: Sequence[Shard], what: str) -> Callable[[], list[Tensor]]:
        Channel.current().agree(what, key=hash(tuple(shard.index for shard in shards)))
        with plainly():
            return start_gather([shard.partition for shard in shards], self._device)


def _batches(shards: Sequence[Shard]) -> Iterator[list[Shard]]:
    batch: list[Shard] = []
    count = 0
    for shard in shards:
        if batch and count + shard.stub.numel() > _LARGEST_BATCH:
            yield batch
            batch, count = [], 0
        batch.append(shard)
        count += shard.stub.numel()
    if batch:
        yield batch
