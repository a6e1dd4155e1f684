"""Starts a new run from trained weights."""

from typing import Any

from pytorch_lightning import Callback, Trainer

from gan_zero import gathered

from .module import StyleGAN
from .weights import StateDict


class Transfer(Callback):
    """Loads the trained weights.

    List it after the EMA, which starts as a copy of the generator while that holds `G_ema`.

    What `states` lacks keeps its random start, the same in the generator and its average.
    """

    def __init__(self, module: StyleGAN, states: dict[str, StateDict]) -> None:
        module.generator.load_state_dict(states.pop("G_ema"), strict=False)
        module.discriminator.load_state_dict(states.pop("D"), strict=False)
        self.states = states

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        with gathered(module.generator):
            module.generator.load_state_dict(self.states.pop("G"), strict=False)
