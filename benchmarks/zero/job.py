"""One run of one contender."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    contender: str = "plain"
    model: str
    device: str
    ranks: int
    threads: int = 1
    blocks: int
    counting: bool = True
    shard_size: int  # For the hybrid contenders.
    nodes: tuple[int, ...] = ()  # From `link.two_nodes`, each for `shard_size` ranks. Without them, all use loopback.
