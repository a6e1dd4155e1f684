"""The names of a Lightning module's optimizers."""

from collections.abc import Sequence

from torch import nn
from torch.optim import Optimizer

from gan_zero.zero.layout import parameters_of


def declared_players(module: nn.Module) -> tuple[str, ...] | None:
    """Return the module's `players`, or `None` if that is not a list of names."""
    players = getattr(module, "players", None)
    if isinstance(players, list | tuple) and all(isinstance(name, str) for name in players):
        return tuple(players)
    return None


def name_optimizers(module: nn.Module, optimizers: Sequence[Optimizer]) -> dict[str, Optimizer]:
    """Return the optimizers by player. Raises if their number or order contradicts the module's `players`."""
    if (players := declared_players(module)) is None:
        return {f"optimizer_{index}": optimizer for index, optimizer in enumerate(optimizers)}
    if len(set(players)) != len(optimizers) or len(players) != len(optimizers):
        raise ValueError(
            f"`players` is {players}, but `configure_optimizers` returned {len(optimizers)} optimizer(s). Return one "
            "optimizer for each player, or set `players` to one distinct name for each optimizer."
        )
    named = dict(zip(players, optimizers, strict=True))
    held = {name: {id(p) for p in parameters_of(o)} for name, o in named.items()}
    for name in players:
        network = getattr(module, name, None)
        own = {id(param) for param in network.parameters()} if isinstance(network, nn.Module) else set()
        if not own & held[name] and (other := next((other for other in players if own & held[other]), None)):
            raise ValueError(
                f'The parameters of `self.{name}` are in the optimizer that `players` calls "{other}". Return the '
                f"optimizers in the order {', '.join(players)}, or reorder `players`."
            )
    for name, optimizer in named.items():
        for index, group in enumerate(optimizer.param_groups):  # `LearningRateMonitor` shows these.
            group.setdefault("name", name if len(optimizer.param_groups) == 1 else f"{name}/pg{index + 1}")
    return named
