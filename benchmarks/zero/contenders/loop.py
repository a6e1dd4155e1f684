"""What a contender is: a function that trains a workload for the iterations that it is given."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from zero.workloads import Step, Workload

# Called on every rank after training. On rank 0 it gives the whole parameters, by their names in the workload.
Weights = Callable[[], Mapping[str, Tensor]]


@dataclasses.dataclass(frozen=True)
class Run:
    workload: Workload
    device: torch.device
    # The numbers of the iterations. The meters live in this iterator, so it must be advanced just in time.
    iterations: Iterator[int]
    shard_size: int = 1  # For the hybrid contenders.

    def real(self) -> Tensor:
        return self.workload.real(self.device, dist.get_rank())

    def loop(self, update: Callable[[Step, Tensor], None]) -> None:
        real = self.real()
        for iteration in self.iterations:
            for step in self.workload.due(iteration):
                update(step, real)
