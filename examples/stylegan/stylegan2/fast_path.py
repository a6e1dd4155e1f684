"""Keeps the fast path only where its kernels work."""

import sys
from typing import Any

from pytorch_lightning import Callback, Trainer

from .architecture import DTYPES
from .module import build_schedule
from .ops.backend import set_backend
from .ops.verify import find_fault


class KernelCheck(Callback):
    """Tries the fast ops on each rank's GPU. If any rank finds a fault, all train as with --plain."""

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        fault = find_fault(trainer.strategy.root_device, DTYPES[module.config.precision])
        if fault is not None:
            print(
                f"Warning: on rank {trainer.global_rank}, {fault}. Training goes on as with --plain, which is slower. "
                "The fast path needs Triton, a C compiler and Python's headers.",
                file=sys.stderr,
                flush=True,
            )
        if not trainer.strategy.reduce_boolean_decision(fault is None):
            set_backend("plain")
            module.schedule = build_schedule(module.config, ranks=trainer.world_size, recomputed=module.recompute > 0)
