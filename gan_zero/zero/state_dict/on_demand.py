"""The block around the user's saving and loading code, which may read sharded values on any one rank."""

import contextlib
from collections.abc import Callable, Iterator

from torch import nn

from gan_zero.comm.group import Group
from gan_zero.comm.interception import before_collectives
from gan_zero.zero.stage3.coordinator import holder_of
from gan_zero.zero.stage3.parameter import before_assignment
from gan_zero.zero.stage3.weights import shards_of
from gan_zero.zero.state_dict.detached import keep_old_values


@contextlib.contextmanager
def serving_reads(model: nn.Module, group: Group, before_gather: Callable[[], None] = lambda: None) -> Iterator[None]:
    """A context in which a rank serves the others' reads even before a collective of the user's. Collective.

    Open it inside `Group.together`, so that a rank that raises leaves nobody waiting.
    """

    def serve() -> None:
        group.collect("gathering what the saving or loading code reads", None)

    with contextlib.ExitStack() as stack:
        for coordinator in {holder_of(shard) for shard in shards_of(model.parameters())}:
            stack.enter_context(coordinator.before_gathers(before_gather))
        stack.enter_context(before_assignment(keep_old_values))
        stack.enter_context(before_collectives(group, serve))
        yield
        serve()
