"""Gathering what the user's saving and loading code reads, even if it does so on one rank alone.

A rank that needs a sharded weight or an optimizer's whole state asks for it. The others take part in the gather as soon
as they wait for that rank: when they ask for something themselves, enter a collective, or reach the end of the block.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from gan_zero.comm.group import Group
from gan_zero.comm.interception import before_collectives
from gan_zero.zero.stage3.coordinator import GatherHooks, holder_of
from gan_zero.zero.stage3.parameter import before_assignment
from gan_zero.zero.stage3.shard import Shard
from gan_zero.zero.stage3.weights import shards_of
from gan_zero.zero.state_dict.detached import keep_old_values
from gan_zero.zero.state_dict.lazy import LazyDict

_ASKING = "gathering what the saving or loading code reads"
_Request = tuple[str, int | str]  # "read" or "fetch" and a shard's number, or "optimizer" and a player's name.


class OnDemand:
    """Lets one rank read a model's sharded weights and its optimizers' state, while the other ranks serve it.

    Making one is not collective, and any two for the same model and optimizers answer each other.
    """

    _is_answering = False  # For all of them, as an answer's own collectives must pass through any open block.

    def __init__(self, model: nn.Module, group: Group, whole_state: Callable[[str], Any] | None = None) -> None:
        """`whole_state` returns the state dict of a player's optimizer, and is collective."""
        self._group, self._whole_state = group, whole_state
        self._shards = shards_of(model.parameters())
        self._numbers = {shard: number for number, shard in enumerate(self._shards)}
        self._before_gather: Callable[[], None] = lambda: None

    @contextlib.contextmanager
    def block(self, before_gather: Callable[[], None] = lambda: None) -> Iterator[None]:
        """A context in which any rank may read alone. Collective.

        Open it inside `Group.together`, so that a rank that raises leaves nobody waiting.
        """
        self._before_gather = before_gather
        # Ranks answer before a forward chooses what to gather, as an answer may gather the same weight.
        hooks = GatherHooks(before_read=self._ask_for_weight, before_use=self._serve)
        with contextlib.ExitStack() as stack:
            for coordinator in {holder_of(shard) for shard in self._shards}:
                stack.enter_context(coordinator.hooked(hooks))
            stack.enter_context(before_assignment(keep_old_values))
            if self._shards or self._whole_state:
                stack.enter_context(before_collectives(self._group, self._serve))
            yield
            self._serve()

    def optimizer_state(self, name: str) -> LazyDict:
        """Return the state dict of a player's optimizer, which is gathered when it is first used."""
        return LazyDict.of(name, lambda: self._round(("optimizer", name))["optimizer", name])

    def _ask_for_weight(self, shard: Shard, method: str) -> Tensor | None:
        """Have all ranks call this method of the coordinator, and return its result. `None` lets the call go ahead."""
        if self._is_answering or shard not in self._numbers:
            return None
        request = method, self._numbers[shard]
        return self._round(request)[request]

    def _serve(self) -> None:
        """Answer until no rank asks for anything more. Collective."""
        while not self._is_answering and self._round(None):
            pass

    def _round(self, request: _Request | None) -> dict[_Request, Any]:
        """Exchange at most one request from each rank, and return the answers to all of them. Collective."""
        before, OnDemand._is_answering = OnDemand._is_answering, True
        try:
            requests = self._group.collect(_ASKING, request)
            return {each: self._answer(*each) for each in dict.fromkeys(requests) if each is not None}
        finally:
            OnDemand._is_answering = before

    def _answer(self, method: str, which: int | str) -> Any:
        if isinstance(which, str):
            assert self._whole_state is not None
            return self._whole_state(which)
        self._before_gather()
        coordinator = holder_of(shard := self._shards[which])
        return coordinator.read(shard) if method == "read" else coordinator.fetch(shard)
