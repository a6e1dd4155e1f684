"""Stage 3: gathering whole values, holding them and releasing them. The coordinator says when."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from gan_zero import torch_private
from gan_zero.comm.group import Group
from gan_zero.comm.repeated import Repeated
from gan_zero.zero.deepspeed.stage3 import start_gather
from gan_zero.zero.stage3.shard import Shard
from gan_zero.zero.streams import StreamOrder, current_stream

_LARGEST_BATCH = 2**24  # Elements. A gather needs its size again as a buffer.


def outside_autograd() -> contextlib.AbstractContextManager[object]:
    is_plain = not torch.is_inference_mode_enabled() and not torch_private.in_func_transform()
    return torch.no_grad() if is_plain else _outside_all_modes()


@contextlib.contextmanager
def _outside_all_modes() -> Iterator[None]:
    # Tensors gathered in inference mode could not be used for training afterwards.
    with torch.inference_mode(False), torch.no_grad(), torch_private.outside_func_transforms():
        yield


class GatheredWeights:
    def __init__(self, shards: Sequence[Shard], group: Group, device: torch.device) -> None:
        self._shards, self._group, self._device = shards, group, device
        self._gathers = Repeated(group, self._stand_in)
        # All that touches partitions or gathered values joins this. The model's waits don't cover those.
        self.order = StreamOrder(device)
        self.held: set[Shard] = set()  # Whole or arriving.
        self._by_address: dict[int, Shard] = {}  # Gathered values, each at the start of a storage of its own.

    def request(self, shards: Iterable[Shard]) -> None:
        """Collective: begin one gather of those that are not held."""
        if not (missing := [shard for shard in shards if shard not in self.held]):
            return
        finish = self._start(missing, f"gathering {missing[0].name}")

        def arrive() -> None:
            with outside_autograd():
                for shard, whole in zip(missing, finish(), strict=True):
                    shard.arriving = None
                    self.hold(shard, whole)
                    self._by_address[whole.data_ptr()] = shard

        for shard in missing:
            shard.arriving = arrive
        self.held.update(missing)

    def wait(self, shards: Iterable[Shard]) -> None:
        """Let the current stream read those that are held, even if they are released before it gets to that."""
        stream = current_stream(self._device)
        for shard in shards:
            if shard.arriving:
                shard.arriving()
            if stream not in shard.readers and stream is not None and shard.whole is not None:
                self.order.join()
                shard.whole.record_stream(stream)
                shard.readers.add(stream)

    def obtain(self, shards: Sequence[Shard]) -> None:
        """Collective: make any number of them whole now."""
        if not self.held.issuperset(shards):
            for batch in _batches([shard for shard in shards if shard not in self.held]):
                self.request(batch)
                self.wait(batch)
        self.wait(shards)

    def refill(self, shards: Sequence[Shard]) -> None:
        """Collective: overwrite their whole values, in place, from the partitions."""
        for batch in _batches(shards):
            finish = self._start(batch, "gathering updated weights")
            with outside_autograd():
                torch_private.foreach_copy_([shard.whole for shard in batch], finish())

    def find(self, tensor: Tensor) -> Shard | None:
        """The one whose whole values this tensor is a view of. Those may have moved, as in `share_memory_`."""
        shard = self._by_address.get(address := tensor.untyped_storage().data_ptr())
        return shard if shard is not None and shard.whole is not None and shard.whole.data_ptr() == address else None

    def hold(self, shard: Shard, whole: Tensor) -> None:
        # One stream alone needs no `record_stream`, which would delay the reuse of what an offloading copy has made.
        shard.whole, shard.readers = whole, set() if self.order.has_switched else {current_stream(self._device)}
        self.held.add(shard)

    def release(self, shard: Shard) -> None:
        if shard.arriving:
            shard.arriving()
        if shard.whole is not None and self._by_address.get(shard.whole.data_ptr()) is shard:
            del self._by_address[shard.whole.data_ptr()]
        shard.whole = None
        self.held.discard(shard)

    def _start(self, shards: Sequence[Shard], what: str) -> Callable[[], list[Tensor]]:
        stream = self.order.join()
        with self._gathers.announcing(what, tuple(shard.index for shard in shards)), outside_autograd():
            finish = start_gather(self._group.shards, [shard.partition for shard in shards], self._device)

        def wait() -> list[Tensor]:
            with self._gathers.waiting(what), self.order.resuming(stream):
                return finish()

        return wait

    def _stand_in(self, indices: tuple[int, ...]) -> None:
        """Serve a gather of the other ranks'."""
        with outside_autograd():
            start_gather(self._group.shards, [self._shards[index].partition for index in indices], self._device)()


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
