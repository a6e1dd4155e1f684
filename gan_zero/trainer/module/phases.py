"""Running one phase: its losses, their backwards, and its update."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from gan_zero.schedule import Phase, ScheduleError
from gan_zero.trainer.fast import capture
from gan_zero.trainer.fast.compiling import CompiledLoss
from gan_zero.trainer.fast.graphs import GraphedPhase
from gan_zero.trainer.module.deferring import Entry, emit
from gan_zero.trainer.module.shared import Graph
from gan_zero.trainer.module.updates import Updates


class PhaseRunner:
    def __init__(self, module: Any, updates: Updates, *, shares_graphs: bool) -> None:
        self._module, self._updates = module, updates
        phases = module.schedule.phases
        self._losses = {phase: Losses(module, phase, shares_graphs) for phase in phases}
        self._graphed: dict[Phase, GraphedPhase] = {}
        graphed = [phase for phase in phases if phase.cuda_graph]
        if graphed and (recorder := capture.recorder_for(module.trainer.strategy.root_device)):
            for phase in graphed:
                self._graphed[phase] = GraphedPhase(module, phase, updates, recorder, self._losses[phase].accumulate)

    def run(self, phase: Phase, batch: Any, graph: Graph = "none") -> None:
        for _ in range(phase.repeat):
            with self._updates.turn(phase):
                loss, logs = self._accumulate(phase, batch, graph)
                if loss is None:
                    self._updates.skip(phase)
                else:
                    self._updates.step(phase)
                    emit(self._module, logs)
                    self._module.log(f"loss/{phase.name}", loss, batch_size=1)

    def _accumulate(self, phase: Phase, batch: Any, graph: Graph) -> tuple[Tensor | None, list[Entry]]:
        if phase in self._graphed:
            return self._graphed[phase].accumulate(batch)
        return self._losses[phase].accumulate(batch, self._updates.backward, graph), []


class Losses:
    """A phase's loss method, run on each micro-batch."""

    def __init__(self, module: Any, phase: Phase, shares_graphs: bool) -> None:
        self._module, self._phase = module, phase
        self._compiled = CompiledLoss(module, phase, retains_graphs=shares_graphs) if phase.compile else None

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
                    _require_scalar(phase, loss)
                    factor = phase.loss_factor * share
                    retain = graph == "needed later" or (graph == "last use" and several)
                    with torch.autocast(loss.device.type, enabled=False):
                        backward(loss if factor == 1 else loss * factor, retain_graph=retain)
                    value = loss.detach().reshape(()) if share == 1 else loss.detach().reshape(()) * share
                    total = value if total is None else total + value
        return total

    def _call(self, batch: Any) -> Any:
        if self._compiled is None:
            return getattr(self._module, f"{self._phase.name}_loss")(batch)
        if not self._compiled.yields:
            return self._compiled(batch)
        # They come out of one compiled graph, which has one backward.
        losses = [loss for loss in self._compiled(batch) if loss is not None]
        for loss in losses:
            _require_scalar(self._phase, loss)
        return functools.reduce(torch.add, losses) if losses else None


def micro_batches(phase: Phase, batch: Any) -> Iterator[tuple[Any, float]]:
    """The parts of the batch, each with its share of the samples."""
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


def _require_scalar(phase: Phase, loss: Any) -> None:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise TypeError(
            f"`{phase.name}_loss` gave {found}. Return one scalar, such as `loss.mean()`; or `None` to skip the "
            "update; or `yield` several scalars."
        )
    if not loss.requires_grad:
        raise RuntimeError(
            f'The result of `{phase.name}_loss` does not depend on any trainable parameter of "{phase.player}". Check '
            "the phase's `player`, and look for a `detach()` or `no_grad()` too many. Only a player's first phase gets "
            "the graph of `shared_forward`."
        )
