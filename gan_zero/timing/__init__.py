"""Time: measuring where it goes, and showing that.

`timeline` cuts this rank's training into runs of phases, and one of the `clocks` times them. Start at `report`, which
joins the ranks' `measurements`. `diagnosis` finds a slow rank, and the setting to try.
"""

from gan_zero.timing.report import TimeReport

__all__ = ["TimeReport"]
