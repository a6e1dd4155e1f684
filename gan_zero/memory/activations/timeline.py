"""What a phase allocates over time, apart from the model state. It is the same under every setting."""

import dataclasses
import enum

import numpy as np


class Event(enum.Enum):
    """A moment at which what a rank holds may depend on the settings. Most concern one parameter."""

    READ = enum.auto()  # An operator reads the weight.
    KEEP = enum.auto()  # A backward reads it, and builds a graph that holds it until the next `READ`.
    RELEASE = enum.auto()  # A backward inside a backward has ended, and with it the graph of a recomputed block.
    BLOCK = enum.auto()  # The next weights lie in a recomputed block of this many elements, or for 0 in none.
    CAST = enum.auto()  # A forward has copied the weight, as autocast does.
    UNCAST = enum.auto()  # That copy is freed.
    GRADIENT = enum.auto()  # Its gradient has arrived, and is model state from here on.
    CLEAR = enum.auto()  # Its gradient is dropped.
    STEP = enum.auto()  # The optimizer that has it steps.
    END = enum.auto()  # A backward has ended, or the phase.


Mark = tuple[Event, int]  # With the parameter's place in `module.parameters()`, a `BLOCK`'s size, or -1.


@dataclasses.dataclass(frozen=True)
class Timeline:
    """The bytes of one run of a phase at each of its marks: `highest` since the mark before, and `now`."""

    marks: tuple[Mark, ...]
    highest: np.ndarray
    now: np.ndarray
    start: float  # What the phase is given: the batch, and the result of `shared_forward`.
    held: frozenset[int]  # The parameters that have a gradient when it begins.

    def towards(self, other: "Timeline", fraction: float) -> "Timeline":
        """Interpolate between two batch sizes that give the same marks. The fraction may lie outside 0 to 1."""
        highest, now, start = (
            getattr(self, name) + fraction * (getattr(other, name) - getattr(self, name))
            for name in ("highest", "now", "start")
        )
        return Timeline(self.marks, highest, now, start, self.held)
