"""Memory: measuring it, estimating it, and showing both.

`accounting` counts the model state and `peaks` watches the phases; start at `report`, which joins them. `estimate`
and `plan` work from shapes alone, for `gan-zero plan`. `out_of_memory` adds advice to that error.
"""

from gan_zero.memory.report import MemoryReport

__all__ = ["MemoryReport"]
