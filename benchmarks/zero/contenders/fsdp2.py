"""FSDP2, with each network as a root of its own."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from zero.contenders.loop import Run, Weights
from zero.workloads import PLAYERS, Step


def train(run: Run, layers: int | None, hybrid: bool = False) -> Weights:
    workload, ranks = run.workload, dist.get_world_size()
    if hybrid:
        shape = ranks // run.shard_size, run.shard_size
        mesh = init_device_mesh(run.device.type, shape, mesh_dim_names=("replicate", "shard"))
    else:
        mesh = init_device_mesh(run.device.type, (ranks,))
    names = [name for name, _ in workload.named_parameters()]  # Grouping renames them, and keeps their order.
    for param in workload.parameters():
        param.data = torch.atleast_1d(param.data)  # It can't shard a scalar.
    networks: dict[str, Any] = {}
    for player in PLAYERS:
        for unit in workload.group_layers(player, layers) if layers else ():
            fully_shard(unit, mesh=mesh, reshard_after_forward=True)
        networks[player] = fully_shard(getattr(workload, player), mesh=mesh, reshard_after_forward=bool(layers))
    workload.list_parameters()
    optimizers = {player: workload.optimizer(player) for player in PLAYERS}
    sharded: dict[str, Any] = dict(zip(names, workload.parameters(), strict=True))

    def update(step: Step, real: Tensor) -> None:
        workload.train_only(step.player)
        with _keeping_weights(networks[step.player]) if step.name in workload.penalties else contextlib.nullcontext():
            loss = workload.loss(step, real)
        loss.backward()
        if not layers:  # No backward frees a network that only made fakes.
            for network in networks.values():
                network.reshard()
        optimizers[step.player].step()
        optimizers[step.player].zero_grad()

    run.loop(update)
    return lambda: {name: param.full_tensor().cpu() for name, param in sharded.items()}


@contextlib.contextmanager
def _keeping_weights(network: Any) -> Iterator[None]:
    """A penalty's own backward would free the weights that the backward through it reads."""
    network.set_reshard_after_backward(False)
    yield
    network.set_reshard_after_backward(True)
