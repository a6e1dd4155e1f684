"""Gathering what the user's saving and loading code reads, even if it does so on one rank alone.

A rank that needs a sharded weight or an optimizer's whole state asks for it. The others take part in the gather as soon
as they wait for that rank: when they ask for something themselves, enter a collective, or reach the end of the block.
"""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from torch import Tensor, nn

from gan_zero.comm.group import Group
from gan_zero.comm.interception import before_collectives
from gan_zero.zero.gradients.placeholders import Placeholder
from gan_zero.zero.optim.slices import Slice
from gan_zero.zero.stage3.coordinator import GatherHooks, holder_of
from gan_zero.zero.stage3.parameter import ShardedParameter, before_assignment, on_detach, shard_of
from gan_zero.zero.stage3.shard import Shard
from gan_zero.zero.stage3.weights import shards_of
from gan_zero.zero.state_dict.contents import tensors_in
from gan_zero.zero.state_dict.lazy import Lazy, LazyDict

_ASKING = "gathering what the saving or loading code reads"
_Partial = Placeholder | ShardedParameter | Slice
_Request = tuple[str, int | str]  # "read" or "fetch" and a shard's number, or "optimizer" and a player's name.


class Detached(Lazy):
    """`param.detach()` of a sharded weight. Each use of its values gathers them."""

    param: nn.Parameter
    alive: ClassVar["weakref.WeakValueDictionary[int, Detached]"] = weakref.WeakValueDictionary()

    @classmethod
    def of(cls, param: nn.Parameter) -> "Detached":
        detached = cls.shaped_like(param)
        detached.param, cls.alive[id(detached)] = param, detached
        return detached

    def values_or_raise(self) -> Tensor:
        if self.loaded is not None:
            return self.loaded
        if (shard := shard_of(self.param)) is None:
            return self.param.detach()
        return shard.whole.detach() if shard.is_pinned and shard.whole is not None else shard.owner.read(shard)

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:
            self.loaded = value.values_or_raise() if isinstance(value, Lazy) else value.detach()

    def data_ptr(self) -> int:
        self.loaded = self.values_or_raise()  # Or the address would dangle.
        return self.loaded.data_ptr()


def detaching_lazily() -> contextlib.AbstractContextManager[None]:
    """A context in which `state_dict` gathers nothing."""
    return on_detach(Detached.of)


def keep_old_values(param: nn.Parameter) -> None:
    """Before `param.data = values`, give the old values to what was detached earlier."""
    for detached in list(Detached.alive.values()):
        if detached.param is param:
            detached.loaded = detached.values_or_raise()


def weight_behind(value: Any) -> Any:
    """The parameter that a `Detached` stands for. Anything else stands for itself."""
    if not isinstance(value, Detached):
        return value
    return value.param if value.loaded is None else value.loaded


def with_values(value: Any) -> Any:
    """Any object, or a copy of it with plain tensors in place of the sharded and the lazy ones."""
    tensors = {id(tensor): tensor for tensor in tensors_in(value)}
    plain = {key: _values(each) for key, each in tensors.items() if isinstance(each, _Partial)}
    return copy.deepcopy(value, tensors | plain) if plain else value


def _values(tensor: _Partial) -> Tensor:
    if isinstance(tensor, Slice):
        return tensor.whole().cpu()
    if isinstance(tensor, ShardedParameter):
        return nn.Parameter(_values(Detached.of(tensor)), tensor.requires_grad)
    return tensor.values_or_raise().detach().to("cpu", copy=True)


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
