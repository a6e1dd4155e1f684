"""A phase's `terms`: the weights of a loss's named parts, each a number or a ramp."""

import bisect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from gan_zero.schedule import values
from gan_zero.schedule.errors import BadValue, show

Ramp = Mapping[int, float]  # From iterations, in rising order, to weights.
Terms = Mapping[str, float | Ramp]

_RAMP_FIX = "Write a number, or a ramp from iterations to weights, such as `{1000: 0, 5000: 0.1}`."
_PAIR_FIX = f"Put a colon and a space before each weight. {values.COMMA_FIX}"


def weight_at(weight: float | Ramp, iteration: int) -> float:
    """Return a term's weight on an iteration. A ramp is linear between its points, and constant outside them."""
    if not isinstance(weight, Mapping):
        return weight
    points = list(weight)
    after = bisect.bisect_right(points, iteration)
    if after in (0, len(points)):
        return weight[points[-1 if after else 0]]
    first, last = points[after - 1], points[after]
    return weight[first] + (weight[last] - weight[first]) * (iteration - first) / (last - first)


def read_terms(value: object) -> Terms | None:
    """Return the value of `terms` with checked names and numbers, or raise `BadValue`."""
    if values.is_unset(value):
        return None
    if not isinstance(value, Mapping):
        raise BadValue(
            f"`terms` must be a mapping from names to weights, but is {show(value)}.\n"
            "Write it as `terms: {content: 2, adversarial: 0.1}`.",
            "terms",
        )
    terms: dict[str, float | Ramp] = {}
    for name, weight in value.items():
        with _inside("terms", name):
            if not isinstance(name, str) or not name.strip() or not name.isprintable():
                raise BadValue(f"a term's name must be a word, but is {show(name)}.\nUse a key of the loss's dict.")
            if weight is None:
                raise BadValue(f"the term {show(name)} has no weight.\n{_PAIR_FIX}")
            if name.isdigit():
                raise BadValue(f"the term {show(name)} looks like a point of a ramp.\nIndent it under a term's name.")
            terms[name] = _ramp(name, weight) if isinstance(weight, Mapping) else _weight(name, weight)
    return terms or None


def _ramp(name: str, points: Mapping[object, object]) -> Ramp:
    if not points:
        raise BadValue(f"the ramp of {show(name)} has no points.\n{_RAMP_FIX}")
    ramp: dict[int, float] = {}
    for point, weight in points.items():
        with _inside(point):
            if weight is None:
                raise BadValue(f"the ramp of {show(name)} has no weight at {show(point)}.\n{_PAIR_FIX}")
            try:
                iteration = values.whole_number("iteration", point, minimum=0)
            except BadValue as error:
                problem = str(error).partition("\n")[0]
                raise BadValue(f"in the ramp of {show(name)}, {problem}\n{_RAMP_FIX}") from None
            if iteration in ramp:
                raise BadValue(f"the ramp of {show(name)} has iteration {iteration} twice.\nKeep one.")
            ramp[iteration] = _weight(name, weight)
    return dict(sorted(ramp.items()))


def _weight(name: str, value: object) -> float:
    if isinstance(value, list | tuple):
        raise BadValue(f"the weight of {show(name)} is a list.\n{_RAMP_FIX}")
    weight = values.real_number(f"terms.{name}", value)
    if weight < 0:
        raise BadValue(f"the weight of {show(name)} must be at least 0, but is {weight:g}.\nNegate the term instead.")
    return weight


@contextmanager
def _inside(*keys: object) -> Iterator[None]:
    """Have a fault in this block reported at the line of these nested keys."""
    try:
        yield
    except BadValue as error:
        error.keys = (*keys, *error.keys)
        raise
