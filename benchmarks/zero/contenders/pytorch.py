"""Torch's own data parallelism, with whole or sharded optimizers."""

from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from zero.contenders.loop import Run, Weights
from zero.workloads import PLAYERS, Step, Workload


class _Turn(nn.Module):
    """A whole loss as one forward that owns one player's parameters, so that the idle player is never reduced."""

    def __init__(self, network: nn.Module, loss: Callable[[Step, Tensor], Tensor]) -> None:
        super().__init__()
        self.network, self._loss = network, loss

    def forward(self, step: Step, real: Tensor) -> Tensor:
        return self._loss(step, real)


def plain(run: Run) -> Weights:
    return _data_parallel(run, {player: run.workload.optimizer(player) for player in PLAYERS})


def zero_redundancy(run: Run) -> Weights:
    optimizers = {
        player: ZeroRedundancyOptimizer(
            getattr(run.workload, player).parameters(),
            torch.optim.Adam,
            parameters_as_bucket_view=True,
            **run.workload.adam,
        )
        for player in PLAYERS
    }
    return _data_parallel(run, optimizers)


def wrapped_turns(workload: Workload) -> dict[str, nn.Module]:
    """For each player, a module that computes a step's loss under DDP."""
    turns: dict[str, nn.Module] = {player: _Turn(getattr(workload, player), workload.loss) for player in PLAYERS}
    if dist.get_world_size() > 1:
        for player, turn in turns.items():
            turns[player] = DistributedDataParallel(turn, broadcast_buffers=False, gradient_as_bucket_view=True)
    return turns


def _data_parallel(run: Run, optimizers: Mapping[str, torch.optim.Optimizer]) -> Weights:
    workload, turns = run.workload, wrapped_turns(run.workload)

    def update(step: Step, real: Tensor) -> None:
        workload.train_only(step.player)
        turns[step.player](step, real).backward()
        optimizers[step.player].step()
        optimizers[step.player].zero_grad()

    run.loop(update)
    return workload.state_dict
