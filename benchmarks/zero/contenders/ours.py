"""`GANZero` in a plain loop."""

from torch import Tensor

import gan_zero
from zero.contenders.loop import Run, Weights
from zero.workloads import PLAYERS, Step


def direct(run: Run, stage: int) -> Weights:
    workload = run.workload
    zero = gan_zero.GANZero(workload, {player: workload.optimizer(player) for player in PLAYERS}, stage=stage)

    def update(step: Step, real: Tensor) -> None:
        with zero.phase(step.player) as optimizer:
            zero.backward(workload.loss(step, real))
            optimizer.step()

    run.loop(update)
    zero.close()
    return lambda: gan_zero.full_state_dict(workload)
