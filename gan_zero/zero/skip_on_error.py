"""Skipping a batch on all ranks, after an error on any."""

import dataclasses
import logging
from collections.abc import Iterator

import torch
from torch import nn

from gan_zero.uncompiled import uncompiled_context
from gan_zero.zero import registry

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class Attempt:
    """How a `skip_on_error` block has ended. It is the same on every rank."""

    errors: list[str] = dataclasses.field(default_factory=list)  # Each is quoted after the ranks that raised it.

    @property
    def skipped(self) -> bool:
        return bool(self.errors)


@uncompiled_context
def skip_on_error(
    module: nn.Module, errors: type[Exception] | tuple[type[Exception], ...] = torch.OutOfMemoryError
) -> Iterator[Attempt]:
    """A context that ends on all ranks if any raises one of `errors`, and then clears all gradients. Collective.

    The error is logged and suppressed. Steps that the block has finished stay, and no rank takes a later one. An error
    in the middle of an update is not suppressed, since that can't be undone.
    """
    if (state := registry.find(module)) is None:
        raise ValueError(
            "gan_zero does not train this module. Pass one that you gave to `GANZero`, `prepare` or `setup`."
        )

    def is_expected(error: Exception) -> bool:
        return isinstance(error, errors) and not any(player.is_updating for player in state.all_players)

    for player in state.all_players:
        player.is_updating = False
    with state.group.surviving("gan_zero.skip_on_error(module)", is_expected) as failures:
        yield Attempt(failures)
    if failures:
        state.gradients.discard()
        state.sums.clear()
        state.buffers.restore(not_due=())  # Only some ranks may have finished a forward.
        state.weights.end_pass()
        if state.group.rank == 0:
            _log.warning("gan_zero: skipping a batch, after an error on %s", failures[0])
