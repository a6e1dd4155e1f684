"""Agreements and `together` blocks, on real processes."""

import contextlib
import os
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist
from cluster_processes import started

from gan_zero import CollectiveError
from gan_zero.comm.errors import name_ranks
from gan_zero.comm.group import Group

pytestmark = pytest.mark.slow


def message_of(function, *args):
    try:
        function(*args)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def test_one_process_needs_no_group():
    alone = Group()
    assert (alone.rank, alone.size) == (0, 1)
    assert alone.meet("save", [1, "a"]) == [[1, "a"]]
    with pytest.raises(KeyError), alone.together("save"):
        raise KeyError


def test_timeout_must_be_positive():
    with pytest.raises(ValueError, match="positive number of seconds"):
        Group(0)


def test_ranks_are_named_briefly():
    assert name_ranks([3]) == "rank 3"
    assert name_ranks([7, 0, 1, 4, 5, 6]) == "ranks 0, 1, 4-7"


def test_every_rank_gets_every_value(ranks):
    def work():
        return [Group().meet("count", [turn, dist.get_rank()]) for turn in range(50)]

    assert ranks(3).run(work) == [[[[turn, rank] for rank in range(3)] for turn in range(50)]] * 3


@pytest.mark.parametrize("absent", [0, 2])
def test_missing_rank_is_named_and_the_next_agreement_works(ranks, absent):
    def work():
        rank = dist.get_rank()
        Group().meet("start")
        message = None if rank == absent else message_of(Group(1).meet, "save")
        dist.barrier()
        return message, Group().meet("next", rank)

    for rank, (message, values) in enumerate(ranks(3).run(work)):
        assert values == [0, 1, 2]
        if rank != absent:
            assert message.startswith(f"CollectiveError: Rank {absent} did not reach save within 1 s")
            assert "call save on every rank" in message


def test_different_calls_are_named(ranks):
    def work():
        return message_of(Group().meet, "gathered" if dist.get_rank() == 1 else "save"), Group().meet("next", 1)

    for message, values in ranks(3).run(work):
        assert "ranks 0, 2 reached save; rank 1 reached gathered" in message
        assert values == [1, 1, 1]


def test_store_keys_do_not_pile_up(ranks):
    def count_after(turns):
        for _ in range(turns):
            with Group().together("block"):
                Group().meet("inside")
            if dist.get_rank() == 1:
                message_of(Group(0.02).meet, "alone")
            dist.barrier()
        count = dist.distributed_c10d._get_default_store().num_keys()
        dist.barrier()
        return count

    before, after = ranks(2).run(lambda: (count_after(1), count_after(10)))[0]
    assert after == before


def test_a_background_thread_has_its_own_agreements(ranks):
    def series(name, group):
        return [group.meet(name, f"{name}{turn}") for turn in range(50)]

    def work():
        with ThreadPoolExecutor(1) as executor:
            background = executor.submit(series, "write", Group().for_background())
            return series("train", Group()), background.result()

    expected = tuple([[f"{name}{turn}"] * 2 for turn in range(50)] for name in ("train", "write"))
    assert ranks(2).run(work) == [expected] * 2


@pytest.mark.parametrize("inner", ["nothing", "meet", "together"])
def test_one_failure_is_raised_on_all_ranks(ranks, inner):
    def block():
        with Group().together("load"):
            if dist.get_rank() == 1:
                raise OSError("bad disk")
            if inner == "meet":
                Group().meet("inner")
            if inner == "together":
                with Group().together("inner"):
                    pass

    results = ranks(3).run(lambda: (message_of(block), Group().meet("next", 0)))
    assert results[1] == ("OSError: bad disk", [0, 0, 0])
    for message, _ in results[::2]:
        assert message.startswith("CollectiveError") and message.endswith("rank 1: OSError: bad disk")


def test_a_slow_rank_does_not_trip_the_timeout(ranks):
    def work():
        Group().meet("start")
        with Group(1).together("write"):
            time.sleep(2.5 * dist.get_rank())
        return "finished"

    assert ranks(2).run(work) == ["finished"] * 2


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_in_a_block_is_named(ranks, victim):
    def work():
        Group().meet("start")
        with Group(1).together("write"):
            if dist.get_rank() == victim:
                os.kill(os.getpid(), signal.SIGKILL)

    outcomes = ranks(3).outcomes(work)
    assert outcomes.pop(victim).exitcode == -signal.SIGKILL
    for outcome in outcomes:
        assert isinstance(outcome.error, CollectiveError)
        assert victim in outcome.error.missing or "Lost the process group's store" in str(outcome.error)
    assert f"rank {victim}" in str(outcomes[0].error).lower()


def test_ranks_that_give_up_at_the_same_moment_recover(ranks):
    def work():
        delays, met = random.Random(dist.get_rank()), []
        for turn in range(100):
            dist.barrier()
            time.sleep(delays.uniform(0, 0.008))
            with contextlib.suppress(CollectiveError):
                met.append((turn, Group(0.004).meet("race", turn)))
        dist.barrier()
        return met, Group().meet("calm", dist.get_rank())

    for met, calm in ranks(3).run(work):
        assert calm == [0, 1, 2]
        assert all(values == [turn] * 3 for turn, values in met)


def test_ranks_in_training_wait_on_while_one_makes_a_call_alone(ranks):
    def work():
        group = Group()
        group.meet("start")
        message = message_of(group.meet, "save") if group.rank == 1 else None
        return message, group.agree("stepping", 1 << 2000 * group.rank)

    messages, unions = zip(*ranks(3).run(work, timeout=30), strict=True)
    assert "Ranks 0, 2 did not reach save (ranks 0, 2 reached stepping; rank 1 reached save)" in messages[1]
    assert unions == (1 | 1 << 2000 | 1 << 4000,) * 3


def test_a_rank_that_goes_silent_in_a_block_is_named(ranks):
    def work():
        stopped = Group().meet("start", os.getpid())[1]
        try:
            with Group(1).together("write"):
                if os.getpid() == stopped:
                    os.kill(stopped, signal.SIGSTOP)
        except CollectiveError as error:
            os.kill(stopped, signal.SIGKILL)
            return error.missing, str(error)

    missing, message = ranks(2).outcomes(work, timeout=30)[0].value
    assert missing == (1,) and "Rank 1 gave no sign of life for 1 s" in message


ALONE = """
import sys, time, torch.distributed as dist
from gan_zero.comm.group import Group

dist.init_process_group("gloo", store=dist.FileStore(sys.argv[1]), rank=int(sys.argv[2]), world_size=2)
Group().meet("start")
try:
    Group(0.1).meet("save") if dist.get_rank() == 0 else time.sleep(600)
finally:
    dist.destroy_process_group()
"""


def test_a_rank_that_gave_up_on_the_others_can_exit_without_them(tmp_path):
    command = [sys.executable, "-c", ALONE, tmp_path / "store"]
    with started([*command, 0], tmp_path / "0") as alone, started([*command, 1], tmp_path / "1"):
        assert alone.wait(60) == 1
    assert "Rank 1 did not reach save" in (tmp_path / "0").read_text()
