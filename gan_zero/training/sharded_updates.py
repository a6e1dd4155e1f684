"""The gradients and the update of a phase, on sharded state."""

import contextlib
import inspect
import json
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from gan_zero import torch_private
from gan_zero.schedule import Phase, Schedule
from gan_zero.training.loop import Loop
from gan_zero.training.updates import Updates
from gan_zero.zero.gradients.partial_sums import put_back
from gan_zero.zero.skips import Skips
from gan_zero.zero.state import ShardedState


class ShardedUpdates(Updates):
    """Updates under ZeRO."""

    def __init__(self, loop: Loop, state: ShardedState) -> None:
        super().__init__(loop, state.optimizers, state.sums)
        self._state, self._is_watched, self._average_now = state, loop.watches_gradients(), True

    def use(self, schedule: Schedule) -> None:
        """Also check that all ranks have the same schedule. Collective."""
        described = schedule.to_dict()
        self._state.group.require_same("schedule", [json.dumps(each) for each in (*described.pop("phases"), described)])
        super().use(schedule)

    def finish_run(self) -> None:
        # Below stage 2, nothing else in such a run would stop the other ranks from counting it if one has failed.
        if not (run := self._run).is_last and self._state.settings.stage < 2:
            self._state.group.agree(f'adding to the sum of phase "{run.label}"', key=run.number)
        super().finish_run()

    def skip(self, phase: Phase) -> None:
        reason = f"{self._loop.name_loss(phase)} gave None, which it must on all ranks alike"
        self._state.group.agree(f"skipping an update as {reason}")
        self._state.weights.end_pass()

    def loss_scale(self) -> float:
        return scale.scale if (scale := self._state.loss_scale) else 1.0

    def leave_stream(self) -> None:
        self._state.gradients.drop_accumulators()

    def _watching_shared_forward(self) -> contextlib.AbstractContextManager[None]:
        return self._state.observer.watching_shared_forward()

    def _all_parameters(self) -> Iterable[Tensor]:
        return self._state.slots

    def _training_only(self, phase: Phase) -> contextlib.AbstractContextManager[None]:
        # If nobody can look at `p.grad` before the step, the ranks need not agree on it after each backward. Within a
        # sum they don't either, as under DDP's `no_sync`, unless a hook is about to see all of it.
        yields = inspect.isgeneratorfunction(self._loop.loss_function(phase))  # It goes on after each backward.
        self._average_now = self._run.is_last and (
            self._is_watched
            or any(torch_private.has_step_pre_hooks(self.optimizers[player]) for player in phase.players)
            or (yields and phase.accumulate == 1)
        )
        return self._state.training_only(phase.players, phase.name)

    def _stepping_later(self, phase: Phase) -> contextlib.AbstractContextManager[None]:
        return self._state.observer.watching_late_update(phase.name)

    def _backward(self, loss: Tensor, options: dict[str, Any], prune: bool, is_last: bool | None) -> None:
        if prune and (own := [param for param in self._parameters(self._run.phase.players) if param.requires_grad]):
            options["inputs"] = own
        self._state.is_last_backward = is_last
        try:
            self._loop.backward(loss, average_now=self._average_now, **options)
        finally:
            self._state.is_last_backward = None

    def _step(self, phase: Phase, player: str) -> None:
        (stepping := self._state.players[player]).rules = self.schedule.rules(player)
        try:
            super()._step(phase, player)
        finally:
            stepping.rules = None  # They don't apply to a step that the user makes.

    def _put_back(self, gradients: dict[Tensor, Tensor]) -> None:
        put_back(gradients, self._state.gradients)

    def _had_gradients(self, player: str) -> bool:
        return self._state.players[player].had_gradients

    def _skips_of(self, player: str) -> Skips:
        return self._state.players[player].skips
