"""The ways that torch itself offers."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from zero.contenders.loop import Run, Weights
from zero.workloads import PLAYERS, Step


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


def _data_parallel(run: Run, optimizers: Mapping[str, torch.optim.Optimizer]) -> Weights:
    workload = run.workload
    turns: dict[str, nn.Module] = {player: _Turn(getattr(workload, player), workload.loss) for player in PLAYERS}
    if dist.get_world_size() > 1:
        for player, turn in turns.items():
            turns[player] = DistributedDataParallel(turn, broadcast_buffers=False, gradient_as_bucket_view=True)
    _train(run, lambda step, real: turns[step.player](step, real), optimizers)
    return workload.state_dict


def fsdp2(run: Run) -> Weights:
    workload = run.workload
    mesh = init_device_mesh(run.device.type, (dist.get_world_size(),))
    for param in workload.parameters():
        param.data = torch.atleast_1d(param.data)  # It can't shard a scalar.
    for player in PLAYERS:
        for unit in list(workload.units(player)):
            fully_shard(unit, mesh=mesh, reshard_after_forward=True)
        fully_shard(getattr(workload, player), mesh=mesh, reshard_after_forward=True)
    workload.list_parameters()
    _train(run, workload.loss, {player: workload.optimizer(player) for player in PLAYERS})
    sharded: dict[str, Any] = workload.state_dict()
    return lambda: {name: sharded[name].full_tensor().cpu() for name, _ in workload.named_parameters()}


def _train(run: Run, loss: Callable[[Step, Tensor], Tensor], optimizers: Mapping[str, torch.optim.Optimizer]) -> None:
    def update(step: Step, real: Tensor) -> None:
        run.workload.train_only(step.player)
        loss(step, real).backward()
        optimizers[step.player].step()
        optimizers[step.player].zero_grad()

    run.loop(update)
