"""A phase's forwards and backwards as one CUDA graph. Collectives, hooks and the update stay outside it."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from gan_zero import activity
from gan_zero.schedule import Phase, ScheduleError
from gan_zero.schedule.errors import fault
from gan_zero.torch_private import version_of
from gan_zero.training.graphs import conditions
from gan_zero.training.graphs.capture import Recorder
from gan_zero.training.graphs.conditions import Facts
from gan_zero.training.graphs.local_gradients import collecting_gradients, loss_with
from gan_zero.training.loop import LogEntry, Loop, Results
from gan_zero.training.updates import Updates

# Iterations under the same conditions that run eagerly before a capture. They are real: their gradients are used.
WARM_UPS = 2
PATIENCE = 20  # Iterations in a row without a replay, before a warning.

# Runs the phase's losses on a batch, passes each to the given backward, and returns the values to log.
Work = Callable[[Any, Callable[..., None]], Results]


@dataclasses.dataclass
class _Pass:
    """The tensors of one run of the work. After a capture they are the graph's, and each replay fills them again."""

    inputs: list[Tensor]
    edited: list[int]  # Which inputs the losses write to.
    results: Results
    weighted_loss: Tensor
    gradients: dict[Tensor, Tensor]
    logs: list[LogEntry]


@dataclasses.dataclass
class _Graph:
    """A captured graph, and the conditions under which it may be replayed."""

    facts: Facts
    tensors: _Pass
    replay: Callable[[], None]


