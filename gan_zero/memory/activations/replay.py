"""What a rank holds at each mark of a timeline under some settings: the model state, and what is on its way."""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from gan_zero.memory.activations.timeline import Event, Mark, Timeline
from gan_zero.memory.estimate import Estimator, converted, shard_ranks, shards_gradients
from gan_zero.zero.gradients.reduce_scatter import BUCKETS_IN_FLIGHT
from gan_zero.zero.layout import widened
from gan_zero.zero.settings import Settings
from gan_zero.zero.stage3 import placement


class Replay:
    """Gives the peaks of timelines under one choice of settings, on a number of ranks."""

    def __init__(self, estimator: Estimator, settings: Settings, ranks: int, *, on_gpu: bool) -> None:
        self._estimator, self._settings, self._ranks, self._on_gpu = estimator, settings, ranks, on_gpu
        self._shards = shard_ranks(settings, ranks)
        counts, gradients = estimator.count(settings, ranks)
        self._lasting, self._sums = sum(counts["device"].values()), gradients["device"]
        params = list(estimator.module.parameters())
        index = {param: place for place, param in enumerate(params)}
        self._bytes = [param.numel() * converted(param.dtype, settings).itemsize for param in params]
        self._wide = [param.numel() * widened(converted(param.dtype, settings)).itemsize for param in params]
        self._buckets: dict[int, tuple[str, frozenset[int]]] = {}  # For each parameter: its player, and its bucket.
        for player in estimator.players:
            for bucket in estimator.buckets(player, settings, ranks):
                members = frozenset(index[slot.param] for slot in bucket.slots)
                self._buckets |= dict.fromkeys(members, (player, members))
        whole = estimator.place(settings, ranks).whole
        gathered = (param for param in params if settings.stage == 3 and placement.is_shardable(param))
        self._sharded = {index[param] for param in gathered if param not in whole}
        rounded = estimator.rounded(settings)
        self._rounded = {place for place, param in enumerate(params) if param in rounded}
        self._gathered = functools.cache(functools.partial(estimator.gathered, settings, ranks))
        self._added: dict[tuple[int, bool], tuple[Timeline, np.ndarray, np.ndarray]] = {}

    def peak(self, timeline: Timeline, *, resumed: bool = False, waiting: Sequence[str] = ()) -> float:
        """Return the most bytes on the device in one run of a phase.

        Args:
            resumed: Whether it adds to gradients of its own, from an earlier micro-batch or run.
            waiting: The players whose gradients from other phases wait for their update meanwhile.
        """
        if (key := (id(timeline.marks), resumed)) not in self._added:  # Every batch size has the same marks.
            held = timeline.held.union(i for event, i in timeline.marks if resumed and event is Event.GRADIENT)
            added = np.array(list(self._gradients(timeline.marks, held))) + list(self._weights(timeline.marks))
            self._added[key] = timeline, added[:, 0], added[:, 1]
        _, before, during = self._added[key]
        most = max((timeline.highest + before).max(), (timeline.now + during).max())
        return self._lasting + sum(self._sums[player] for player in waiting) + most

    def _gradients(self, marks: Sequence[Mark], held: frozenset[int]) -> Iterator[tuple[float, float]]:
        """Yield the bytes of gradients before each mark, and the most during it, with those of buckets and steps."""
        settings, is_sharded = self._settings, shards_gradients(self._settings, self._ranks)
        kept = 0 if settings.offload_optimizer else 1 / self._shards  # Of a reduced gradient, on the device.
        sliced = held & self._buckets.keys() if is_sharded and settings.stage > 1 else set()
        slices = {index: self._wide[index] * kept for index in sliced}
        whole = {index: self._wide[index] for index in held - sliced}
        in_flight: collections.deque[tuple[float, frozenset[int]]] = collections.deque()
        total = most = sum(whole.values()) + sum(slices.values())

        def finish(left: int) -> None:
            nonlocal total
            while len(in_flight) > left:
                size, bucket = in_flight.popleft()
                slices.update(new := {index: self._wide[index] * kept for index in bucket if index not in slices})
                total += sum(new.values()) - size

        def reduce(bucket: frozenset[int]) -> None:
            nonlocal total, most
            size = sum(self._wide[index] for index in bucket)
            if is_sharded:
                finish(BUCKETS_IN_FLIGHT - 1)
                # The packed bucket, and what receives the sum: a slice under NCCL, and every rank's part under gloo.
                in_flight.append((size + size * (self._shards > 1) / (self._shards if self._on_gpu else 1), bucket))
                most = max(most, total := total + in_flight[-1][0])
                total -= sum(whole.pop(index, 0) for index in bucket)
            elif self._ranks > 1:  # The gradients move into the packed bucket, unless it is wider.
                most = max(most, total + size)
                wider = {
                    i: self._wide[i] + self._bytes[i] for i in bucket & whole.keys() if self._wide[i] > self._bytes[i]
                }
                total += sum(count - whole[index] for index, count in wider.items())
                whole.update(wider)

        backwards = list(_backwards(marks))
        for backward, following in zip(backwards, [*backwards[1:], ()], strict=True):
            awaited = {index for event, index in backward if event is Event.GRADIENT}
            # Below stage 2, only the last backward of an update reduces. If `held` is its own, others came before it.
            reduces = settings.stage > 1 or (not held and any(event is Event.STEP for event, _ in following))
            for event, index in backward:
                before = most = total
                player, bucket = self._buckets.get(index, ("", frozenset()))
                if event is Event.GRADIENT:
                    total += self._bytes[index] * (index not in whole)
                    whole.setdefault(index, self._bytes[index])
                    awaited.discard(index)
                    if reduces and bucket and awaited.isdisjoint(bucket):
                        reduce(bucket)
                elif event is Event.CLEAR:
                    total -= whole.pop(index, 0) + slices.pop(index, 0)
                elif event is Event.END:
                    finish(0)
                elif event is Event.STEP:
                    left = dict.fromkeys(self._buckets[index] for index in sorted(whole.keys() & self._buckets.keys()))
                    for bucket in (bucket for owner, bucket in left if owner == player):
                        reduce(bucket)
                    finish(0)
                    stepping = self._estimator.stepping(player, settings, self._ranks, on_gpu=self._on_gpu)
                    most = max(most, total + stepping)
                yield before, max(most, total)

    def _weights(self, marks: Sequence[Mark]) -> Iterator[tuple[float, float]]:
        """Yield what stage 3 adds before each mark and during it: gathered weights, less the casts that it drops."""
        total = gathered = outside = self._gathered_outside_blocks(marks)
        in_graphs: dict[int, int] = {}
        copies: collections.Counter[int] = collections.Counter()  # Casts that backward reads in place of the weight.
        for event, index in marks:
            before = total
            if event in (Event.RELEASE, Event.END):
                total -= sum(in_graphs.values())
                in_graphs.clear()
            elif event is Event.BLOCK:
                total -= gathered
                total += (gathered := self._gathered(index) if index else outside)
            elif index in self._sharded:
                size = self._bytes[index] // (2 if index in self._rounded else 1)
                if event in (Event.CAST, Event.UNCAST) and index in self._rounded:
                    total += -size if event is Event.CAST else size
                elif event in (Event.CAST, Event.UNCAST):
                    copies[index] += 1 if event is Event.CAST else -1
                elif event is Event.KEEP and index not in in_graphs and not copies[index]:
                    total += in_graphs.setdefault(index, size)
                elif event in (Event.READ, Event.GRADIENT):
                    total -= in_graphs.pop(index, 0)
            yield before, total

    def _gathered_outside_blocks(self, marks: Sequence[Mark]) -> int:
        """Return the most that is gathered between recomputed blocks: the other weights, and the blocks beside them."""
        block, largest, others = 0, 0, set()
        for event, index in marks:
            if event is Event.BLOCK:
                block, largest = index, max(largest, index)
            elif event is Event.READ and not block:
                others.add(index)
        return min(self._gathered(0), self._gathered(largest) + sum(self._bytes[i] for i in others & self._sharded))


def _backwards(marks: Sequence[Mark]) -> Iterator[Sequence[Mark]]:
    """Cut the marks after the end of each backward."""
    ends = [place for place, (event, _) in enumerate(marks, 1) if event is Event.END]
    return (marks[start:end] for start, end in itertools.pairwise([0, *ends]))
