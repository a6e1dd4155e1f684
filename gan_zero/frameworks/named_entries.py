"""Checkpoints as networks and optimizers under names that the caller picks, as Fabric and accelerate have them."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from gan_zero.checkpoint import is_checkpoint
from gan_zero.checkpoint.paths import PathLike
from gan_zero.core import loop_of, state_of
from gan_zero.frameworks.builder import GANZeroBuilder
from gan_zero.zero.optimizer import player_of
from gan_zero.zero.state_dict.load import OpenCheckpoint
from gan_zero.zero.state_dict.modules import explaining_mismatch, join, split
from gan_zero.zero.state_dict.optimizer_entries import OptimizerEntries
from gan_zero.zero.state_dict.save import Contents


def contents_of(
    builder: GANZeroBuilder,
    state_dicts: Mapping[str, Mapping[str, Any]],
    optimizers: Mapping[str, Optimizer],
    extra: dict[str, Any],
    rank_state: dict[str, Any],
) -> Contents:
    """Return what to save for these entries. An optimizer that is not sharded goes into `extra`. Collective."""
    players = {name: player for name, each in optimizers.items() if (player := player_of(each))}
    plain = {name: each.state_dict() for name, each in optimizers.items() if name not in players}
    may_overlap = any(player in state_of(builder.current()).replaced for player in players.values())
    return Contents(
        state_dict=join(state_dicts),
        players=players,
        optimizers={
            name: OptimizerEntries(player, f"@{name}" if may_overlap else "") for name, player in players.items()
        },
        sections={"extra": extra | plain} | loop_of(builder.current()).sections(),
        rank_state=rank_state,
    )


def find(builder: GANZeroBuilder, what: str, choose: Callable[[], PathLike]) -> tuple[PathLike, bool]:
    """Return the path that `choose` gives once any save has ended, and whether it is sharded. Collective."""
    builder.finish_saving(what)
    with builder.group.together(what):
        is_sharded = is_checkpoint(path := choose())
    return path, bool(builder.group.agree(what, is_sharded))


class NamedEntries:
    """The entries of an open checkpoint. Loading one removes it from `remaining`.

    Those that remain when the checkpoint closes are read whole.
    """

    def __init__(self, builder: GANZeroBuilder, checkpoint: OpenCheckpoint, what: str) -> None:
        self._builder, self._checkpoint = builder, checkpoint
        if builder.state is not None:
            builder.begin_training()
        with builder.group.together(what):
            extra = checkpoint.section("extra")
            self.remaining: dict[str, Any] = extra if isinstance(extra, dict) else {}
            self.remaining = self.remaining | checkpoint.optimizers_by_name() | split(checkpoint.state_dict())

    def load_networks(self, networks: Mapping[str, nn.Module], *, strict: bool) -> None:
        """Load each network from the entry of its name. Collective."""
        with self._checkpoint.loading_model(nn.ModuleList(networks.values()), self._builder.state, strict=strict):
            for name, network in networks.items():
                with explaining_mismatch(name):
                    network.load_state_dict(self.remaining.pop(name), strict=strict)

    def load_optimizers(self, optimizers: Mapping[str, Optimizer]) -> None:
        """Load each optimizer from the entry of its name, and with them the loss scale and the averages. Collective."""
        if optimizers:
            states = {name: self.remaining.pop(name) for name in optimizers}
            self._checkpoint.load_optimizers(optimizers, states, self._builder.loss_scale)
            if self._builder.state is not None:
                loop_of(self._builder.current()).restore(self._checkpoint)
