"""No message costs a rank more than O(log N), and a tree of several levels behaves as one block does."""

import collections
import contextlib
import functools
import math
import operator
import os
import random
import signal
import time
from unittest import mock

import pytest
import torch.distributed as dist

from gan_zero import CollectiveError
from gan_zero.comm import tree
from gan_zero.comm.group import Group
from gan_zero.comm.liveness import BEAT_SECONDS, Heartbeats

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("size", [2, 3, 8, 9, 10, 17, 64, 65, 100, 513, 4096])
def test_every_rank_hears_of_every_other_in_few_messages(size):
    routes = [collections.deque(tree.route(rank, size)) for rank in range(size)]
    levels = math.ceil(math.log2(size) / 3)
    assert max(sum(len(block) - 1 for block in route) for route in routes) <= 7 * (2 * levels - 1)
    heard = [1 << rank for rank in range(size)]
    while any(routes):
        waiting = collections.Counter(route[0] for route in routes if route)
        complete = [block for block, count in waiting.items() if count == len(block)]
        assert complete
        for block in complete:
            union = functools.reduce(operator.or_, (heard[rank] for rank in block))
            for rank in block:
                heard[rank] = union
                routes[rank].popleft()
    assert heard == [2**size - 1] * size


def in_pairs(work):
    """Five ranks in blocks of two make three levels, with blocks of every kind."""

    def run():
        with mock.patch.object(tree, "FAN_OUT", 2):
            Group().meet("start")
        return work(dist.get_rank())

    return run


def test_a_tall_tree_agrees_leaves_and_recovers(ranks):
    def work(rank):
        group = Group()
        assert group.agree("short", 1 << rank) == 31
        assert group.agree("long", 1 << 700 * rank) == sum(1 << 700 * other for other in range(5))
        assert group.agree("long and alike", 1 << 5000) == 1 << 5000
        assert group.collect("values", "x" * 300 * (rank % 3)) == ["x" * 300 * (other % 3) for other in range(5)]
        with pytest.raises(CollectiveError, match=r"ranks 0-2, 4: this; rank 3: that"):
            group.agree("that" if rank == 3 else "this")
        for absent in (0, 3, 4):
            if rank != absent:
                with pytest.raises(CollectiveError, match=f"^Rank {absent} did not reach save"):
                    Group(1.5).meet("save")
            dist.barrier()
            assert group.meet("next", rank) == [0, 1, 2, 3, 4]
        delays = random.Random(rank)
        for turn in range(30):
            dist.barrier()
            time.sleep(delays.choice([0, 0, 0, 0.06]))
            with contextlib.suppress(CollectiveError):
                assert Group(0.004).meet("race", turn) == [turn] * 5
        dist.barrier()
        assert group.meet("calm", rank) == [0, 1, 2, 3, 4]

        # A loss reaches the ranks that have no connection to the lost one, while those between them stay.
        if rank == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(CollectiveError, match=r"Rank 3 on \S+ died"):
            group.agree("last")

    outcomes = ranks(5).outcomes(in_pairs(work), timeout=120)
    assert [outcome.traceback for outcome in outcomes] == [""] * 5 and outcomes[3].died


def test_ranks_that_give_up_on_their_first_meeting_recover(ranks):
    def work():
        delays = random.Random(dist.get_rank())
        for turn in range(25):
            members = dist.new_group()
            dist.barrier()
            time.sleep(delays.uniform(0, 0.006))
            with contextlib.suppress(CollectiveError):
                Group(0.003, members).meet("race")
            dist.barrier()
            assert Group(None, members).meet("calm", turn) == [turn] * 3
            dist.destroy_process_group(members)

    ranks(3).run(work, timeout=120)


class CountingStore(dict):
    reads = 0

    def set(self, key, value):
        self[key] = value

    def get_all(self, keys):
        self.reads += len(keys)
        return [self[key] for key in keys]


def test_a_silent_node_is_found_by_reading_few_heartbeats():
    store, size, node = CountingStore(), 256, range(40, 48)
    ranks = [Heartbeats(store, rank, size) for rank in range(size)]

    def run(seconds, paused=()):
        for _ in range(int(seconds / BEAT_SECONDS)):
            store.reads = 0
            for rank in set(range(size)).difference(paused):
                ranks[rank].beat()
        return {tuple(ranks[rank].silent_ranks(10)) for rank in range(size) if rank not in paused}

    assert run(12) == {()} and store.reads == size
    assert run(9, node) == {()}
    assert run(2.5, node) == {tuple(node)} and store.reads < 10 * size
    assert run(2) == {()}
