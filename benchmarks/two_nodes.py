"""Train on two nodes of two CPU ranks, joined by a slow link: the time of an iteration, and the bytes that cross.

The nodes are network namespaces that this script makes, so it needs Linux and iproute2, but no root. A `-hybrid`
contender shards within each node and replicates across them.
"""

import argparse
import sys
from collections.abc import Mapping

from zero import link, report
from zero.job import Job
from zero.results import Row
from zero.rounds import add_contenders, compare, describe, has_failed, positive

CONTENDERS = [
    f"{name}{mode}" for name in ("ganzero-1", "ganzero-2", "ganzero-3", "fsdp2-by-4") for mode in ("", "-hybrid")
]


def table(rows: Mapping[str, Row], parameters: int) -> str:
    # An iteration updates every parameter once. If each rank all-reduces its shard with the other node's, then the
    # fp32 gradients of the whole model cross once each way.
    least = 2 * 4 * parameters
    lines = [["Contender", "ms", "MiB across", "x one all-reduce of the shards", "Peak MiB", "Distance"]]
    for row in (row for row in rows.values() if row.failure is None and row.distance is not None):
        crossed = [f"{row.link_bytes / 2**20:.2f}", f"{row.link_bytes / least:.2f}"]
        rest = [f"{row.peak_bytes / 2**20:.1f}", f"{row.distance:.1e}"]
        lines.append([row.contender, f"{row.seconds * 1000:.0f}", *crossed, *rest])
    return "\n".join([report.markdown(lines), *report.failures(rows)])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", choices=["tiny", "small", "large"], default="small", help="(default: small)")
    add_contenders(parser, CONTENDERS)
    add("--megabits", type=positive, default=200, help="what the link carries each way in a second (default: 200)")
    add("--rounds", type=positive, default=1, help="fresh runs of each contender; the median counts (default: 1)")
    add("--blocks", type=positive, default=2, help="timed blocks of iterations in a run (default: 2)")
    add("--timeout", type=positive, default=600, help="seconds before a run counts as failed (default: 600)")
    arguments = parser.parse_args()
    link.isolate()
    with link.two_nodes(arguments.megabits) as nodes:
        job = Job(model=arguments.model, device="cpu", ranks=4, shard_size=2, blocks=arguments.blocks, nodes=nodes)
        rows, parameters = compare(job, arguments.contenders, arguments.rounds, arguments.timeout)
    print(f"{describe(job)}\n\n{job.model}: {parameters / 1e6:.2f}M parameters, {arguments.megabits} Mbit/s\n")
    print(table(rows, parameters))
    return int(has_failed(rows))


if __name__ == "__main__":
    sys.exit(main())
