"""Handing the result of `shared_forward` to the phases, each graph to the first phase that can use it."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from torch import Tensor

from gan_zero.schedule import Phase
from gan_zero.schedule.errors import fault
from gan_zero.training.nested import LOOK_INSIDE, replace

Graph = Literal["none", "needed later", "last use"]
_OUTDATED = "modified by an inplace operation"


class SharedBatch:
    """One iteration's result of `shared_forward`. Each player's first phase gets the graph that leads to it.

    If the phases are `simultaneous`, all get all of it.
    """

    def __init__(self, batch: Any, due: Sequence[Phase], owners: Mapping[int, str], *, simultaneous: bool) -> None:
        """Work out which phases get which graphs. `owners` gives the player of each parameter, by its `id`."""
        self._batch, self._due, self._owners, self._simultaneous = batch, due, owners, simultaneous
        self._first = {player: index for index, phase in reversed(list(enumerate(due))) for player in phase.players}
        self._reached: dict[Any, frozenset[str]] = {}
        self._served = set(range(len(due)) if simultaneous else ())
        replace(batch, self._note_users)
        for index in sorted(self._served):
            require_single_backward(due[index])

    def take(self, index: int) -> tuple[Any, Graph]:
        """Return the batch for the phase at `index`, and what becomes of the shared graph in it."""

        def offer(value: Any) -> Any:
            return LOOK_INSIDE if (users := self._users(value)) is None or index in users else value.detach()

        batch = replace(self._batch, offer)
        if index not in self._served:
            return batch, "none"
        return batch, "needed later" if index < max(self._served) else "last use"

    @contextlib.contextmanager
    def explaining(self, index: int) -> Iterator[None]:
        """Name the fix if the phase at `index` finds the shared graph freed or outdated by an earlier phase."""
        try:
            yield
        except RuntimeError as error:
            if index and "through the graph a second time" in str(error):
                fix = (
                    "Return each tensor of `shared_forward` in its result, where it can be detached for the phases "
                    "that don't train it, and not through `self` or a closure."
                )
            elif min(self._served, default=index) < index and not self._simultaneous and _OUTDATED in str(error):
                fix = (
                    "If `shared_forward` uses weights that an earlier phase has updated, set `simultaneous: true`, or "
                    "run that part of the forward inside the loss."
                )
            else:
                raise
            phase = self._due[index]
            raise RuntimeError(f'{phase.where}: phase "{phase.name}" can\'t backpropagate: {error}\n{fix}') from error

    def _note_users(self, value: Any) -> Any:
        self._served.update(self._users(value) or ())
        return LOOK_INSIDE

    def _users(self, value: Any) -> set[int] | None:
        """Return the phases that get a tensor with its graph, or `None` for a value that all get as it is."""
        if self._simultaneous or not isinstance(value, Tensor) or not value.requires_grad:
            return None
        players = _players_behind(value, self._owners, self._reached)
        return None if players is None else {self._first[player] for player in players if player in self._first}


def _players_behind(
    tensor: Tensor, owners: Mapping[int, str], reached: dict[Any, frozenset[str]]
) -> frozenset[str] | None:
    """Return the players that a tensor depends on, or `None` for a leaf that is no player's parameter."""
    if tensor.grad_fn is None:
        return frozenset([owners[id(tensor)]]) if id(tensor) in owners else None
    stack = [tensor.grad_fn]
    while stack:
        node: Any = stack[-1]
        parents = [parent for parent, _ in node.next_functions if parent is not None]
        if unvisited := [parent for parent in parents if parent not in reached]:
            stack += unvisited
            continue
        own = owners.get(id(getattr(node, "variable", None)))
        reached[stack.pop()] = frozenset([own] if own else ()).union(*(reached[parent] for parent in parents))
        if type(node).__name__ == "CheckpointFunctionBackward":
            raise RuntimeError(
                "Reentrant activation checkpointing hides from `shared_forward` which player a tensor depends on. "
                "Pass `use_reentrant=False`."
            )
    return reached[tensor.grad_fn]


def require_single_backward(phase: Phase) -> None:
    """Raise if a phase has a key that it can't have while it gets a graph from `shared_forward`."""
    keys = {"repeat": phase.repeat > 1, "micro_batches": phase.micro_batches > 1, "cuda_graph": phase.cuda_graph}
    if key := next((key for key, used in keys.items() if used), None):
        instead = "use `accumulate` and smaller batches, or " if key == "micro_batches" else ""
        raise fault(
            phase.where,
            f'phase "{phase.name}" gets a graph from `shared_forward`, which can be backpropagated only once and as a '
            "whole.",
            f"Remove `{key}`, or {instead}run that forward inside the phase's loss.",
        )
