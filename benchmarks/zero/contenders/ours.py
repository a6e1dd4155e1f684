"""`GANZero` in a plain loop."""

from typing import Any

from torch import Tensor

import gan_zero
from zero.contenders.loop import Run, Weights
from zero.workloads import PLAYERS, Step


def roomy(run: Run) -> Weights:
    """Stage 3 with larger windows and buckets, which spend some of the memory that two stock engines take."""
    elements = sum(param.numel() for param in run.workload.parameters())
    sizes = {"stage3_prefetch_bucket_size": elements // 4, "reduce_bucket_size": elements // 12}
    return direct(run, 3, deepspeed_config={"zero_optimization": sizes})


def hybrid(run: Run, stage: int) -> Weights:
    return direct(run, stage, shard_size=run.shard_size)


def direct(run: Run, stage: int, **options: Any) -> Weights:
    workload = run.workload
    optimizers = {player: workload.optimizer(player) for player in PLAYERS}
    zero = gan_zero.GANZero(workload, optimizers, stage=stage, broadcast_buffers=False, **options)  # As DDP is run.

    def update(step: Step, real: Tensor) -> None:
        with zero.phase(step.player) as optimizer:
            zero.backward(workload.loss(step, real))
            optimizer.step()

    run.loop(update)
    zero.close()
    return lambda: gan_zero.full_state_dict(workload)
