"""The arithmetic behind the benchmarks' verdicts. Their meters are tested in zero/test_exact_counts.py."""

import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))

from scaling import Cluster
from zero.results import Row, ratios


def test_stage_3_is_held_against_the_fastest_grouping_of_fsdp2():
    figures = {"ganzero-3": (2, 10), "fsdp2": (8, 10), "fsdp2-by-2": (5, 16), "fsdp2-by-4": (2.5, 20)}
    rows = {name: Row(name, seconds=seconds, peak_bytes=peak) for name, (seconds, peak) in figures.items()}
    rows["fsdp2-whole"] = Row("fsdp2-whole", failure="it crashed")
    assert {(each.quantity, each.peer): each.value for each in ratios(rows, "large", "cpu", 2)} == {
        ("time", "fsdp2-by-4"): 0.8,
        ("peak", "fsdp2-by-4"): 0.5,
    }


@pytest.mark.parametrize(
    ("ranks", "sending", "hops_us"),
    [
        ((0, 1, 2, 3), 31 / 32 / 25, 3 * 10 + 28 * 2),  # Around all 32 GPUs, at the network's 25 GB/s.
        ((0, 1), 7 / 8 / 200, 7 * 2),  # Within a node.
        ((0, 2), 2 * 3 / 4 / 25, 3 * 10),  # Each of the two counted shards, around four nodes.
    ],
)
def test_the_model_prices_a_gigabyte_by_the_links_that_it_takes(ranks, sending, hops_us):
    row = Row("any", agreements=5, each_collective=[((ranks, 1e6, 2), 3)])
    agreeing = 5 * 2 * 2 * 150e-6  # 32 ranks are two levels of the tree.
    expected = 0.5 + agreeing + 3 * 2 * (sending + hops_us / 1e6)
    assert Cluster().iteration_seconds(row, scale=1000, nodes=4) == pytest.approx(expected)
