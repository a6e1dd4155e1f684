"""`zero.run` and `zero.ema`: the schedule and the average, in a loop that the user writes."""

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from gan_zero.checkpoint import CheckpointError
from gan_zero.checkpoint.keys import ema_callback_label
from gan_zero.schedule import Phase, Schedule
from gan_zero.schedule.errors import did_you_mean, fault
from gan_zero.training.average import read_averages
from gan_zero.training.ema import MovingAverage
from gan_zero.training.graphs.conditions import check_cuda_graph
from gan_zero.training.loop import Loop, Results
from gan_zero.training.runner import Runner
from gan_zero.training.sharded_updates import ShardedUpdates
from gan_zero.zero.state import ShardedState
from gan_zero.zero.state_dict.load import OpenCheckpoint
from gan_zero.zero.state_dict.sums import load_sums

_SECTION = "loop"


class OwnLoop:
    """The iteration count, the schedule's runner and the moving averages of one `GANZero`."""

    def __init__(self, state: ShardedState) -> None:
        self._state, self._loop = state, _Iteration(state)
        self._source: Any = None  # The schedule as it was last given.
        self._runner: Runner | None = None
        self._shares = False
        self._averages: list[MovingAverage] = []
        # From the latest load, by label, for the averages that are made after it.
        self._saved_averages: dict[str, Mapping[str, Tensor]] | None = None
        self._saved_updates: dict[str, int] = {}

    @property
    def iteration(self) -> int:
        return self._loop.number

    def run(
        self,
        source: Any,
        losses: Mapping[str, Callable[[Any], Any]],
        batch: Any,
        shared_forward: Callable[[Any], Any] | None,
        schedulers: Sequence[LRScheduler],
    ) -> dict[str, Tensor]:
        """Run one iteration, as `GANZero.run` describes. Collective."""
        if self._runner is None or source != self._source or self._shares != (shared_forward is not None):
            self._prepare(source, losses, shares=shared_forward is not None)
        assert self._runner is not None
        self._state.shard_changes()
        loop = self._loop
        _require_losses(self._runner.schedule, losses)
        _require_schedulers(schedulers, self._state)
        loop.losses, loop.schedulers, loop.results = losses, schedulers, {}
        with self._state.autocast():
            self._runner.run_iteration(batch, shared_forward)
        loop.number += 1
        return loop.results

    def add_average(self, average: MovingAverage) -> None:
        """Attach a new average, with the values of the latest load if there was one. Collective."""
        label = average.find_in(self._state.model)
        if label in self._state.averages:
            raise ValueError(f'"{label}" has an average already. Keep one for each network.')
        average.attach(self._state.model, self._state)
        self._averages.append(average)
        self._restore_average(average)

    def sections(self) -> dict[str, Any]:
        """Return the counts of iterations and of each average's updates, as sections of a checkpoint."""
        averaged = {average.label: average.updates for average in self._averages}
        return {_SECTION: {"iteration": self.iteration, "averaged": averaged}} if self.iteration or averaged else {}

    def restore(self, checkpoint: OpenCheckpoint) -> None:
        """Load the counts, the partial sums and the averages, also those that the user has yet to make. Collective."""
        with self._state.group.together("loading the iteration count and the averages", error_type=CheckpointError):
            saved = checkpoint.section(_SECTION) or _from_trainer(checkpoint)
            self._saved_averages = read_averages(checkpoint.reader, self._state.group, self._state.device)
        load_sums(self._state, checkpoint.reader)
        self._loop.number, self._saved_updates = saved["iteration"], saved["averaged"]
        for average in self._averages:
            self._restore_average(average)

    def _restore_average(self, average: MovingAverage) -> None:
        if self._saved_averages is not None:
            label = average.label or ""
            average.restore(self._saved_averages.pop(label, None), self._saved_updates.get(label, 0))

    def _prepare(self, source: Any, losses: Any, *, shares: bool) -> None:
        """Load and check a new schedule, and give it to the runner. Collective."""
        state, schedule = self._state, Schedule.load(source)
        _require_losses(schedule, losses)
        schedule.check(list(state.players), list(losses))
        check_cuda_graph(schedule, state.model, state.settings.stage, state.group.size)
        if self._runner is None or shares != self._shares:
            self._runner = Runner(self._loop, ShardedUpdates(self._loop, state), schedule, shares_graphs=shares)
        else:
            self._runner.use(schedule)
        self._source, self._shares = copy.deepcopy(source), shares


class _Iteration(Loop):
    """The `Loop` behind `zero.run`. It holds the current call's loss functions and results."""

    def __init__(self, state: ShardedState) -> None:
        self._state, self.model, self.device = state, state.model, state.device
        self.number = 0
        self.losses: Mapping[str, Callable[[Any], Any]] = {}
        self.schedulers: Sequence[LRScheduler] = ()
        self.results: Results = {}

    @property
    def iteration(self) -> int:
        return self.number

    def loss_function(self, phase: Phase) -> Callable[[Any], Any]:
        return self.losses[phase.name]

    def name_loss(self, phase: Phase) -> str:
        return f'`losses["{phase.name}"]`'

    def backward(self, loss: Tensor, *, average_now: bool, **options: Any) -> None:
        self._state.backward(loss, lambda scaled: scaled.backward(**options), average_now=average_now)

    def without_collectives(self, phase: Phase) -> contextlib.AbstractContextManager[None]:
        return self._state.buffers.before_replay(phase)

    def scheduler_steps(self, optimizer: Optimizer) -> list[Callable[[], None]]:
        return [scheduler.step for scheduler in self.schedulers if scheduler.optimizer is optimizer]

    def finish_phase(self, phase: Phase, results: Results) -> None:
        self.results.update(results)


def _require_losses(schedule: Schedule, losses: Any) -> None:
    if not isinstance(losses, Mapping):
        raise TypeError('`losses` must map the phases\' names to functions of the batch: {"generator": g_loss, ...}.')
    for phase in schedule.phases:
        if not callable(losses.get(phase.name)):
            fix = f"{did_you_mean(phase.name, set(map(str, losses)) - {phase.name})}Add a function of the batch to it."
            raise fault(phase.where, f'phase "{phase.name}" has no function in `losses`.', fix)


def _require_schedulers(schedulers: Any, state: ShardedState) -> None:
    if not isinstance(schedulers, Sequence):
        raise TypeError(f"`schedulers` must be a list of learning-rate schedulers, not a {type(schedulers).__name__}.")
    for scheduler in schedulers:
        if getattr(scheduler, "optimizer", None) not in state.optimizers.values():
            raise ValueError(
                f"A {type(scheduler).__name__} in `schedulers` belongs to no player, so it would never step. Build it "
                "on one of `zero.optimizers`."
            )


def _from_trainer(checkpoint: OpenCheckpoint) -> dict[str, Any]:
    """Return the counts of `OwnLoop.sections`, from a checkpoint that Lightning's trainer saved."""
    trainer: dict[str, Any] = {}
    with contextlib.suppress(CheckpointError):  # The section may hold a callback's pickled object.
        trainer = checkpoint.section("trainer", {})
    averaged = {
        label: state.get("iterations", 0)
        for key, state in trainer.get("callbacks", {}).items()
        if (label := ema_callback_label(key)) is not None
    }
    return {"iteration": trainer.get("global_step", 0), "averaged": averaged}
