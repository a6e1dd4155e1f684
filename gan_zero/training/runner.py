"""Running one iteration of a schedule: for each phase that is due, its losses, their backwards, and its update."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from gan_zero.schedule import Phase, ScheduleError
from gan_zero.training.compiling import CompiledLoss
from gan_zero.training.graphs.capture import Recorder
from gan_zero.training.graphs.phase import GraphedPhase
from gan_zero.training.loop import Loop
from gan_zero.training.shared_forward import Graph, SharedBatch
from gan_zero.training.updates import Updates
from gan_zero.zero.layout import parameters_of


class Runner:
    """Runs the iterations of one schedule. With `shares_graphs`, they have a shared forward."""

    def __init__(self, loop: Loop, updates: Updates, *, shares_graphs: bool) -> None:
        self._loop, self._updates, self.schedule = loop, updates, updates.schedule
        self._losses = {phase: Losses(loop, phase, shares_graphs) for phase in self.schedule.phases}
        self._graphed: dict[Phase, GraphedPhase] = {}
        graphed = [phase for phase in self.schedule.phases if phase.cuda_graph]
        if graphed and loop.device.type == "cuda":
            recorder = Recorder(loop.device)
            for phase in graphed:
                self._graphed[phase] = GraphedPhase(loop, phase, updates, recorder, self._losses[phase].accumulate)

    def run_iteration(self, batch: Any, shared_forward: Callable[[Any], Any] | None) -> None:
        """Run the shared forward, if there is one, and then each phase that is due."""
        due = self.schedule.due(self._loop.iteration)
        if shared_forward is None:
            for phase in due:
                self._run(phase, batch, "none")
        else:
            shared = SharedBatch(shared_forward(batch), due, self._owners())
            for index, phase in enumerate(due):
                self._run(phase, *shared.take(index))

    def _owners(self) -> dict[int, str]:
        """Return the player of each parameter, by the parameter's `id`."""
        return {
            id(param): name
            for name, optimizer in self._updates.optimizers.items()
            for param in parameters_of(optimizer)
        }

    def _run(self, phase: Phase, batch: Any, graph: Graph) -> None:
        for _ in range(phase.repeat):
            with self._updates.in_phase(phase):
                loss: Tensor | None
                if phase in self._graphed:
                    loss, logs = self._graphed[phase].accumulate(batch)
                else:
                    loss, logs = self._losses[phase].accumulate(batch, self._updates.backward, graph), []
                if loss is None:
                    self._updates.skip(phase)
                else:
                    self._updates.step(phase)
                    self._loop.emit(logs)
                    self._loop.finish_phase(phase, loss)


class Losses:
    """A phase's loss function, run on each micro-batch."""

    def __init__(self, loop: Loop, phase: Phase, shares_graphs: bool) -> None:
        self._loop, self._phase = loop, phase
        self._compiled = CompiledLoss(loop, phase, retains_graphs=shares_graphs) if phase.compile else None

    def accumulate(self, batch: Any, backward: Callable[..., None], graph: Graph = "none") -> Tensor | None:
        """Pass each weighted loss to `backward`, and return their total before any weight."""
        phase, total = self._phase, None
        with self._compiled.running() if self._compiled else contextlib.nullcontext():
            for part, share in micro_batches(phase, batch):
                result = self._call(part)
                several = inspect.isgenerator(result)
                for loss in result if several else [result]:
                    if loss is None:
                        continue
                    _require_scalar(loss, self._phase, self._loop)
                    factor = phase.loss_factor * share
                    retain = graph == "needed later" or (graph == "last use" and several)
                    with torch.autocast(loss.device.type, enabled=False):
                        backward(loss if factor == 1 else loss * factor, retain_graph=retain)
                    value = loss.detach().reshape(()) if share == 1 else loss.detach().reshape(()) * share
                    total = value if total is None else total + value
        return total

    def _call(self, batch: Any) -> Any:
        if self._compiled is None:
            return self._loop.loss_function(self._phase)(batch)
        if not self._compiled.yields:
            return self._compiled(batch)
        # They come out of one compiled graph, which has one backward.
        losses = [loss for loss in self._compiled(batch) if loss is not None]
        for loss in losses:
            _require_scalar(loss, self._phase, self._loop)
        return functools.reduce(torch.add, losses) if losses else None


def micro_batches(phase: Phase, batch: Any) -> Iterator[tuple[Any, float]]:
    """Yield the parts of the batch, each with its share of the samples."""
    if phase.micro_batches == 1:
        yield batch, 1.0
        return
    sizes: set[int] = set()
    apply_to_collection(batch, Tensor, lambda t: sizes.update(t.shape[:1]) or t, allow_frozen=True)  # type: ignore[func-returns-value]
    if len(sizes) != 1:
        found = f"its tensors have {sorted(sizes)} rows" if sizes else "it holds no tensor"
        raise ScheduleError(
            f'{phase.where}: phase "{phase.name}" splits the batch along dimension 0, but {found}.\n'
            "Give every tensor one row for each sample, or remove `micro_batches`."
        )
    size = sizes.pop()
    count = min(phase.micro_batches, size)
    for index in range(count):

        def cut(tensor: Tensor, index: int = index) -> Tensor:
            return tensor.tensor_split(count)[index] if tensor.ndim else tensor

        yield (
            apply_to_collection(batch, Tensor, cut, allow_frozen=True),
            (size // count + (index < size % count)) / size,
        )


def _require_scalar(loss: Any, phase: Phase, loop: Loop) -> None:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise TypeError(
            f"{loop.name_loss(phase)} gave {found}. Return one scalar, such as `loss.mean()`; or `None` to skip the "
            "update; or `yield` several scalars."
        )
    if not loss.requires_grad:
        raise RuntimeError(
            f'The result of {loop.name_loss(phase)} does not depend on any trainable parameter of "{phase.player}". '
            "Check the phase's `player`, and look for a `detach()` or `no_grad()` too many. Only a player's first "
            "phase gets the graph of `shared_forward`."
        )
