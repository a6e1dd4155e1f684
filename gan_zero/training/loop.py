"""What running a schedule asks of the training loop around it."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gan_zero.schedule import Phase

# What a loss has asked to log: the name, the value, and the call's other arguments.
LogEntry = tuple[str, Any, tuple[Any, ...], dict[str, Any]]


class Loop:
    """The training loop around a schedule, which each framework's adapter subclasses.

    A loop with no logger and no counters of its own keeps the defaults.
    """

    model: nn.Module
    device: torch.device

    @property
    def iteration(self) -> int:
        raise NotImplementedError

    def loss_function(self, phase: Phase) -> Callable[[Any], Any]:
        raise NotImplementedError

    def name_loss(self, phase: Phase) -> str:
        """Return the loss function's name, for messages."""
        raise NotImplementedError

    def backward(self, loss: Tensor, *, retain_graph: bool, average_now: bool) -> None:
        """Backpropagate a loss. `average_now=False` promises that nobody will look at `p.grad` before the step."""
        raise NotImplementedError

    def step(self, optimizer: Optimizer) -> None:
        optimizer.step()

    def watches_gradients(self) -> bool:
        """Whether a hook of the framework's may look at `p.grad` between a backward and the step."""
        return False

    def finish_phase(self, phase: Phase, loss: Tensor) -> None:
        """Record a phase's unweighted loss, after its update."""

    # Compiled and captured code can't call a logger or read a counter, so the loop must know when it runs.

    def deferring_logs(self) -> contextlib.AbstractContextManager[list[LogEntry]]:
        """Yield a list that gets what is logged in this block, in the logger's place."""
        return contextlib.nullcontext([])

    def emit(self, entries: Iterable[LogEntry]) -> None:
        """Log what was deferred."""

    def watching_counters(self) -> contextlib.AbstractContextManager[dict[str, bool]]:
        """Yield the names of the counters that are read in the block. True marks one that changes each iteration."""
        return contextlib.nullcontext({})

    def read_counter(self, name: str) -> int:
        """Return the value of a counter that `watching_counters` named."""
        raise NotImplementedError
