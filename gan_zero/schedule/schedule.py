"""The schedule: phases in their order, and the rules of each player."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gan_zero.schedule.errors import closest, did_you_mean, fault, show
from gan_zero.schedule.parse import PHASE_KEYS, RULE_KEYS, parse
from gan_zero.schedule.phase import Phase, PlayerRules
from gan_zero.schedule.yaml_file import read_yaml

_DEFAULT_RULES = PlayerRules()


@dataclass(frozen=True)
class Schedule:
    """Which player is updated with which loss on each iteration.

    >>> schedule = Schedule.load({"phases": [{"name": "discriminator"}, {"name": "generator", "every": 5}]})
    >>> [phase.name for phase in schedule.due(4)], [phase.name for phase in schedule.due(5)]
    (['discriminator'], ['discriminator', 'generator'])
    """

    __module__ = "gan_zero"  # The public path, for pickles.

    phases: tuple[Phase, ...]
    players: Mapping[str, PlayerRules] = field(default_factory=dict, hash=False)
    """The rules that were written down. `rules` answers for every player."""

    def __post_init__(self) -> None:
        phases, players = parse({"phases": self.phases, "players": self.players}, where="")
        object.__setattr__(self, "phases", phases)
        object.__setattr__(self, "players", players)

    @classmethod
    def load(cls, source: "str | os.PathLike[str] | Mapping[str, Any] | Schedule") -> "Schedule":
        """Read a YAML or JSON file, or a mapping of the same shape. Any fault raises `ScheduleError`."""
        if isinstance(source, Schedule):
            return source
        if isinstance(source, Mapping):
            return cls(*parse(source, where=""))
        if isinstance(source, str | os.PathLike):
            return cls(*parse(*read_yaml(os.fspath(source))))
        fix = 'Pass the path of a YAML file, a Schedule, or a mapping such as {"phases": [{"name": "generator"}]}.'
        raise fault("", f"can't load a schedule from a value of type {type(source).__name__}.", fix)

    @classmethod
    def default(cls, players: Sequence[str]) -> "Schedule":
        """Every player on every iteration, last to first: the discriminator, then the generator."""
        return cls(tuple(Phase(name=player, where="the default schedule") for player in reversed(players)))

    def due(self, iteration: int) -> tuple[Phase, ...]:
        """The phases of this iteration, in order. One with `repeat` appears once."""
        return tuple(phase for phase in self.phases if phase.is_due(iteration))

    def rules(self, player: str) -> PlayerRules:
        """Return a player's rules, or the default ones if it has none."""
        return self.players.get(player, _DEFAULT_RULES)

    def lazy_correction(self, player: str) -> float:
        """The `c` that multiplies the player's learning rate and is the power of its betas; 1 with no lazy phase."""
        return 1 / (1 + sum(1 / phase.every for phase in self.phases if phase.lazy and phase.player == player))

    def check(self, players: Sequence[str], losses: Collection[str]) -> None:
        """Raise `ScheduleError` unless the schedule fits a module with these players and `NAME_loss` methods."""
        for phase in self.phases:
            if phase.player not in players:
                raise fault(phase.where, *_no_player(phase, players))
            if phase.name not in losses:
                fix = f"{did_you_mean(phase.name, losses)}Add `def {phase.name}_loss(self, batch)`, or change `name`."
                raise fault(phase.where, f'phase "{phase.name}" has no method `{phase.name}_loss`.', fix)
        for player, rules in self.players.items():
            if player not in players:
                problem = f"there are rules for {show(player)}, which is not a player ({', '.join(players)})."
                raise fault(rules.where, problem, f"{did_you_mean(player, players)}Rename or remove them.")

    def to_dict(self) -> dict[str, Any]:
        """Every key with its value, defaults included, as JSON-able data that `load` reads back."""
        return {
            "phases": [_to_dict(phase, PHASE_KEYS) | {"offset": list(phase.offset)} for phase in self.phases],
            "players": {player: _to_dict(rules, RULE_KEYS) for player, rules in self.players.items()},
        }


def _to_dict(entry: Phase | PlayerRules, keys: Sequence[str]) -> dict[str, Any]:
    return {key: getattr(entry, key) for key in keys}


def _no_player(phase: Phase, players: Sequence[str]) -> tuple[str, str]:
    listed = ", ".join(players)
    suggestion = did_you_mean(phase.player, players)
    if phase.player != phase.name:
        problem = f'phase "{phase.name}" has the player {show(phase.player)}, which is not one ({listed}).'
        return problem, f"{suggestion}Set `player` to one of them."
    # An extra phase is most often a penalty on the discriminator, which comes last.
    example = closest(phase.name, players) or (players[-1] if players else "NAME")
    problem = f'phase "{phase.name}" has no player, and "{phase.name}" is not one ({listed}).'
    if suggestion:
        return problem, f"{suggestion}Change `name`, or add `player: {example}`."
    return problem, f"Add `player: {example}`. If the phase updates another player, name that one."
