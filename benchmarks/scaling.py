"""A MODEL, not a measurement, of an iteration's time against the number of nodes.

It counts an iteration's collectives, their bytes and the agreements on four CPU ranks, as two nodes of two. It then
prices them for a cluster that the options describe, with the bytes scaled to --billions and the calls as counted.
Every collective is a ring, an agreement goes up and down a tree, and nothing overlaps with the computation.
"""

import argparse
import dataclasses
import math
import sys

from zero import report
from zero.job import Job
from zero.results import Row
from zero.rounds import add_contenders, compare, has_failed, positive

CONTENDERS = [f"{name}{mode}" for name in ("ganzero-2", "ganzero-3", "fsdp2-by-4") for mode in ("", "-hybrid")]
COUNTED_RANKS, COUNTED_NODE = 4, 2
FAN_OUT = 8


@dataclasses.dataclass(frozen=True)
class Cluster:
    """Assumptions, each of which is an option."""

    gpus: int = dataclasses.field(default=8, metadata={"help": "in a node"})
    compute_ms: int = dataclasses.field(default=500, metadata={"help": "an iteration without communication"})
    node_gigabits: int = dataclasses.field(default=1600, metadata={"help": "a second, between the GPUs of a node"})
    node_latency_us: int = dataclasses.field(default=2, metadata={"help": "of a hop between the GPUs of a node"})
    network_gigabits: int = dataclasses.field(default=200, metadata={"help": "a second, out of a whole node"})
    network_latency_us: int = dataclasses.field(default=10, metadata={"help": "of a hop between nodes"})
    host_latency_us: int = dataclasses.field(default=150, metadata={"help": "of one level of an agreement, one way"})

    def ring_seconds(self, size: float, nodes: int, gpus: int) -> float:
        """One pass of `size` bytes around `gpus` ranks in each of `nodes` nodes. The slowest hop sets the rate."""
        ranks = nodes * gpus
        rates = [self.node_gigabits] * (gpus > 1) + [self.network_gigabits] * (nodes > 1)
        latency_us = (nodes - 1) * self.network_latency_us + (ranks - nodes) * self.node_latency_us
        return latency_us / 1e6 + 8 * size * (ranks - 1) / ranks / (1e9 * min(rates, default=math.inf))

    def iteration_seconds(self, row: Row, scale: float, nodes: int) -> float:
        levels = next(levels for levels in range(64) if FAN_OUT**levels >= nodes * self.gpus)
        seconds = self.compute_ms / 1e3 + row.agreements * 2 * levels * self.host_latency_us / 1e6
        for (ranks, size, passes), count in row.each_collective:
            if len(ranks) == COUNTED_RANKS:
                once = self.ring_seconds(scale * size, nodes, self.gpus)
            elif max(ranks) < COUNTED_NODE:
                once = self.ring_seconds(scale * size, 1, self.gpus)
            else:  # Between replicas. The shards of all a node's ranks share its link.
                once = self.ring_seconds(scale * size * COUNTED_NODE, nodes, 1)
            seconds += count * passes * once
        return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, fields = parser.add_argument, dataclasses.fields(Cluster)
    add("--model", choices=["tiny", "small", "large"], default="large", help="whose calls are counted (default: large)")
    add_contenders(parser, CONTENDERS)
    add("--nodes", type=positive, nargs="+", default=[1, 2, 4, 16, 64], help="(default: 1 2 4 16 64)")
    add("--billions", type=positive, default=2, help="of fp32 parameters in the modelled GAN (default: 2)")
    for field in fields:
        text = f"{field.metadata['help']} (default: {field.default})"
        add(f"--{field.name.replace('_', '-')}", type=positive, default=field.default, help=text)
    arguments = parser.parse_args()
    cluster = Cluster(**{field.name: getattr(arguments, field.name) for field in fields})
    job = Job(model=arguments.model, device="cpu", ranks=COUNTED_RANKS, shard_size=COUNTED_NODE, blocks=1)
    rows, parameters = compare(job, arguments.contenders, rounds=1, timeout=600)
    lines = [["Contender", "Calls", "Agreements", *(f"{count} node{'s' * (count > 1)}" for count in arguments.nodes)]]
    for row in (row for row in rows.values() if row.failure is None and parameters):
        times = (cluster.iteration_seconds(row, arguments.billions * 1e9 / parameters, n) for n in arguments.nodes)
        lines.append([row.contender, f"{row.collectives:.0f}", f"{row.agreements:.0f}", *(f"{t:.2f}" for t in times)])
    print(f"MODELLED seconds an iteration for {arguments.billions}B parameters. Only the counts are measured.")
    print(f"Assumed: {', '.join(f'{name}={value}' for name, value in dataclasses.asdict(cluster).items())}\n")
    print(report.markdown(lines), *report.failures(rows), sep="\n")
    return int(has_failed(rows))


if __name__ == "__main__":
    sys.exit(main())
