"""The outline of the state sections that gan_zero itself interprets."""

from typing import Any


def is_well_formed(section: str, state: Any) -> bool:
    """A checksum shows that a file is as it was written, but not that it was written for this section."""
    if section == "model":
        return _has(state, keys=list)
    if section == "players":
        return _has(state) and all(map(_is_player, state.values()))
    return section not in ("trainer", "hyper_parameters") or _has(state)


def _is_player(player: Any) -> bool:
    outline = {"class": str, "param_groups": list, "state": dict}
    return _has(player, **outline) and all(_has(group, params=list) for group in player["param_groups"])


def _has(value: Any, **types: type) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(name), kind) for name, kind in types.items())
