"""Ctrl-C saves and stops, by way of the strategy's answer to SIGTERM."""

import os
import signal
from typing import Any

from pytorch_lightning import Callback, Trainer


class SaveOnInterrupt(Callback):
    """A second Ctrl-C stops at once. The strategy puts the earlier handler back when `fit` ends."""

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        rank = os.getpid()

        def terminate(*_: object) -> None:
            if os.getpid() != rank:  # a forked loader, which the terminal signals too
                return
            signal.signal(signal.SIGINT, signal.default_int_handler)
            if trainer.is_global_zero:
                os.write(2, b"\nCtrl-C: stopping as on SIGTERM. Press it again to stop without saving.\n")
            signal.raise_signal(signal.SIGTERM)

        signal.signal(signal.SIGINT, terminate)
