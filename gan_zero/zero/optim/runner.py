"""`OptimizerRunner`: runs the optimizer's own code, with something that this rank holds in place of its parameters.

| The optimizer is | Its step runs on | In |
|---|---|---|
| An elementwise one of torch's or DeepSpeed's | Plain tensors: this rank's slices of the masters | `on_slices` |
| Muon or Adafactor | Plain tensors: the whole masters that this rank owns | `on_owners` |
| Any other | `ShardedTensor`s, which are exact whatever is done to them | `on_sharded` |
| One that can't run on those | All its parameters, holding the whole masters | `on_wholes` |

The other methods of the user's class, such as a schedule-free optimizer's `eval`, run in one of the last two ways.
"""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from gan_zero.zero.gradients.all_reduce import Gradients, Pieces
from gan_zero.zero.layout import Slot
from gan_zero.zero.optim.base import OptimizerShards, Swap
from gan_zero.zero.optim.on_owners import OnOwners
from gan_zero.zero.optim.on_sharded import OnShardedTensors
from gan_zero.zero.optim.on_slices import OnParameters, OnSlices
from gan_zero.zero.optim.on_wholes import OnWholes
from gan_zero.zero.optim.traits import OptimizerTraits
from gan_zero.zero.settings import Settings
from gan_zero.zero.weights.replicated import Weights


class OptimizerRunner(OptimizerShards):
    """Chooses the swaps for an optimizer, and enters and leaves them around its code."""

    step_swap: Swap

    def __init__(self, player: str, optimizer: Optimizer, traits: OptimizerTraits, settings: Settings) -> None:
        super().__init__(player, optimizer, settings)
        self.traits = traits
        self._swaps: dict[type[Swap], Swap] = {}

    def attach(self, slots: Sequence[Slot], weights: Weights, gradients: Gradients) -> None:
        super().attach(slots, weights, gradients)
        for_steps, for_methods = self._choose()
        if for_steps is OnWholes and OnWholes not in self._swaps and self.settings.stage:
            self._warn_of_whole_state()
        self._swaps = {kind: self._swaps.get(kind) or kind(self) for kind in (for_steps, for_methods)}
        self.step_swap, self.method_swap = self._swaps[for_steps], self._swaps[for_methods]

    @property
    def shards_state(self) -> bool:
        """Whether the state may hold `ShardedTensor`s."""
        return type(self.step_swap) is not OnWholes and any(slot.sliced for slot in self.slots)

    def running_step(self, pieces: Pieces) -> contextlib.AbstractContextManager[None]:
        """Return the context in which the optimizer steps with these gradients. Collective."""
        return self._swapped(self.step_swap, pieces)

    def running_method(self) -> contextlib.AbstractContextManager[None]:
        """Return the context for any other method of the user's class. Collective, if that uses any values."""
        swap = self.method_swap
        is_needless = type(swap) is OnParameters or (isinstance(swap, OnWholes) and not swap.is_needed_for_methods)
        return contextlib.nullcontext() if is_needless or self.is_running else self._swapped(swap, None)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Swap the parameters back for a block in the middle of the optimizer's code, such as its closure."""
        if (swap := self.swap) is None:
            yield
            return
        is_stepping = self.is_stepping
        self._leave(publish=True)
        yield
        self._enter(swap, None, is_stepping=is_stepping)

    @contextlib.contextmanager
    def bypassed(self, *, is_alone: bool = False) -> Iterator[None]:
        """Swap nothing for the methods called in a block. Saving and loading code needs the real parameters."""
        before, self._is_bypassed, self.is_alone = (self._is_bypassed, self.is_alone), True, is_alone
        try:
            yield
        finally:
            self._is_bypassed, self.is_alone = before

    def swapped_for(self, value: Any) -> Any:
        """Return what the running code has in place of this value, if it is a parameter, or else the value."""
        return self.swap.swapped_for(value) if isinstance(self.swap, OnShardedTensors) else value

    def parameter_for(self, value: Any) -> Any:
        """Undo `swapped_for`."""
        return self.method_swap.parameter_for(value) if isinstance(self.method_swap, OnShardedTensors) else value

    def _choose(self) -> tuple[type[Swap], type[Swap]]:
        """Return the swaps for steps and for other methods."""
        if all(slot.master is slot.param for slot in self.slots):
            return OnParameters, OnParameters
        is_sliced = all(slot.sliced for slot in self.slots)
        general = OnShardedTensors if is_sliced and not self.traits.needs_wholes else OnWholes
        if self.traits.is_elementwise:
            return OnSlices, general
        if self.traits.is_per_tensor:
            return OnOwners if is_sliced and self.group.shards.size > 1 else OnWholes, general
        return general, general

    @contextlib.contextmanager
    def _swapped(self, swap: Swap, pieces: Pieces | None) -> Iterator[None]:
        self._enter(swap, pieces, is_stepping=pieces is not None)
        try:
            yield
        except BaseException:
            if self.swap is not None:
                self._leave(publish=False)  # Other ranks may not have raised.
            raise
        self._leave(publish=True)

    @torch.no_grad()
    def _enter(self, swap: Swap, pieces: Pieces | None, *, is_stepping: bool) -> None:
        self.is_stepping = is_stepping
        swap.swap_in(pieces)
        self.swap = swap

    @torch.no_grad()
    def _leave(self, *, publish: bool) -> None:
        assert self.swap is not None
        swap, self.swap = self.swap, None
        written, self.loads = swap.swap_out(), 0
        if publish:
            swap.publish(written)
        self.weights.restore_formats()

    def _warn_of_whole_state(self) -> None:
        if self.group.shards.size > 1 and self.group.rank == 0:
            warnings.warn(
                f'The optimizer of "{self.player}", {type(self.optimizer).__name__}, needs whole tensors: '
                f"{self.traits.needs_wholes}. It trains exactly, but every rank keeps its whole state. That is "
                f"{self.describe_size()} for each value that it stores per weight, where Adam would take "
                f"{self.describe_size(self.group.shards.size)}. During its step, every rank also holds this player's "
                "whole weights and gradients.",
                stacklevel=2,
            )
