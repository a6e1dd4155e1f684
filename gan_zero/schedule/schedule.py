"""The schedule: phases in their order, and the rules of each player."""

import hashlib
import itertools
import os
from collections import Counter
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
    simultaneous: bool = False
    """Whether all phases of an iteration take their gradients before any of them updates."""

    def __post_init__(self) -> None:
        given = {"phases": self.phases, "players": self.players, "simultaneous": self.simultaneous}
        for name, value in zip(given, parse(given, where=""), strict=True):
            object.__setattr__(self, name, value)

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

    @property
    def by_label(self) -> dict[str, Phase]:
        """The phases in order, each under its name. The second of a name is `NAME#2`, and so on."""
        counts: Counter[str] = Counter()
        phases = {}
        for phase in self.phases:
            counts[phase.name] += 1
            phases[phase.name if counts[phase.name] == 1 else f"{phase.name}#{counts[phase.name]}"] = phase
        return phases

    def due(self, iteration: int) -> tuple[Phase, ...]:
        """The phases that run on this iteration, in order. One with `repeat` appears once."""
        return tuple(self.due_by_label(iteration).values())

    def due_by_label(self, iteration: int) -> dict[str, Phase]:
        """The entries of `by_label` that are due on this iteration, less those that `probability` leaves out."""
        return {
            label: phase
            for label, phase in self.by_label.items()
            if phase.is_due(iteration) and (phase.probability == 1 or _draw(label, iteration) < phase.probability)
        }

    def rules(self, player: str) -> PlayerRules:
        """Return a player's rules, or the default ones if it has none."""
        return self.players.get(player, _DEFAULT_RULES)

    def lazy_correction(self, player: str) -> float:
        """The `c` that multiplies the player's learning rate and is the power of its betas; 1 with no lazy phase."""
        return 1 / (1 + sum(1 / phase.every for phase in self.phases if phase.lazy and player in phase.players))

    def gradients_at_once(self) -> list[list[str]]:
        """For each phase, the players whose gradients may be in memory while it runs, once for each gradient."""
        waits = [self.simultaneous or phase.accumulate > 1 for phase in self.phases]
        waiting = [player for phase in itertools.compress(self.phases, waits) for player in phase.players]
        return [waiting + ([] if own else list(phase.players)) for phase, own in zip(self.phases, waits, strict=True)]

    def check(self, players: Sequence[str], losses: Collection[str]) -> None:
        """Raise `ScheduleError` unless the schedule fits a module with these players and `NAME_loss` methods."""
        for phase in self.phases:
            if unknown := [player for player in phase.players if player not in players]:
                raise fault(phase.where, *_no_player(phase, unknown[0], players))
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
            "phases": [_to_dict(phase, PHASE_KEYS) for phase in self.phases],
            "players": {player: _to_dict(rules, RULE_KEYS) for player, rules in self.players.items()},
            "simultaneous": self.simultaneous,
        }


def _draw(label: str, iteration: int) -> float:
    """Return a uniform number in [0, 1) that depends on nothing else, so that all ranks and any resume get the same."""
    digest = hashlib.blake2b(f"{label} {iteration}".encode(), digest_size=6).digest()
    return int.from_bytes(digest) / 2**48


def _to_dict(entry: Phase | PlayerRules, keys: Sequence[str]) -> dict[str, Any]:
    return {key: _as_json(getattr(entry, key)) for key in keys}


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    return list(value) if isinstance(value, tuple) else value


def _no_player(phase: Phase, player: str, players: Sequence[str]) -> tuple[str, str]:
    listed = ", ".join(players)
    suggestion = did_you_mean(player, players)
    if phase.player != phase.name:
        problem = f'phase "{phase.name}" has the player {show(player)}, which is not one ({listed}).'
        return problem, f"{suggestion}Set `player` to one of them."
    # An extra phase is most often a penalty on the discriminator, which comes last.
    example = closest(phase.name, players) or (players[-1] if players else "NAME")
    problem = f'phase "{phase.name}" has no player, and "{phase.name}" is not one ({listed}).'
    if suggestion:
        return problem, f"{suggestion}Change `name`, or add `player: {example}`."
    return problem, f"Add `player: {example}`. If the phase updates another player, name that one."
