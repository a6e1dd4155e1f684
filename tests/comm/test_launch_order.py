"""The user's collectives in backward run beside gan_zero's, on another communicator. NCCL needs them in one order."""

import contextlib
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from parity import check
from plain_torch import LATENT, WIDTH, Pair, Plain, alternate, mlp
from torch import nn

VARIABLE = "NCCL_LAUNCH_ORDER_IMPLICIT"
STARTED = "import torch.distributed as d; d.init_process_group('gloo', store=d.HashStore(), rank=0, world_size=1)"


@pytest.mark.parametrize(
    ("before", "given", "expected"), [("pass", None, "1"), ("pass", "0", "0"), (STARTED, None, "None")]
)
def test_the_import_asks_nccl_for_the_order_unless_it_is_too_late_or_the_user_chose(before, given, expected):
    environment = {name: value for name, value in (os.environ | {VARIABLE: given}).items() if value is not None}
    command = [sys.executable, "-c", f"{before}; import gan_zero, os; print(os.environ.get('{VARIABLE}'))"]
    assert subprocess.check_output(command, env=environment, text=True, timeout=120).split()[-1] == expected


class Centred(nn.Module):
    """Subtracts the mean of all ranks' batches, with an all-reduce in each direction, as `SyncBatchNorm` has."""

    class Mean(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value):
            dist.all_reduce(total := value.clone())
            return total / dist.get_world_size()

        backward = forward

    def forward(self, x):
        return x - self.Mean.apply(x.mean(0)) / 2


def centred_pair():
    def network(*widths):
        return nn.Sequential(*(each for layer in mlp(*widths) for each in (layer, Centred())))

    return Pair(network(LATENT, 12, 12, WIDTH), network(WIDTH, 12, 12, 1))


@contextlib.contextmanager
def recording():
    """Yields, for each collective on the GPU: its group, and whether one on another group had not been waited for."""
    launches, unwaited = [], {}

    class Watched:
        def __init__(self, work, group):
            self.work, unwaited[self] = work, group

        def wait(self):
            unwaited.pop(self, None)
            return self.work.wait()

    def recorded(original):
        def method(group, *args, **kwargs):
            work = original(group, *args, **kwargs)
            if group._device_types != [torch.device("cuda")]:
                return work
            launches.append((group is dist.group.WORLD, any(other is not group for other in unwaited.values())))
            return work and Watched(work, group)

        return method

    names = ("allreduce", "_allgather_base", "all_gather_single", "_reduce_scatter_base", "reduce_scatter_single")
    methods = {name: recorded(getattr(dist.ProcessGroup, name)) for name in names if hasattr(dist.ProcessGroup, name)}
    with mock.patch.multiple(dist.ProcessGroup, **methods):
        yield launches


@pytest.mark.gpu
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("is_implicit", [True, False])
def test_all_ranks_launch_in_one_order_and_overlap_only_if_nccl_keeps_it(ranks, stage, is_implicit):
    def work():
        assert os.environ[VARIABLE] == "1"
        os.environ[VARIABLE] = str(int(is_implicit))
        launches = []

        def loop(run, *arguments):
            with recording() as recorded:
                result = alternate(run, *arguments)
            launches.extend(() if isinstance(run, Plain) else recorded)
            return result

        sizes = {"reduce_bucket_size": 50, "stage3_prefetch_bucket_size": 50, "stage3_param_persistence_threshold": 0}
        check(stage, loop, centred_pair, count=3, device="cuda", deepspeed_config={"zero_optimization": sizes})
        return launches

    first, second = ranks.on("cuda", 2).run(work, timeout=120)
    assert first == second and {is_users for is_users, _ in first} == {True, False}
    assert any(overlaps for _, overlaps in first) == is_implicit
