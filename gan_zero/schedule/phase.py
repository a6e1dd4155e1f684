"""The two kinds of entry in a schedule. Each normalises and checks its own values when it is made."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, get_args

from gan_zero.schedule import values
from gan_zero.schedule.errors import BadValue, did_you_mean, show
from gan_zero.schedule.terms import Terms, read_terms, weight_at

Nonfinite = Literal["skip", "zero", "error"]


@dataclass(frozen=True, kw_only=True)
class Phase:
    """One loss and the update that it leads to, and the iterations on which it is due.

    >>> r1 = Phase(name="r1", player="discriminator", every=16, lazy=True)
    >>> r1.is_due(32), r1.is_due(33), r1.loss_factor
    (True, False, 16.0)
    """

    __module__ = "gan_zero.schedule"  # The public path, for pickles.

    name: str
    """The phase calls the method `NAME_loss`."""
    player: str | tuple[str, ...] = ""
    """The player that is updated, or several. Defaults to the name."""
    every: int = 1
    offset: tuple[int, ...] = (0,)
    """Due when `iteration % every` is one of these."""
    start: int = 0
    stop: int | None = None
    """Due only while `start <= iteration < stop`."""
    probability: float = 1.0
    """The chance that the phase runs when it is due."""
    repeat: int = 1
    """Runs in a row on the same batch."""
    accumulate: int = 1
    """Runs whose gradients are averaged for one update."""
    weight: float = 1.0
    terms: Terms | None = field(default=None, hash=False)
    """The weights of the loss's named terms: numbers, or mappings from iterations to numbers."""
    lazy: bool = False
    micro_batches: int = 1
    recompute: tuple[str, ...] = ()
    """The paths of the submodules that backward recomputes. `*` matches within one part of a path."""
    compile: bool = False
    cuda_graph: bool = False
    where: str = field(default="", compare=False, repr=False)
    """Where the phase was written, for messages: `schedule.yaml, line 4`."""

    def __post_init__(self) -> None:
        name = _name(self.name)
        _assign(
            self,
            name=name,
            player=name if self.player in ("", None) else _player(self.player),
            every=values.whole_number("every", self.every, minimum=1),
            offset=_offsets(self.offset),
            start=values.whole_number("start", self.start, minimum=0),
            stop=None if values.is_unset(self.stop) else values.whole_number("stop", self.stop, minimum=0),
            repeat=values.whole_number("repeat", self.repeat, minimum=1),
            probability=_probability(self.probability),
            accumulate=values.whole_number("accumulate", self.accumulate, minimum=1),
            weight=_weight(self.weight),
            terms=read_terms(self.terms),
            lazy=values.flag("lazy", self.lazy),
            micro_batches=values.whole_number("micro_batches", self.micro_batches, minimum=1),
            recompute=_patterns(self.recompute),
            compile=values.flag("compile", self.compile),
            cuda_graph=values.flag("cuda_graph", self.cuda_graph),
        )
        self._check_that_it_runs()

    @property
    def players(self) -> tuple[str, ...]:
        """All the players that the phase updates."""
        return (self.player,) if isinstance(self.player, str) else self.player

    @property
    def loss_factor(self) -> float:
        """What the loss is multiplied by: `weight`, times `every` if the phase is lazy."""
        return self.weight * self.every if self.lazy else self.weight

    @property
    def first_iteration(self) -> int:
        """The first iteration on which the phase is due."""
        return self.start + min((offset - self.start) % self.every for offset in self.offset)

    def is_due(self, iteration: int) -> bool:
        """Return whether the phase is due on this iteration. `Schedule.due` also makes the draw for `probability`."""
        in_range = self.start <= iteration and (self.stop is None or iteration < self.stop)
        return in_range and iteration % self.every in self.offset

    def count_due(self, iterations: int) -> int:
        """Return how often the phase is due in the first `iterations` of a run."""
        end = iterations if self.stop is None else min(iterations, self.stop)
        firsts = (self.start + (offset - self.start) % self.every for offset in self.offset)
        return sum(len(range(first, end, self.every)) for first in firsts)

    def term_weights(self, iteration: int) -> dict[str, float]:
        """Return the weight on this iteration of each term that `terms` lists."""
        return {name: weight_at(weight, iteration) for name, weight in (self.terms or {}).items()}

    def _check_that_it_runs(self) -> None:
        last_offset = max(self.offset)
        if last_offset >= self.every:
            raise BadValue(
                f'phase "{self.name}" can never run at `offset` {last_offset}, '
                f"because `iteration % {self.every}` is at most {self.every - 1}.\n"
                f"Keep `offset` below `every`. To begin later, write `start: {last_offset}`.",
                "offset",
            )
        if self.stop is not None and self.stop <= self.first_iteration:
            raise BadValue(
                f'phase "{self.name}" can never run: from `start` {self.start} it is first due on iteration '
                f"{self.first_iteration}, which is not before `stop` {self.stop}.\n"
                f"Raise `stop` to at least {self.first_iteration + 1}, or remove it.",
                "stop",
            )
        if self.stop is not None and (runs := self.count_due(self.stop) * self.repeat) < self.accumulate:
            raise BadValue(
                f'phase "{self.name}" can never update: it would `accumulate` {self.accumulate} runs, but has only '
                f"{runs} before `stop` {self.stop}.\nLower `accumulate`, or raise `stop`.",
                "accumulate",
            )


