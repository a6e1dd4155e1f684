"""From lists and mappings, read from a file or written in Python, to phases and rules."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, TypeVar

from gan_zero.schedule.errors import BadValue, ScheduleError, closest, did_you_mean, fault, show
from gan_zero.schedule.phase import Phase, PlayerRules
from gan_zero.schedule.values import COMMA_FIX, OPTIONAL_KEYS, flag
from gan_zero.schedule.yaml_file import place_of

Entry = TypeVar("Entry", Phase, PlayerRules)

PHASE_KEYS = tuple(field.name for field in fields(Phase) if field.compare)
RULE_KEYS = tuple(field.name for field in fields(PlayerRules) if field.compare)
_TOP_KEYS = ("phases", "players", "simultaneous")

_WHERE_KEYS_BELONG = {
    _TOP_KEYS: "It belongs at the top level, with no indentation.",
    PHASE_KEYS: "It belongs in a phase, under `phases`.",
    RULE_KEYS: "It belongs to a player, under `players`.",
}
# What other GAN code calls the same thing, which no comparison of spellings would find.
_OTHER_NAMES = {
    "interval": "every",
    "frequency": "every",
    "period": "every",
    "steps": "repeat",
    "begin": "start",
    "end": "stop",
    "until": "stop",
    "optimizer": "player",
    "optimizers": "players",
    "loss": "name",
    "gain": "weight",
    "weights": "terms",
    "losses": "terms",
    "chance": "probability",
    "accumulate_grad_batches": "accumulate",
    "gradient_accumulation_steps": "accumulate",
    "grad_accum": "accumulate",
    "max_norm": "clip_norm",
    "gradient_clip_val": "clip_norm",
}
# Keys that look like one of ours, or are called so elsewhere, but mean something else.
_MISLEADING_KEYS = {
    "epoch": "Schedules count iterations. Multiply epochs by their length, and use `start`, `stop` or `every`.",
    "critic": "For 5 critic updates on fresh batches to one of the generator, give the generator's phase `every: 5`.",
    "decay": "Set it on the optimizer or a scheduler, in `configure_optimizers`.",
}

PHASES_FIX = "Write `phases:`, and under it one line for each phase, such as `- name: generator`."


def parse(data: object, where: str) -> tuple[tuple[Phase, ...], dict[str, PlayerRules], bool]:
    """Check a schedule, and return its phases, its players' rules and `simultaneous`. `where` is its place."""
    if data is None:
        raise fault(where, "the schedule is empty.", PHASES_FIX)
    if not isinstance(data, Mapping):
        raise fault(where, f"a schedule must be a mapping with the key `phases`, but is {show(data)}.", PHASES_FIX)
    _check_keys(data, _TOP_KEYS, "the schedule", where)
    phases = _phases(data.get("phases"), place_of(data, "phases", where))
    players = _players(data.get("players"), place_of(data, "players", where))
    return (
        phases,
        players,
        _simultaneous(data.get("simultaneous", False), phases, place_of(data, "simultaneous", where)),
    )


def _simultaneous(value: object, phases: Sequence[Phase], where: str) -> bool:
    try:
        is_simultaneous = flag("simultaneous", value)
    except BadValue as error:
        raise fault(where, str(error)) from None
    if is_simultaneous and (phase := next((phase for phase in phases if phase.repeat > 1), None)):
        raise fault(
            phase.where,
            f'phase "{phase.name}" can\'t `repeat`: with `simultaneous`, no weight changes until all phases have run.',
            "Remove `repeat`. To update one player more often, give the other's phase `every`.",
        )
    return is_simultaneous


def _phases(items: object, where: str) -> tuple[Phase, ...]:
    if items is not None and (isinstance(items, str) or not isinstance(items, Sequence)):
        raise fault(where, f"`phases` must be a list, but is {show(items)}.", PHASES_FIX)
    if not items:
        raise fault(where, "the schedule has no phases.", PHASES_FIX)
    return tuple(_phase(item, place_of(items, index, f"phase {index + 1}")) for index, item in enumerate(items))


