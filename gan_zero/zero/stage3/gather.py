"""Stage 3: moving values between the partitions and whole tensors. The coordinator says when."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor

from gan_zero import torch_private
from gan_zero.comm.connection import Connection
from gan_zero.comm.group import Group
from gan_zero.comm.repeated import Gathers
from gan_zero.torch_private import storage_id
from gan_zero.zero.deepspeed.stage3 import start_gather
from gan_zero.zero.stage3.prefetch import EXACT
from gan_zero.zero.stage3.shard import ROUNDED_TO, Shard, State
from gan_zero.zero.streams import StreamOrder, current_stream

_LARGEST_BATCH = 2**24  # Elements. A gather needs its size again as a buffer.
_Key = tuple[tuple[int, int], ...]  # The index and the precision of each weight in a gather.


def outside_autograd() -> contextlib.AbstractContextManager[object]:
    """Return a context without gradients, inference mode and `torch.func` transforms."""
    is_plain = not torch.is_inference_mode_enabled() and not torch_private.in_func_transform()
    return torch.no_grad() if is_plain else _outside_all_modes()


@contextlib.contextmanager
def _outside_all_modes() -> Iterator[None]:
    # Tensors gathered in inference mode could not be used for training afterwards.
    with torch.inference_mode(False), torch.no_grad(), torch_private.outside_func_transforms():
        yield


class GatheredWeights:
    """The whole values that this rank holds, or is waiting for."""

    def __init__(
        self, shards: Sequence[Shard], group: Group, device: torch.device, reconcile: Callable[[], None]
    ) -> None:
        """All ranks call the method `reconcile` after they have used different weights. See `Reads`."""
        self._shards, self._group, self._device = shards, group, device
        self._has_streams = device.type != "cpu"
        self._gathers = Gathers(group, self._join_gather, reconcile)
        self.note, self.common_pass = self._gathers.reads.note, self._gathers.common_pass
        self.hooks: list[Callable[[], None]] = []  # Called before this rank's partitions are sent.
        # All work on partitions or gathered values is ordered by this. The model's own waits don't cover it.
        self.order = StreamOrder(device)
        self.held: dict[Shard, int] = {}  # The precision of each that is whole, or being gathered.
        self._unfinished: dict[Shard, Callable[[], None]] = {}  # What finishes each one's gather.
        self._readers: dict[Shard, set[torch.Stream | None]] = {}  # The streams that may read each one's values.
        self._by_storage: dict[int, Shard] = {}  # Gathered values, each at the start of a storage of its own.
        _all.add(self)

    def request(self, precisions: Mapping[Shard, int]) -> None:
        """Begin one gather of those that are not held in these precisions, or exactly. Collective."""
        held = self.held
        if not (missing := {shard: each for shard, each in precisions.items() if held.get(shard) not in (EXACT, each)}):
            return
        for shard in missing.keys() & held.keys():
            self.release(shard)
        wait = self._start(missing, f"gathering {next(iter(missing)).name}")

        def finish() -> None:
            with outside_autograd():
                for (shard, precision), values in zip(missing.items(), wait(), strict=True):
                    del self._unfinished[shard]
                    if precision == EXACT:
                        self.hold(shard, values)
                        self._by_storage[storage_id(values)] = shard
                    else:
                        shard.rounded = values
                        self._reset_readers(shard)

        self._unfinished.update(dict.fromkeys(missing, finish))
        held.update(missing)

    def wait(self, shards: Iterable[Shard]) -> None:
        """Let the current stream read those that are held, even if they are released before it gets to that."""
        stream = current_stream(self._device) if self._has_streams else None
        for shard in shards:
            if finish := self._unfinished.get(shard):
                finish()
            if stream is not None and shard in self.held and stream not in self._readers[shard]:
                self.order.join()
                shard.gathered.record_stream(stream)
                self._readers[shard].add(stream)

    def obtain(self, shards: Sequence[Shard], precision: int = EXACT) -> None:
        """Gather any number of weights, and wait for them. Collective."""
        if missing := [shard for shard in shards if self.held.get(shard) not in (EXACT, precision)]:
            for batch in _batches(missing):
                self.request(dict.fromkeys(batch, precision))
                self.wait(batch)
        self.wait(shards)

    def obtain_unpadded(self, shards: Sequence[Shard]) -> None:
        """Do as `obtain`, and cut the partitions' padding off each storage, as safetensors requires. Collective."""
        self.obtain(shards)
        for shard in shards:
            whole = cast(Tensor, shard.whole)
            storage = whole.untyped_storage()
            if storage.nbytes() > whole.nbytes and storage.resizable() and self.find(whole) and not shard.has_aliases:
                self.order.join()
                storage.resize_(whole.nbytes)
                self._reset_readers(shard)

    @property
    def can_finish(self) -> bool:
        """Whether all ranks are known to have started the gathers that are on their way."""
        return not self._unfinished or self._gathers.is_confirmed

    def finish(self) -> None:
        """Wait for all that are on their way."""
        self.wait(list(self._unfinished))

    def find(self, tensor: Tensor) -> Shard | None:
        """Return the shard whose gathered values this tensor is a view of."""
        return self._by_storage.get(storage_id(tensor))

    def hold(self, shard: Shard, whole: Tensor) -> None:
        """Take a tensor as the whole values of a shard that has none."""
        shard.whole = whole
        self._reset_readers(shard)
        self.held[shard] = EXACT

    def release(self, shard: Shard) -> None:
        """Drop the reference to a shard's whole values, if it has any."""
        if finish := self._unfinished.get(shard):
            finish()
        if shard.whole is not None:
            self._by_storage.pop(storage_id(shard.whole), None)
            if shard.has_aliases:
                shard.released.add(shard.whole.untyped_storage())
        shard.whole = shard.rounded = None
        self.held.pop(shard, None)

    def refill(self, shards: Sequence[Shard]) -> None:
        """Overwrite their whole values, in place, from the partitions. Collective."""
        for batch in _batches(shards):
            finish = self._start(dict.fromkeys(batch, EXACT), "gathering updated weights")
            with outside_autograd():
                torch_private.foreach_copy_([shard.whole for shard in batch], finish())

    def complete(self, shards: Sequence[Shard]) -> None:
        """Gather weights that some ranks hold already. Those keep their own values. Collective."""
        for batch in _batches(shards):
            finish = self._start(dict.fromkeys(batch, EXACT), "gathering weights that other ranks hold")
            with outside_autograd():
                for shard, whole in zip(batch, finish(), strict=True):
                    if shard not in self.held:
                        self.hold(shard, whole)
                        self._by_storage[storage_id(whole)] = shard

    def refresh(self, shards: Iterable[Shard]) -> None:
        """Bring the weights that are still whole up to date, after their partitions were written. Collective."""
        self.order.join()
        stale = []
        for shard in shards:
            shard.updates += 1
            shard.saved.clear()  # A backward would now refuse them.
            if shard.whole is not None and shard.state is not State.PER_RANK:
                torch.autograd.graph.increment_version([shard.whole, shard.param])
                if shard.is_copy:
                    stale.append(shard)
        self.refill(stale)

    def write_back(self, shards: Iterable[Shard]) -> None:
        """Copy this rank's elements of the weights that may have been edited into its partitions."""
        self.order.join()
        if not (shards := [each for each in shards if each.state > State.SHARDED and each.size and each.is_copy]):
            return
        self.wait(shards)
        with outside_autograd():
            values = [cast(Tensor, each.whole).reshape(-1)[each.start : each.start + each.size] for each in shards]
            torch_private.foreach_copy_([shard.owned for shard in shards], values, non_blocking=True)
        if any(shard.offloaded for shard in shards):
            self.finish_copies()

    def finish_copies(self) -> None:
        """Wait until the device neither reads nor writes the offloaded partitions of weights that have arrived."""
        if (stream := self.order.join()) is not None:
            stream.synchronize()

    def _reset_readers(self, shard: Shard) -> None:
        # One stream alone needs no `record_stream`, which would delay the reuse of what an offloading copy has made.
        self._readers[shard] = set() if self.order.has_switched else {current_stream(self._device)}

    def _start(self, precisions: Mapping[Shard, int], what: str) -> Callable[[], list[Tensor]]:
        stream, key = self.order.join(), tuple([(shard.index, precision) for shard, precision in precisions.items()])
        with self._gathers.announcing(what, key, is_training=torch.is_grad_enabled()):
            finish = self._send(key)

        def wait() -> list[Tensor]:
            with self._gathers.waiting(what), self.order.resuming(stream):
                return finish()

        return wait

    def _join_gather(self, key: _Key) -> None:
        """Take part in a gather that only the other ranks need. Collective."""
        stream, finish = self.order.join(), self._send(key)
        with outside_autograd():
            finish()
        if stream is not None:  # This rank may be about to end.
            stream.synchronize()

    def _send(self, key: _Key) -> Callable[[], list[Tensor]]:
        for hook in self.hooks:
            hook()
        dtypes = {self._shards[index].partition: ROUNDED_TO[precision] for index, precision in key}
        with outside_autograd():
            return start_gather(self._group.shards, dtypes, self._device)


_all = weakref.WeakSet[GatheredWeights]()


def _finish_all() -> None:
    """Wait for the gathers that the last step has started, so that gloo's threads are idle when the process ends."""
    for gathered in _all:
        if gathered.can_finish:
            gathered.finish()


Connection.before_leaving.append(_finish_all)


def _batches(shards: Sequence[Shard]) -> Iterator[list[Shard]]:
    """Cut the shards into runs that are small enough for one gather."""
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
