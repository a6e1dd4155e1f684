"""Running one iteration of a schedule: for each phase that is due, its losses, their backwards, and its update."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from gan_zero.recomputation.modules import Recomputation, recomputed_in
from gan_zero.schedule import Phase, Schedule
from gan_zero.training.compiling import CompiledLoss
from gan_zero.training.graphs.capture import Recorder
from gan_zero.training.graphs.phase import GraphedPhase
from gan_zero.training.loop import Loop
from gan_zero.training.losses import Losses
from gan_zero.training.shared_forward import Graph, SharedBatch, require_single_backward
from gan_zero.training.updates import Updates
from gan_zero.zero.layout import parameters_of


@dataclasses.dataclass
class _Prepared:
    """What is kept of a phase from one run to the next."""

    phase: Phase
    compiled: CompiledLoss | None
    losses: Losses
    graphed: GraphedPhase | None
    recomputed: list[nn.Module]


class Runner:
    """Runs the iterations of a schedule. With `shares_graphs`, they have a shared forward."""

    def __init__(self, loop: Loop, updates: Updates, schedule: Schedule, *, shares_graphs: bool) -> None:
        self._loop, self._updates, self._shares_graphs = loop, updates, shares_graphs
        self._prepared: dict[str, _Prepared] = {}  # By label.
        self.use(schedule)

    @property
    def schedule(self) -> Schedule:
        return self._updates.schedule

    def use(self, schedule: Schedule) -> None:
        """Follow this schedule from now on. Phases that it leaves alone keep their graphs. Collective."""
        if schedule.simultaneous and self._shares_graphs:
            for phase in schedule.phases:
                require_single_backward(phase)
        self._updates.use(schedule)
        self._prepared = {label: self._prepare(label, phase) for label, phase in schedule.by_label.items()}

    def run_iteration(self, batch: Any, shared_forward: Callable[[Any], Any] | None) -> None:
        """Run the shared forward, if there is one, and then each phase that is due."""
        self._updates.drop_stale_sums()
        due = self.schedule.due_by_label(self._loop.iteration)
        if shared_forward is None:
            for label in due:
                self._run(label, batch, "none")
        else:
            self._run_after(shared_forward, batch, due)
        if self.schedule.simultaneous:
            for label, phase in due.items():
                self._updates.step_if_complete(label, phase)

    def _run_after(self, shared_forward: Callable[[Any], Any], batch: Any, due: Mapping[str, Phase]) -> None:
        """Run the shared forward, with a graph only to the players that are due, and then the phases on its result."""
        with self._updates.in_shared_forward({player for phase in due.values() for player in phase.players}):
            result = shared_forward(batch)
        owners = {id(param): name for name, each in self._updates.optimizers.items() for param in parameters_of(each)}
        shared = SharedBatch(result, list(due.values()), owners, simultaneous=self.schedule.simultaneous)
        for index, label in enumerate(due):
            with shared.explaining(index):
                self._run(label, *shared.take(index))

    def _run(self, label: str, batch: Any, graph: Graph) -> None:
        updates, prepared = self._updates, self._prepared[label]
        phase = prepared.phase
        backward = functools.partial(updates.backward, prune=self.schedule.simultaneous and graph != "none")
        prepared.losses.set_iteration(self._loop.iteration)
        for _ in range(phase.repeat):
            with updates.in_phase(label, phase), Recomputation(prepared.recomputed):
                if prepared.graphed is not None:
                    results, logs = prepared.graphed.backpropagate(batch)
                else:
                    results, logs = prepared.losses.backpropagate(batch, backward, graph), []
                if not results:
                    updates.skip(phase)
                    continue
                updates.finish_run()
                self._loop.emit(logs)
                self._loop.finish_phase(phase, results)

    def _prepare(self, label: str, phase: Phase) -> _Prepared:
        if (before := self._prepared.get(label)) is not None and before.phase == phase:
            return before
        compiled = graphed = None
        if phase.compile:  # The compiled code is the loss function alone, so no key of the phase changes it.
            compiled = before.compiled if before else None
            compiled = compiled or CompiledLoss(self._loop, phase, retains_graphs=self._shares_graphs)
        losses = Losses(self._loop, phase, compiled)
        if phase.cuda_graph and self._loop.device.type == "cuda":
            graphed = GraphedPhase(self._loop, phase, self._updates, self._recorder, losses.backpropagate)
        return _Prepared(phase, compiled, losses, graphed, recomputed_in(phase, self._loop.model))

    @functools.cached_property
    def _recorder(self) -> Recorder:
        return Recorder(self._loop.device)