def _phase(item: object, where: str) -> Phase:
    if isinstance(item, Phase):
        return item
    if not isinstance(item, Mapping):
        name = item if isinstance(item, str) and item.isidentifier() else "NAME"
        fix = f"Write `- name: {name}`, with a space after the colon."
        raise fault(where, f"a phase must be a mapping, but is {show(item)}.", fix)
    _check_keys(item, PHASE_KEYS, "a phase", where)
    if "name" not in item:
        fix = "Add `name: NAME`. If these keys belong to the phase above, remove the `-` before them."
        raise fault(where, "the phase has no `name`.", fix)
    return _build(Phase, item, where)


def _players(items: object, where: str) -> dict[str, PlayerRules]:
    if items is None:
        return {}
    if not isinstance(items, Mapping):
        fix = "Write `generator: {clip_norm: 1.0}` under it, or remove it: only players with rules need listing."
        raise fault(where, f"`players` must be a mapping from names to rules, but is {show(items)}.", fix)
    players = {}
    for name, item in items.items():
        place = place_of(items, name, f"player {show(name)}")
        if not isinstance(name, str):
            raise fault(place, "a player's name must be a string.", "Use its name in the module's `players`.")
        players[name] = _rules(name, item, place)
    return players


def _rules(player: str, item: object, where: str) -> PlayerRules:
    if isinstance(item, PlayerRules):
        return item
    if item is None:
        return PlayerRules(where=where)
    if not isinstance(item, Mapping):
        fix = "Write them as `generator: {clip_norm: 1.0}`."
        if player in RULE_KEYS:
            fix = f"Indent `{player}` under the name of a player."
        raise fault(where, f"the rules of player {show(player)} must be a mapping, but are {show(item)}.", fix)
    _check_keys(item, RULE_KEYS, f"the rules of player {show(player)}", where)
    return _build(PlayerRules, item, where)


def _build(kind: type[Entry], item: Mapping[str, Any], where: str) -> Entry:
    for key, value in item.items():
        if (value is None and key not in OPTIONAL_KEYS) or (isinstance(value, str) and not value):
            raise fault(place_of(item, key, where), f"`{key}` has no value.", "Give it one, or remove the key.")
    try:
        return kind(**item, where=where)
    except BadValue as error:
        inner: Any = item
        for step in error.keys:
            where, inner = place_of(inner, step, where), inner.get(step) if isinstance(inner, Mapping) else None
        raise fault(where, str(error)) from None


def _check_keys(item: Mapping[Any, object], known: tuple[str, ...], owner: str, where: str) -> None:
    for key in item:
        if key not in known:
            raise _unknown_key(key, known, owner, place_of(item, key, where))


def _unknown_key(key: object, known: tuple[str, ...], owner: str, where: str) -> ScheduleError:
    word = key if isinstance(key, str) else show(key)
    places = [place for keys, place in _WHERE_KEYS_BELONG.items() if word in keys]
    other_name = _OTHER_NAMES.get(word.lower())
    if places:
        fix = places[0]
    elif advice := [text for part, text in _MISLEADING_KEYS.items() if part in word.lower()]:
        fix = advice[0]
    elif word.isdigit():
        # Between braces, `start: 1,000` is `start: 1` and a key `000`.
        fix = f"A comma has split a value. {COMMA_FIX} Put several offsets in brackets."
    elif (":" in word or "=" in word) and (meant := closest(word.replace("=", ":").split(":")[0], known)):
        fix = f"Write `{meant}: VALUE`, with a colon and a space."
    else:
        fix = f"{did_you_mean(other_name if other_name in known else word, known)}The keys are {', '.join(known)}."
    return fault(where, f"unknown key {show(key)} in {owner}.", fix)
