"""The gradients and the update of a phase: on sharded state, or on the plain optimizers of a framework's strategies."""

import contextlib
import inspect
import json
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gan_zero import torch_private
from gan_zero.schedule import Phase, Schedule
from gan_zero.training.loop import Loop
from gan_zero.zero.freezing import frozen
from gan_zero.zero.gradients.clipping import Clipper
from gan_zero.zero.layout import parameters_of
from gan_zero.zero.skips import Skips
from gan_zero.zero.state import ShardedState


class Updates:
    """What the runner does with a player's optimizer in a phase."""

    def __init__(self, loop: Loop, schedule: Schedule, optimizers: Mapping[str, Optimizer]) -> None:
        self._loop, self.schedule, self.optimizers = loop, schedule, optimizers  # Its owner keeps this up to date.
        self._corrections = {name: schedule.lazy_correction(name) for name in optimizers}
        self._stepped: set[Phase] = set()
        self._average_now = True

    def in_phase(self, phase: Phase) -> contextlib.AbstractContextManager[None]:
        """Clear the player's gradients, and freeze all other parameters, within this context."""
        raise NotImplementedError

    def backward(self, loss: Tensor, *, retain_graph: bool) -> None:
        self._loop.backward(loss, retain_graph=retain_graph, average_now=self._average_now)

    def step(self, phase: Phase) -> None:
        """Step the player's optimizer and clear its gradients. Warns if the phase's first step had none."""
        optimizer = self.optimizers[phase.player]
        with _corrected(optimizer, self._corrections[phase.player]):
            self._loop.step(optimizer)
        optimizer.zero_grad()  # So that a hook that goes through all gradients finds only the active player's.
        if phase not in self._stepped and not self._had_gradients(phase.player):
            warnings.warn(
                f'{self._loop.name_loss(phase)} gave no parameter of "{phase.player}" a gradient, so the phase trained '
                "nothing. Check its `player`, and look for a `detach()` too many. To skip an update on purpose, return "
                "`None`.",
                stacklevel=2,
            )
        self._stepped.add(phase)

    def skip(self, phase: Phase) -> None:
        """End a phase whose loss was `None`, without an update."""

    def loss_scale(self) -> float:
        """Return what `backward` multiplies a loss by in this phase, where the host knows it."""
        return 1.0

    def leave_stream(self) -> None:
        """Drop autograd's nodes that are tied to this CUDA stream, as the coming backward runs on another."""

    def _had_gradients(self, player: str) -> bool:
        raise NotImplementedError


class ShardedUpdates(Updates):
    """Updates under ZeRO."""

    def __init__(self, loop: Loop, schedule: Schedule, state: ShardedState) -> None:
        """Check that all ranks have the same schedule. Collective."""
        super().__init__(loop, schedule, state.optimizers)
        self._state = state
        described = schedule.to_dict()
        state.group.require_same(
            "schedule", [json.dumps(each) for each in (*described["phases"], described["players"])]
        )
        self._is_watched = loop.watches_gradients()

    def in_phase(self, phase: Phase) -> contextlib.AbstractContextManager[None]:
        # If nobody can look at `p.grad` before the step, the ranks need not agree on it after each backward.
        self._average_now = (
            self._is_watched
            or torch_private.has_step_pre_hooks(self.optimizers[phase.player])
            or inspect.isgeneratorfunction(self._loop.loss_function(phase))  # It goes on after each backward.
        )
        return self._state.training_only(phase.player, phase.name)

    def step(self, phase: Phase) -> None:
        player = self._state.players[phase.player]
        player.rules = self.schedule.rules(phase.player)
        try:
            super().step(phase)
        finally:
            player.rules = None  # They don't apply to a step that the user makes.

    def skip(self, phase: Phase) -> None:
        reason = f"{self._loop.name_loss(phase)} gave None, which it must on all ranks alike"
        self._state.group.agree(f"skipping an update as {reason}")
        self._state.weights.end_pass()

    def loss_scale(self) -> float:
        return scale.scale if (scale := self._state.loss_scale) else 1.0

    def leave_stream(self) -> None:
        self._state.gradients.drop_accumulators()

    def _had_gradients(self, player: str) -> bool:
        return self._state.players[player].had_gradients


class PlainUpdates(Updates):
    """Updates of plain optimizers, under Lightning's own strategies."""

    def __init__(self, loop: Loop, schedule: Schedule, optimizers: Mapping[str, Optimizer]) -> None:
        super().__init__(loop, schedule, optimizers)
        self._skips = {name: Skips(name) for name in optimizers}
        self._reached = False
        torch_private.make_compiler_notice_freezing()

    @contextlib.contextmanager
    def in_phase(self, phase: Phase) -> Iterator[None]:
        optimizer = self.optimizers[phase.player]
        optimizer.zero_grad()
        own = {id(param) for param in parameters_of(optimizer)}
        with frozen([param for param in self._loop.model.parameters() if param.requires_grad and id(param) not in own]):
            yield

    @torch.no_grad()
    def before_step(self, optimizer: Optimizer, *, scaler_skips: bool) -> None:
        """Check and clip the gradients. The framework calls this, as only it knows when they are unscaled."""
        name = next(name for name, candidate in self.optimizers.items() if candidate is optimizer)
        rules = self.schedule.rules(name)
        params = [param for param in parameters_of(optimizer) if param.grad is not None]
        self._reached = bool(params)
        if not params:
            return
        clipper = Clipper(params, [param.grad for param in params], self._loop.device)
        clipper.measure(rules)
        checks = rules.nonfinite != "zero" and not scaler_skips
        if checks and self._skips[name].should_skip(bool(clipper.find_nonfinite()), rules):
            optimizer.zero_grad()  # Torch passes over parameters that have no gradient.
        else:
            clipper.clip(rules)

    def _had_gradients(self, player: str) -> bool:
        return self._reached


@contextlib.contextmanager
def _corrected(optimizer: Optimizer, correction: float) -> Iterator[None]:
    """Apply lazy regularisation's correction to the rates for one step. Schedulers and checkpoints never see it."""
    if correction == 1:
        yield
        return
    before: list[dict[str, Any]] = [
        {key: group[key] for key in ("lr", "betas") if key in group} for group in optimizer.param_groups
    ]
    for group in optimizer.param_groups:
        group["lr"] = group["lr"] * correction
        if "betas" in group:
            group["betas"] = tuple(beta**correction for beta in group["betas"])
    try:
        yield
    finally:
        for group, values in zip(optimizer.param_groups, before, strict=True):
            group.update(values)
