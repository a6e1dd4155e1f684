"""From the ranks' measurements to one row for each contender, and to the ratios that have a target."""

import dataclasses
import statistics
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from zero.contenders import GROUPINGS, SCALERS


@dataclasses.dataclass
class Row:
    """Time and traffic are per iteration. Each figure is the worst rank's."""

    contender: str
    rounds_seconds: list[float] = dataclasses.field(default_factory=list)
    seconds: float = 0.0
    peak_bytes: int = 0
    traffic_bytes: float = 0.0
    collectives: float = 0.0
    agreements: float = 0.0
    link_bytes: float = 0.0  # Between two nodes.
    each_collective: list[tuple[Any, float]] = dataclasses.field(default_factory=list)  # Rank 0's, with their counts.
    distance: float | None = None  # From the plain result, over the distance that training moved the weights.
    failure: str | None = None

    def add(self, ranks: list[dict[str, Any]], plainly_moved: np.ndarray | None) -> None:
        self.rounds_seconds.append(max(rank["seconds"] for rank in ranks))
        self.seconds = statistics.median(self.rounds_seconds)
        if "moved" in ranks[0]:
            for key in ("peak_bytes", "traffic_bytes", "collectives", "agreements", "link_bytes"):
                setattr(self, key, max(rank[key] for rank in ranks))
            self.each_collective = list(ranks[0]["each_collective"].items())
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


def ratios(rows: Mapping[str, Row], model: str, device: str, ranks: int) -> list[Ratio]:
    done = {name: row for name, row in rows.items() if row.failure is None}
    found = []
    for quantity, ours, peer, target in _targets(done, model, device, ranks):
        if ours in done and peer in done:
            value = getattr(done[ours], _FIELDS[quantity]) / getattr(done[peer], _FIELDS[quantity])
            found.append(Ratio(quantity, ours, peer, value, target))
    return found


def _targets(done: Mapping[str, Row], model: str, device: str, ranks: int) -> Iterator[tuple[str, str, str, float]]:
    if (device, ranks) == ("cuda", 1):
        yield from (("time", f"ganzero-{stage}", "plain", most) for stage, most in enumerate((1.05, 1.05, 1.15, 1.5)))
        yield "time", "ganzero-2", "two-engines-2", 0.6
    if (device, ranks) == ("cpu", 2):
        yield from (("time", f"strategy-{stage}", "lightning-ddp", 1.0) for stage in range(3))
        for form in SCALERS:
            yield from (("time", f"ganzero-{stage}-{form}", f"plain-{form}", 1.2) for stage in range(3))
    yield "time", "ganzero-3", "two-engines-3", 0.5
    yield "peak", "ganzero-3", "two-engines-3", 1.0
    if model in ("large", "stylegan"):
        fastest = min((name for name in GROUPINGS if name in done), key=lambda name: done[name].seconds, default="")
        yield "time", "ganzero-3", fastest, 0.9
        yield "peak", "ganzero-3", fastest, 1.0
    if model == "stylegan":
        yield "time", "ganzero-3-keep-whole", "ganzero-2", 1.5
    if ranks == 1:
        yield from (("peak", f"ganzero-{stage}", "plain", 1.05) for stage in range(3))
    else:  # Plain data parallelism is exactly one all-reduce for each updated parameter.
        yield from (("traffic", f"ganzero-{stage}", "plain", 1.05) for stage in (1, 2))
