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
# A phase's loss under its name, and each term under "PHASE/TERM". Only the terms' weights are in the loss.
Results = dict[str, Tensor]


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

    def backward(self, loss: Tensor, *, average_now: bool, **options: Any) -> None:
        """Run `loss.backward(**options)`. Without `average_now`, `p.grad` may be this rank's own until the step."""
        raise NotImplementedError

    def step(self, optimizer: Optimizer) -> None:
        optimizer.step()

    def before_zero_grad(self, optimizer: Optimizer) -> None:
        """Run the framework's hooks between a step and the clearing of its gradients."""

    def scheduler_steps(self, optimizer: Optimizer) -> list[Callable[[], None]]:
        """Return the step of each scheduler that follows this optimizer's updates."""
        return []

    def watches_gradients(self) -> bool:
        """Whether a hook of the framework's may look at `p.grad` between a backward and the step."""
        return False

    def finish_phase(self, phase: Phase, results: Results) -> None:
        """Record the losses of one run of a phase."""

    # Compiled and captured code can't call a logger or read a counter, so the loop must know when it runs.

    def without_collectives(self, phase: Phase) -> contextlib.AbstractContextManager[None]:
        """A context for such code, which first broadcasts any buffers that its forwards would. Collective."""
        return contextlib.nullcontext()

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