@dataclass(frozen=True)
class PlayerRules:
    """What is done to a player's gradients before each of its updates."""

    __module__ = "gan_zero.schedule"  # The public path, for pickles.

    clip_norm: float | None = None
    clip_value: float | None = None
    nonfinite: Nonfinite = "skip"
    where: str = field(default="", compare=False, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        _assign(
            self,
            clip_norm=_clip("clip_norm", self.clip_norm),
            clip_value=_clip("clip_value", self.clip_value),
            nonfinite=_nonfinite(self.nonfinite),
        )


def _assign(frozen: object, **fields: object) -> None:
    for name, value in fields.items():
        object.__setattr__(frozen, name, value)


def _name(value: object) -> str:
    name = values.text("name", value)
    if not name.isidentifier():
        raise BadValue(
            f"`name` is {show(name)}, which can't begin the name of a method, NAME_loss.\n"
            "Use letters, digits and underscores, with no digit first, such as `path_length`.",
            "name",
        )
    return name


def _player(value: object) -> str | tuple[str, ...]:
    names = [values.text("player", item) for item in (value if isinstance(value, list | tuple) else [value])]
    if not names:
        raise BadValue("`player` is an empty list.\nName the player to update, or remove the key.", "player")
    if any("," in name for name in names):
        raise BadValue(
            "`player` has a comma.\nPut several players in brackets: `player: [encoder, decoder]`.", "player"
        )
    [(name, count)] = Counter(names).most_common(1)
    if count > 1:
        raise BadValue(f"`player` lists {show(name)} more than once.\nList it once.", "player")
    return name if len(names) == 1 else tuple(names)


def _patterns(value: object) -> tuple[str, ...]:
    items = [] if values.is_unset(value) else value if isinstance(value, list | tuple) else [value]
    for item in items:
        if not isinstance(item, str) or not item.isprintable() or "," in item or not all(item.strip().split(".")):
            raise BadValue(
                f"`recompute` lists the paths of modules, and {show(item)} is not one.\n"
                'Write them like `recompute: ["discriminator.blocks.*", "discriminator.head"]`.',
                "recompute",
            )
    return tuple(values.text("recompute", item) for item in items)


def _probability(value: object) -> float:
    chance = values.real_number("probability", value)
    if not 0 < chance <= 1:
        fix = "Write a fraction, such as 0.25 for one time in four." if chance else "Raise it, or remove the phase."
        raise BadValue(f"`probability` must be above 0 and at most 1, but is {chance:g}.\n{fix}", "probability")
    return chance


def _offsets(value: object) -> tuple[int, ...]:
    items = value if isinstance(value, list | tuple | range | set | frozenset) else [value]
    counts = Counter(values.whole_number("offset", item, minimum=0) for item in items)
    if not counts:
        raise BadValue("`offset` is an empty list, so the phase can never run.\nList one, or remove the key.", "offset")
    [(offset, count)] = counts.most_common(1)
    if count > 1:
        raise BadValue(f"`offset` lists {offset} more than once.\nList it once; `repeat` gives more updates.", "offset")
    return tuple(sorted(counts))


def _weight(value: object) -> float:
    weight = values.real_number("weight", value)
    if weight < 0:
        raise BadValue(f"`weight` must be at least 0, but is {weight:g}.\nNegate the loss in its method.", "weight")
    return weight


def _clip(key: str, value: object) -> float | None:
    if values.is_unset(value):
        return None
    limit = values.real_number(key, value)
    if limit <= 0:
        raise BadValue(f"`{key}` must be above 0, but is {limit:g}.\nFor no clipping, remove the key.", key)
    return limit


def _nonfinite(value: object) -> str:
    choice = values.text("nonfinite", value)
    if choice.lower() not in get_args(Nonfinite):
        raise BadValue(
            f"`nonfinite` can't be {show(choice)}.\n"
            f"{did_you_mean(choice, get_args(Nonfinite))}Write skip, zero or error.",
            "nonfinite",
        )
    return choice.lower()
