"""Comparing a private function of another library with the parameters that gan_zero was written for."""

import inspect
import re
from typing import Any

_ANY_OPTIONAL = "..."


def describe_change(function: Any, *accepted: str) -> str | None:
    """Say how the function's parameters differ from each accepted list, or return `None` if one list matches.

    A list has the names in order, without `self`: "trainer, path". If it ends in "...", parameters with defaults may
    follow. That suits a function that gan_zero calls, but not one that it overrides.
    """
    found = _parameters(function)
    if found is None or any(_matches(found, re.findall(r"[\w.]+", names)) for names in accepted):
        return None
    return f"takes ({', '.join(found)}) and not ({accepted[-1]})"


def _matches(found: dict[str, bool], names: list[str]) -> bool:
    if _ANY_OPTIONAL not in names:
        return list(found) == names
    count = len(names) - 1
    return list(found)[:count] == names[:count] and all(list(found.values())[count:])


def _parameters(function: Any) -> dict[str, bool] | None:
    """Each parameter's name, and whether it is optional. `None` if the function doesn't tell."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # pybind11 writes the signature in the docstring's first line.
        if not (line := re.match(r"\w+\((.*)\) -> ", function.__doc__ or "")):
            return None
        found = {part.partition(":")[0]: " = " in part for part in re.split(r", (?=\w+: )", line[1]) if part}
    else:
        variadic = {each.name for each in parameters if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
        found = {each.name: each.default is not each.empty or each.name in variadic for each in parameters}
        if variadic and found.keys() - {"self"} == variadic:  # Somebody's wrapper, which passes everything on.
            return None
    found.pop("self", None)
    return found
