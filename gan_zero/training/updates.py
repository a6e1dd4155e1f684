"""The gradients and the update of a phase. `sharded_updates` and `plain_updates` fill in what depends on sharding."""

import contextlib
import dataclasses
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import Optimizer

from gan_zero import activity
from gan_zero.schedule import Phase, Schedule
from gan_zero.training.loop import Loop
from gan_zero.zero.freezing import frozen
from gan_zero.zero.gradients.partial_sums import PartialSum, take_gradients
from gan_zero.zero.layout import parameters_of
from gan_zero.zero.skips import Skips
from gan_zero.zero.stage3.parameter import shard_of


@dataclasses.dataclass
class _Run:
    """The run of a phase that is under way."""

    label: str
    phase: Phase
    number: int  # From 1, since the phase's last update.

    @property
    def is_last(self) -> bool:
        """Whether it completes the sum for an update."""
        return self.number == self.phase.accumulate


class Updates:
    """What the runner does with the players' optimizers in a phase.

    Gradients that wait for a later update are in `sums`, by the label of their phase. They go back into `p.grad` just
    before that phase's next backward.
    """

    schedule: Schedule
    _run: _Run

    def __init__(self, loop: Loop, optimizers: Mapping[str, Optimizer], sums: dict[str, PartialSum]) -> None:
        self._loop, self.optimizers, self.sums = loop, optimizers, sums  # Its owner keeps `optimizers` up to date.
        self._stepped: set[tuple[str, str]] = set()  # The names of phases, each with a player.

    def use(self, schedule: Schedule) -> None:
        """Follow this schedule from now on."""
        self.schedule = schedule
        self._corrections = {name: schedule.lazy_correction(name) for each in schedule.phases for name in each.players}

    def drop_stale_sums(self) -> None:
        """Free the sums that no update will use. Warns of one that a changed schedule has cut short."""
        for label, total in list(self.sums.items()):
            phase = self.schedule.by_label.get(label)
            if phase is None or (phase.players, phase.accumulate) != (total.players, total.accumulate):
                del self.sums[label]
                warnings.warn(
                    f'Phase "{label}" had accumulated {total.count} of {total.accumulate} gradients. They are dropped, '
                    "as the schedule no longer has this phase with the same `player` and `accumulate`. To lose none, "
                    "change the schedule just after an update.",
                    stacklevel=2,
                )
            # A complete sum is left over if an error has cut a simultaneous iteration short.
            elif total.count == total.accumulate or (phase.stop is not None and self._loop.iteration >= phase.stop):
                del self.sums[label]

    def freezing_all_but(self, players: Collection[str]) -> contextlib.AbstractContextManager[None]:
        """Return a context in which only these players' parameters are trainable."""
        own = {id(param) for param in self._parameters(players)}
        return frozen([param for param in self._all_parameters() if param.requires_grad and id(param) not in own])

    @contextlib.contextmanager
    def in_shared_forward(self, players: Collection[str]) -> Iterator[None]:
        """Enter the context for the shared forward, which builds a graph only to these players."""
        with self.freezing_all_but(players), self._watching_shared_forward():
            yield

    def in_phase(self, label: str, phase: Phase) -> contextlib.AbstractContextManager[None]:
        """Return the context for one run of a phase, with its players' gradients cleared and all others frozen."""
        self._run = _Run(label, phase, self.sums[label].count + 1 if label in self.sums else 1)
        return self._training_only(phase)

    def backward(self, loss: Tensor, *, retain_graph: bool, prune: bool = False, is_last: bool | None = True) -> None:
        """Add a loss's gradients to the phase's.

        `prune` says that its graph also leads to players that are idle. `is_last` says whether it is the last loss of
        this run, if that is known.
        """
        self._resume_sum(self._run.label, self._run.phase)
        options: dict[str, Any] = {"retain_graph": True} if retain_graph else {}
        self._backward(loss, options, prune, self._run.is_last and is_last)

    def finish_run(self) -> None:
        """Update the phase's players, or set its gradients aside if their update comes later."""
        run, phase = self._run, self._run.phase
        self._resume_sum(run.label, phase)
        if run.is_last and not self.schedule.simultaneous:
            self._step_all(phase)
        else:
            self.sums[run.label] = PartialSum(phase.players, phase.accumulate, run.number, self._take(phase.players))

    def step_if_complete(self, label: str, phase: Phase) -> None:
        """Make the update of a simultaneous phase, if it has run `accumulate` times."""
        if label in self.sums and self.sums[label].count == phase.accumulate:
            with self._stepping_later(phase):
                self._resume_sum(label, phase)
                self._step_all(phase)

    def skip(self, phase: Phase) -> None:
        """End a run whose loss was `None`. It adds nothing to the phase's sum, and doesn't count."""

    def loss_scale(self) -> float:
        """Return what `backward` multiplies a loss by in this phase, where the host knows it."""
        return 1.0

    def leave_stream(self) -> None:
        """Drop autograd's nodes that are tied to this CUDA stream, as the coming backward runs on another."""

    def _parameters(self, players: Iterable[str]) -> list[Tensor]:
        return [param for player in players for param in parameters_of(self.optimizers[player])]

    def _resume_sum(self, label: str, phase: Phase) -> None:
        if (total := self.sums.pop(label, None)) is not None:
            held = total.gradients  # A parameter may have left its optimizer since.
            self._put_back({param: held[param] for param in self._parameters(phase.players) if param in held})

    def _step_all(self, phase: Phase) -> None:
        # A hook that goes through all gradients finds only those of the player that steps.
        waiting = {player: self._take([player]) for player in phase.players[1:]}
        for player in phase.players:
            if player in waiting:
                self._put_back(waiting.pop(player))
            self._step(phase, player)

    def _step(self, phase: Phase, player: str) -> None:
        """Step an optimizer and its schedulers, and clear its gradients. Warns if the phase's first step had none."""
        optimizer = self.optimizers[player]
        with _corrected(optimizer, self._corrections[player]):
            self._loop.step(optimizer)
        # Fused optimizers, and those that write to `p.data`, don't tell autograd that they have changed a weight. A
        # graph from `shared_forward` would then pair old activations with new weights. Stage 3 tells it by itself.
        increment_version([p for p in parameters_of(optimizer) if p.grad is not None and shard_of(p) is None])
        self._loop.before_zero_grad(optimizer)
        optimizer.zero_grad()
        had_gradients = self._had_gradients(player)
        if (phase.name, player) not in self._stepped and not had_gradients:
            warnings.warn(
                f'{self._loop.name_loss(phase)} gave no parameter of "{player}" a gradient, so the phase trained '
                "nothing. Check its `player`, and look for a `detach()` too many. To skip an update on purpose, return "
                "`None`.",
                stacklevel=2,
            )
        self._stepped.add((phase.name, player))
        if (steps := self._loop.scheduler_steps(optimizer)) and had_gradients and not self._skips_of(player).in_a_row:
            for step in steps:
                step()

    # What each kind of updates does in its own way.

    def _watching_shared_forward(self) -> contextlib.AbstractContextManager[None]:
        return activity.Span("shared_forward")

    def _all_parameters(self) -> Iterable[Tensor]:
        raise NotImplementedError

    def _training_only(self, phase: Phase) -> contextlib.AbstractContextManager[None]:
        raise NotImplementedError

    def _stepping_later(self, phase: Phase) -> contextlib.AbstractContextManager[None]:
        """Return the context for a phase's update that comes after the other phases have run."""
        return contextlib.nullcontext()

    def _backward(self, loss: Tensor, options: dict[str, Any], prune: bool, is_last: bool | None) -> None:
        raise NotImplementedError

    def _take(self, players: Iterable[str]) -> dict[Tensor, Tensor]:
        """Move these players' gradients out of `p.grad`, in true units."""
        return take_gradients(self._parameters(players))

    def _put_back(self, gradients: dict[Tensor, Tensor]) -> None:
        raise NotImplementedError

    def _had_gradients(self, player: str) -> bool:
        raise NotImplementedError

    def _skips_of(self, player: str) -> Skips:
        raise NotImplementedError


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
