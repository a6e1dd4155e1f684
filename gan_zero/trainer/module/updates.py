"""What a phase asks of the strategy: through `GANZero`, or on the plain optimizers of Lightning's own strategies."""

import contextlib
import inspect
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gan_zero.schedule import Phase, Schedule
from gan_zero.trainer.namespace import lightning
from gan_zero.zero.comm.channel import Channel
from gan_zero.zero.core import GANZero
from gan_zero.zero.gradients import norms
from gan_zero.zero.phases import frozen, make_compiler_notice_freezing
from gan_zero.zero.skips import Skips, nonfinite_error


class Updates:
    def __init__(self, module: Any, optimizers: Mapping[str, Optimizer], schedule: Schedule) -> None:
        self._module, self._optimizers, self._schedule = module, optimizers, schedule
        self._strategy = module.trainer.strategy
        self._corrections = {name: schedule.lazy_correction(name) for name in optimizers}
        self._stepped: set[Phase] = set()

    def turn(self, phase: Phase) -> contextlib.AbstractContextManager[None]:
        """Clear the player's gradients, and freeze all else."""
        raise NotImplementedError

    def backward(self, loss: Tensor, *, retain_graph: bool) -> None:
        self._strategy.backward(loss, None, **({"retain_graph": True} if retain_graph else {}))

    def step(self, phase: Phase) -> None:
        optimizer = self._optimizers[phase.player]
        with _corrected(optimizer, self._corrections[phase.player]):
            self._strategy.optimizer_step(optimizer, lambda: None)
        optimizer.zero_grad()  # So that a hook that goes through all gradients finds only the active player's.
        if phase not in self._stepped and not self._had_gradients(phase.player):
            warnings.warn(
                f'`{phase.name}_loss` gave no parameter of "{phase.player}" a gradient, so the phase trained nothing. '
                "Check its `player`, and look for a `detach()` too many. To skip an update on purpose, return `None`.",
                stacklevel=2,
            )
        self._stepped.add(phase)

    def _had_gradients(self, player: str) -> bool:
        raise NotImplementedError

    def loss_scale(self) -> float:
        """What `backward` multiplies a loss by in this turn, where the host knows it."""
        return 1.0

    def leave_stream(self) -> None:
        """The coming backward runs on another CUDA stream, so keep no part of autograd's graph that has this one."""

    def before_step(self, optimizer: Optimizer) -> None:
        """The gradients are complete and unscaled."""

    def skip(self, phase: Phase) -> None:
        pass


class ZeroUpdates(Updates):
    def __init__(self, module: Any, optimizers: Mapping[str, Optimizer], schedule: Schedule, zero: GANZero) -> None:
        super().__init__(module, optimizers, schedule)
        self._zero = zero
        for name, player in zero._players.items():
            player.rules = schedule.rules(name)
        # If no hook can look at `p.grad` before the step, the ranks need not agree on it after each backward.
        is_overridden = lightning(module, "utilities.model_helpers").is_overridden
        watchers = [module, *(c for c in module.trainer.callbacks if not type(c).__module__.startswith("gan_zero."))]
        hooks = ("on_after_backward", "on_before_optimizer_step", "backward")
        self._watched = any(hasattr(w, hook) and is_overridden(hook, w) for w in watchers for hook in hooks) or any(
            optimizer._optimizer_step_pre_hooks for optimizer in optimizers.values()
        )

    def turn(self, phase: Phase) -> contextlib.AbstractContextManager[None]:
        self._yields = inspect.isgeneratorfunction(getattr(self._module, f"{phase.name}_loss"))
        return self._zero._turn(phase.player, phase.name)

    def backward(self, loss: Tensor, *, retain_graph: bool) -> None:
        self._strategy._settle = self._watched or self._yields  # The method goes on, and may look.
        try:
            super().backward(loss, retain_graph=retain_graph)
        finally:
            self._strategy._settle = True

    def _had_gradients(self, player: str) -> bool:
        return self._zero._players[player].had_gradients

    def loss_scale(self) -> float:
        return scale.scale if (scale := self._zero._scale()) else 1.0

    def leave_stream(self) -> None:
        self._zero._gradients.drop_accumulators()

    def skip(self, phase: Phase) -> None:
        Channel.current().agree(
            f"skipping an update as `{phase.name}_loss` gave None, which it must on all ranks alike"
        )
        self._zero._weights.end_pass()


class PlainUpdates(Updates):
    def __init__(self, module: Any, optimizers: Mapping[str, Optimizer], schedule: Schedule) -> None:
        super().__init__(module, optimizers, schedule)
        self._skips = {name: Skips(name) for name in optimizers}
        self._parameters = list(module.parameters())
        self._reached = False
        make_compiler_notice_freezing()

    @contextlib.contextmanager
    def turn(self, phase: Phase) -> Iterator[None]:
        optimizer = self._optimizers[phase.player]
        optimizer.zero_grad()
        own = {id(param) for group in optimizer.param_groups for param in group["params"]}
        with frozen([param for param in self._parameters if param.requires_grad and id(param) not in own]):
            yield

    def _had_gradients(self, player: str) -> bool:
        return self._reached

    @torch.no_grad()
    def before_step(self, optimizer: Optimizer) -> None:
        name = next(name for name, candidate in self._optimizers.items() if candidate is optimizer)
        rules = self._schedule.rules(name)
        params = [param for group in optimizer.param_groups for param in group["params"] if param.grad is not None]
        self._reached = bool(params)
        if not params:
            return
        scaled = getattr(self._strategy.precision_plugin, "scaler", None) is not None  # Then Lightning's scaler skips.
        if rules.nonfinite == "zero":
            norms.clean([norms.values_of(param.grad) for param in params])
        elif not scaled:
            nonfinite = bool(norms.any_nonfinite([norms.values_of(param.grad) for param in params]))
            if nonfinite and rules.nonfinite == "error":
                raise nonfinite_error(name)
            self._skips[name].record(nonfinite)
            if nonfinite:
                optimizer.zero_grad()  # Torch passes over parameters that have no gradient.
                return
        if rules.clip_norm is not None:
            torch.nn.utils.clip_grad_norm_(params, rules.clip_norm)
        if rules.clip_value is not None:
            torch.nn.utils.clip_grad_value_(params, rules.clip_value)


@contextlib.contextmanager
def _corrected(optimizer: Optimizer, correction: float) -> Iterator[None]:
    """Lazy regularisation's correction, for one step. Schedulers and checkpoints see only the rates without it."""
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
