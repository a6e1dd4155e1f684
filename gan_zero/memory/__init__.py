"""Memory: measuring it, estimating it, and showing both.

`accounting` counts the model state and `peaks` watches the phases; start at `report`, which joins them.

For `gan-zero plan`, `estimate` sizes the model state, `activations` finds each phase's peak, `search` chooses among the
`remedies`, and `plan` has the text. `out_of_memory` adds the same remedies to that error.
"""

from gan_zero.memory.report import MemoryReport

__all__ = ["MemoryReport"]