class GraphedPhase:
    """A phase that is replayed as a CUDA graph while the conditions of its capture hold.

    Otherwise it runs eagerly, and is captured anew if the new conditions last.
    """

    def __init__(self, loop: Loop, phase: Phase, updates: Updates, recorder: Recorder, work: Work) -> None:
        self._loop, self._phase, self._updates, self._recorder, self._work = loop, phase, updates, recorder, work
        self._graph: _Graph | None = None
        self._counters_read: set[str] = set()
        self._assigned: list[str] = []
        self._latest_facts: Facts = {}
        self._latest_iteration = -1
        self._streak = self._misses = 0

    def backpropagate(self, batch: Any) -> tuple[Results, list[LogEntry]]:
        """Leave the phase's gradients in its players. Returns its losses, and what it logged."""
        scale = self._updates.loss_scale()
        facts = self._facts(batch, scale)
        inputs = _tensors(batch)
        with self._loop.without_collectives(self._phase):
            if not self._has_graph_for(facts) and self._is_warmed_up(facts):
                self._graph = None  # Its tensors go back to the pool first.
                self._graph = self._capture(batch, facts, scale)
            if self._graph is not None and self._has_graph_for(facts):
                done = self._graph.tensors
                _copy(done.inputs, inputs)
                self._graph.replay()
                self._latest_facts, self._misses = facts, 0
            else:
                with self._recorder.on_capture_stream():
                    done = self._run(_cloned(batch), scale, capturing=False)
        _copy([inputs[index] for index in done.edited], [done.inputs[index] for index in done.edited])
        if done.gradients:
            with torch.autocast(self._recorder.device.type, enabled=False):
                self._updates.backward(loss_with(done.gradients, done.weighted_loss, scale), retain_graph=False)
        results = {name: value.clone() for name, value in done.results.items()}
        return results, [(name, value.clone(), args, kwargs) for name, value, args, kwargs in done.logs]

    def _facts(self, batch: Any, scale: float) -> Facts:
        facts = conditions.of_batch(batch, self._recorder.device) | conditions.of_module(self._loop.model)
        facts["the loss scale"] = scale
        facts["the loss function"] = self._loop.loss_function(self._phase)  # A new one may hold new tensors.
        facts.update((name, self._loop.read_counter(name)) for name in self._counters_read)
        return facts

    def _has_graph_for(self, facts: Facts) -> bool:
        return self._graph is not None and self._graph.facts == facts

    def _is_warmed_up(self, facts: Facts) -> bool:
        """Count an eager iteration, and return whether enough have run under these conditions to capture.

        It counts iterations and not runs, so that `repeat` on an epoch's short last batch does not displace a graph.
        """
        iteration = self._loop.iteration
        is_new, self._latest_iteration = iteration != self._latest_iteration, iteration
        self._misses += is_new
        if facts == self._latest_facts:
            self._streak += is_new
            return self._streak >= WARM_UPS
        if self._misses >= PATIENCE:
            self._misses = -(2**62)
            warnings.warn(
                f'Phase "{self._phase.name}" keeps running eagerly, because '
                f"{conditions.changes(self._latest_facts, facts)[0]} differs from one iteration to the next. For "
                "`cuda_graph`, give batches of one shape that hold only tensors, and change tensors in place.",
                stacklevel=2,
            )
        self._latest_facts, self._streak = facts, 0
        return False

    def _capture(self, batch: Any, facts: Facts, scale: float) -> _Graph:
        batch = _cloned(batch)  # Outside the pool, so that no other graph overwrites it.
        generators = conditions.of_host_generators()
        try:
            with self._recorder.capturing() as replay:
                tensors = self._run(batch, scale, capturing=True)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
            raise self._refusal(
                f"its capture failed with: {cause}",
                "Keep every value on the device: no `.item()`, `if tensor:`, boolean index or copy from the CPU",
            ) from error
        if drawn := conditions.changes(generators, conditions.of_host_generators()):
            raise self._refusal(
                f"it draws from {drawn[0]}, and every replay would repeat that draw",
                "Draw with `device=self.device`, and choose with `torch.where`",
            )
        return _Graph(facts, tensors, replay)

    def _run(self, batch: Any, scale: float, *, capturing: bool) -> _Pass:
        inputs = _tensors(batch)
        versions = [version_of(tensor) for tensor in inputs]
        weighted: list[Tensor] = []

        def backward(loss: Tensor, **_: object) -> None:
            weighted.append(loss.detach().reshape(()))
            with activity.Span("backward", activity.BACKWARD):
                (loss if scale == 1 else loss.float() * scale).backward()

        before = conditions.of_python(self._loop.model)
        self._updates.leave_stream()
        # A cached cast from outside would be a constant of the graph, and one from inside would outlive its values.
        torch.clear_autocast_cache()
        try:
            with (
                collecting_gradients(self._loop.model) as gradients,
                self._loop.deferring_logs() as logs,
                self._loop.watching_counters() as counters,
            ):
                results = self._work(batch, backward)
        finally:
            torch.clear_autocast_cache()
        self._check_assignments(conditions.changes(before, conditions.of_python(self._loop.model)), capturing)
        self._check_reads_and_logs(counters, logs)
        if not results:
            raise self._refusal(
                "it gave None, and a replay can't decide whether to skip",
                "Say when it runs with `start`, `stop` or `every`",
            )
        edited = [index for index, tensor in enumerate(inputs) if version_of(tensor) != versions[index]]
        return _Pass(inputs, edited, results, sum(weighted[1:], weighted[0]), gradients, logs)

    def _check_assignments(self, assigned: list[str], capturing: bool) -> None:
        """Refuse a loss that keeps assigning to the module. It may do so once, to set something up."""
        if lasting := [name for name in assigned if capturing or name in self._assigned]:
            raise self._refusal(
                f"it assigns to `{lasting[0]}`, and a replay runs no Python",
                "Keep the value in a buffer and write it in place, with `copy_` or `add_`",
            )
        self._assigned = assigned

    def _check_reads_and_logs(self, counters: dict[str, bool], logs: list[LogEntry]) -> None:
        """Refuse a loss that reads or logs a value that a replay would leave constant."""
        self._counters_read.update(counters)
        if changing := next((name for name, each_iteration in counters.items() if each_iteration), None):
            raise self._refusal(
                f"it reads `{changing}`, which would stay at its value during the capture",
                "Read a buffer instead, and `fill_` that before each iteration",
            )
        for name, value, _, _ in logs:
            if not isinstance(value, Tensor) or value.device != self._recorder.device:
                raise self._refusal(
                    f'it logs "{name}", which is not a tensor on {self._recorder.device} and would never change',
                    "Log such a tensor, or log this value from a hook such as `on_train_batch_end`",
                )

    def _refusal(self, reason: str, fix: str) -> ScheduleError:
        return fault(
            self._phase.where,
            f'phase "{self._phase.name}" can\'t be a CUDA graph: {reason.rstrip(".")}.',
            f"{fix}. Or remove `cuda_graph` from this phase.",
        )


def _tensors(batch: Any) -> list[Tensor]:
    return [leaf for _, leaf in conditions.leaves(batch) if isinstance(leaf, Tensor)]


def _cloned(batch: Any) -> Any:
    return apply_to_collection(
        batch, Tensor, lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad), allow_frozen=True
    )


@torch.no_grad()
def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
