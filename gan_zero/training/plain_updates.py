"""The gradients and the update of a phase, on the plain optimizers of a framework's own strategies."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gan_zero import activity, torch_private
from gan_zero.comm.group import Group
from gan_zero.schedule import Phase
from gan_zero.training.loop import Loop
from gan_zero.training.updates import Updates
from gan_zero.zero.gradients.clipping import Clipper
from gan_zero.zero.layout import parameters_of
from gan_zero.zero.metrics import GradientNorm, player_metrics
from gan_zero.zero.skips import Skips


class PlainUpdates(Updates):
    """Updates of plain optimizers, under Lightning's own strategies. `scaler` is the `GradScaler` of fp16."""

    def __init__(self, loop: Loop, optimizers: Mapping[str, Optimizer], scaler: Any) -> None:
        super().__init__(loop, optimizers, {})
        self._skips = {name: Skips(name, warns=Group().rank == 0) for name in optimizers}
        self._norms = {name: GradientNorm() for name in optimizers}
        self._scaler, self._reached = scaler, False
        torch_private.make_compiler_notice_freezing()

    @torch.no_grad()
    def before_step(self, optimizer: Optimizer) -> None:
        """Check and clip the gradients. The framework calls this, as only it knows when they are unscaled."""
        name = next(name for name, candidate in self.optimizers.items() if candidate is optimizer)
        rules = self.schedule.rules(name)
        params = [param for param in parameters_of(optimizer) if param.grad is not None]
        self._reached = bool(params)
        if not params:
            return
        # The framework leaves it to a fused optimizer to unscale, which is too late for clipping.
        is_scaled = self._scaler is not None and torch_private.unscales_by_itself(optimizer)
        if is_scaled and (rules.clip_norm or rules.clip_value):
            self._scaler.unscale_(optimizer)
            is_scaled = False
        clipper = Clipper(params, [param.grad for param in params], self._loop.device)
        clipper.measure(rules)
        self._norms[name].note_update(range(len(params)), clipper.each_norm(2) / (self._scale() if is_scaled else 1))
        if self._scaler is not None:  # It skips by itself.
            self._skips[name].record_later(clipper.find_nonfinite(), self._scale())
        checks = rules.nonfinite != "zero" and self._scaler is None
        if checks and self._skips[name].should_skip(bool(clipper.find_nonfinite()), rules):
            optimizer.zero_grad()  # Torch passes over parameters that have no gradient.
        else:
            clipper.clip(rules)

    def new_metrics(self) -> dict[str, Tensor]:
        """Return the metrics of the players that have had an update since the last call."""
        metrics: dict[str, Tensor] = {}
        for name, norm in self._norms.items():
            if norm.take_news():
                metrics |= player_metrics(name, norm, self._skips[name], self._scaler and self._scale())
        return metrics

    def _all_parameters(self) -> Iterable[Tensor]:
        return self._loop.model.parameters()

    @contextlib.contextmanager
    def _training_only(self, phase: Phase) -> Iterator[None]:
        for player in phase.players:
            self.optimizers[player].zero_grad()
        with self.freezing_all_but(phase.players), activity.Span(f"phase.{phase.name}"):
            yield

    def _step(self, phase: Phase, player: str) -> None:
        with activity.Span(f"step.{player}"):
            super()._step(phase, player)

    def _backward(self, loss: Tensor, options: dict[str, Any], prune: bool, is_last: bool | None) -> None:
        # It can't prune, as DDP waits for every parameter that the graph leads to. The frozen ones get no gradient.
        self._loop.backward(loss, average_now=True, **options)

    def _take(self, players: Iterable[str]) -> dict[Tensor, Tensor]:
        # These are copies, as DDP may keep gradients in its buckets. Any player's step may change the scale.
        scale = self._scale()
        return {param: gradient / scale for param, gradient in super()._take(players).items()}

    def _put_back(self, gradients: dict[Tensor, Tensor]) -> None:
        scale = self._scale()
        for param, gradient in gradients.items():
            param.grad = gradient if self._scaler is None else gradient.mul_(scale)

    def _scale(self) -> Tensor | int:
        return 1 if self._scaler is None else self._scaler.scale(torch.ones((), device=self._loop.device))

    def _had_gradients(self, player: str) -> bool:
        return self._reached

    def _skips_of(self, player: str) -> Skips:
        return self._skips[player]
