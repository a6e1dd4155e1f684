"""From the ranks' measurements to one row for each contender, and to the ratios that have a target."""

import dataclasses
import statistics
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np


@dataclasses.dataclass
class Row:
    """Time and traffic are per iteration. Each figure is the worst rank's."""

    contender: str
    rounds_seconds: list[float] = dataclasses.field(default_factory=list)
    seconds: float = 0.0
    peak_bytes: int = 0
    traffic_bytes: float = 0.0
    collectives: float = 0.0
    distance: float | None = None  # From the plain result, over the distance that training moved the weights.
    failure: str | None = None

    def add(self, ranks: list[dict[str, Any]], plainly_moved: np.ndarray | None) -> None:
        self.rounds_seconds.append(max(rank["seconds"] for rank in ranks))
        self.seconds = statistics.median(self.rounds_seconds)
        if "moved" in ranks[0]:
            for key in ("peak_bytes", "traffic_bytes", "collectives"):
                setattr(self, key, max(rank[key] for rank in ranks))
            if plainly_moved is not None:
                self.distance = float(np.linalg.norm(ranks[0]["moved"] - plainly_moved) / np.linalg.norm(plainly_moved))


@dataclasses.dataclass(frozen=True)
class Ratio:
    quantity: str
    contender: str
    peer: str
    value: float
    target: float


_FIELDS = {"time": "seconds", "peak": "peak_bytes", "traffic": "traffic_bytes"}


def ratios(rows: Mapping[str, Row], device: str, ranks: int) -> list[Ratio]:
    figures = {name: vars(row) for name, row in rows.items() if row.failure is None}
    return [
        Ratio(quantity, ours, peer, figures[ours][_FIELDS[quantity]] / figures[peer][_FIELDS[quantity]], target)
        for quantity, ours, peer, target in _targets(device, ranks)
        if ours in figures and peer in figures
    ]


def _targets(device: str, ranks: int) -> Iterator[tuple[str, str, str, float]]:
    if (device, ranks) == ("cuda", 1):
        yield from (("time", f"ganzero-{stage}", "plain", limit) for stage, limit in enumerate((1.05, 1.05, 1.25)))
        yield "time", "ganzero-2", "two-engines-2", 0.6
    if (device, ranks) == ("cpu", 2):
        for family in ("ganzero", "strategy", "module"):
            yield from (("time", f"{family}-{stage}", "lightning-ddp", 1.25) for stage in range(3))
    for peer, limit in (("two-engines-3", 0.5), ("fsdp2", 1.0)):
        yield "time", "ganzero-3", peer, limit
        yield "peak", "ganzero-3", peer, 1.0
    yield "time", "ganzero-3-roomy", "two-engines-3", 0.5
    yield "peak", "ganzero-3-roomy", "two-engines-3", 1.0
    if ranks == 1:
        yield from (("peak", f"ganzero-{stage}", "plain", 1.05) for stage in range(3))
    else:  # Plain data parallelism is exactly one all-reduce for each updated parameter.
        yield from (("traffic", f"ganzero-{stage}", "plain", 1.05) for stage in (1, 2))
