"""The harness must turn every way in which a rank can go wrong into a failure, and then recover."""

import os
import time

import pytest
import torch
import torch.distributed as dist


def total(number):
    value = torch.tensor(number + int(os.environ["RANK"]))
    dist.all_reduce(value)
    return value


def test_ranks_share_a_group_and_are_reused_unless_disposable(ranks):
    assert ranks(2).run(total, number=10) == [21, 21]
    first = ranks(2).run(os.getpid)
    assert ranks(2).run(os.getpid, disposable=True) == first
    assert not set(ranks(2).run(os.getpid)) & set(first)


def test_an_exception_fails_with_its_traceback(ranks):
    with pytest.raises(pytest.fail.Exception, match=r"(?s)Rank 0 raised.*ZeroDivisionError"):
        ranks(2).run(lambda: 1 / dist.get_rank())
    assert ranks(2).run(total, 0) == [1, 1]


def test_a_hang_fails_with_the_stacks(ranks):
    def stuck_here():
        time.sleep(60)

    with pytest.raises(pytest.fail.Exception, match=r"(?s)Timed out.*Rank 1 was still at.*stuck_here"):
        ranks(2).run(stuck_here, timeout=1)


def test_outcomes_tell_values_errors_and_deaths_apart(ranks):
    value, error, death = ranks(3).outcomes(lambda: [int, {}.popitem, lambda: os._exit(3)][dist.get_rank()]())
    assert (value.ok, value.value) == (True, 0)
    assert isinstance(error.error, KeyError)
    assert (death.died, death.exitcode) == (True, 3)
