"""Handing the result of `shared_forward` to the phases, each graph to the first phase that can use it."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from gan_zero.schedule import Phase, ScheduleError

Graph = Literal["none", "needed later", "last use"]


class SharedBatch:
    """One iteration's result of `shared_forward`. Each player's first phase gets the graph that leads to it."""

    def __init__(self, batch: Any, due: Sequence[Phase], owners: Mapping[int, str]) -> None:
        """Work out which phases get which graphs. `owners` gives the player of each parameter, by its `id`."""
        self._batch = batch
        tensors: list[Tensor] = []
        apply_to_collection(batch, Tensor, lambda tensor: tensors.append(tensor) or tensor, allow_frozen=True)  # type: ignore[func-returns-value]
        first = {phase.player: index for index, phase in reversed(list(enumerate(due)))}
        reached: dict[Any, frozenset[str]] = {}
        # For each tensor that depends on a player, the phases that get it with its graph.
        self._users = {
            id(tensor): {first[player] for player in players if player in first}
            for tensor in tensors
            if tensor.requires_grad and (players := _players_behind(tensor, owners, reached)) is not None
        }
        self._served = set().union(*self._users.values())
        for index in sorted(self._served):
            _require_single_backward(due[index])

    def take(self, index: int) -> tuple[Any, Graph]:
        """Return the batch for the phase at `index`, and what becomes of the shared graph in it."""

        def offer(tensor: Tensor) -> Tensor:
            return tensor.detach() if index not in self._users.get(id(tensor), (index,)) else tensor

        batch = apply_to_collection(self._batch, Tensor, offer, allow_frozen=True)
        if index not in self._served:
            return batch, "none"
        return batch, "needed later" if index < max(self._served) else "last use"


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


def _require_single_backward(phase: Phase) -> None:
    keys = {"repeat": phase.repeat > 1, "micro_batches": phase.micro_batches > 1, "cuda_graph": phase.cuda_graph}
    if key := next((key for key, used in keys.items() if used), None):
        raise ScheduleError(
            f'{phase.where}: phase "{phase.name}" gets a graph from `shared_forward`, which can be backpropagated only '
            f"once and as a whole.\nRemove `{key}`, or run that forward inside the phase's loss."
        )
