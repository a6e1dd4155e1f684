"""What all tests share: one thread per process, the fixtures for ranks, and the marks of `pyproject.toml`."""

import os
import sys
from pathlib import Path

import pytest
from processes import EMULATED
from resident_memory import map_large_blocks

os.environ["OMP_NUM_THREADS"] = "1"  # Read when torch is first imported.
if hasattr(os, "SCHED_BATCH"):
    # Gloo's socket thread spins on a lock if it preempts the holder, which is likely with more ranks than cores.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
sys.path.insert(0, str(Path(__file__).parent))


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n).run(function, *args)` gives each rank's result; see `ranks_harness`."""
    from ranks_harness import Pools

    pools = Pools()
    yield pools
    pools.close()


@pytest.fixture
def fresh_ranks(ranks):
    """Like `ranks`, with new processes in which `resident_memory` can measure."""
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    pools = []

    def start(count):
        ranks(count).close()
        pools.append(ranks(count))
        pools[-1].run(map_large_blocks)
        return pools[-1]

    yield start
    for pool in pools:
        pool.close()  # Other tests should meet malloc as users have it.


def pytest_runtest_setup(item):
    from ranks_harness import READS_HEAP

    READS_HEAP.set(item.get_closest_marker("heap") is not None)
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device: `make test-cuda` emulates one")
        if EMULATED and (mark := item.get_closest_marker("real_gpu")):
            pytest.skip(f"needs a real GPU: {mark.args[0]}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """The emulator has every device that a test can ask for, so any other skip would hide the CUDA path from CI."""
    report = yield
    if EMULATED and report.skipped and item.get_closest_marker("gpu") and not item.get_closest_marker("real_gpu"):
        report.outcome, report.longrepr = "failed", f"Only a test marked `real_gpu` may skip here: {report.longrepr}"
    return report
