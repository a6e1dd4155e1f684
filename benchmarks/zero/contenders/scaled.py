"""One loop with a `GradScaler` of its own and torch's clipping, under DDP and under `GANZero`."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

import gan_zero
from zero.contenders.loop import Run, Weights
from zero.contenders.pytorch import wrapped_turns
from zero.workloads import PLAYERS, Step

_MAX_NORM = 1e6  # Clipping does all its work and changes nothing, so the result is still that of `plain`.


def plain(run: Run, fused: bool) -> Weights:
    turns = wrapped_turns(run.workload)
    _train(run, _optimizers(run, fused), lambda step, real: turns[step.player](step, real))
    return run.workload.state_dict


def ours(run: Run, stage: int, fused: bool) -> Weights:
    optimizers = _optimizers(run, fused)
    zero = gan_zero.GANZero(run.workload, optimizers, stage=stage, broadcast_buffers=False)
    _train(run, optimizers, run.workload.loss)
    zero.close()
    return lambda: gan_zero.full_state_dict(run.workload)


def _optimizers(run: Run, fused: bool) -> dict[str, Optimizer]:
    run.workload.adam["fused"] = fused
    return {player: run.workload.optimizer(player) for player in PLAYERS}


def _train(run: Run, optimizers: Mapping[str, Optimizer], loss: Callable[[Step, Tensor], Tensor]) -> None:
    scaler = torch.amp.GradScaler(run.device.type)

    def update(step: Step, real: Tensor) -> None:
        optimizer = optimizers[step.player]
        run.workload.train_only(step.player)
        scaler.scale(loss(step, real)).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], _MAX_NORM)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    run.loop(update)
