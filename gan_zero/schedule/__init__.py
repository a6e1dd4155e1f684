"""Which player is updated on which iteration, as data. Imports neither torch nor Lightning.

Start at `schedule.py`. Each key of a schedule is a field in `phase.py`, read by a function of `values.py` or of
`terms.py`. A file goes through `yaml_file.py`, which keeps its line numbers, and `parse.py`, which checks its layout.
"""

from gan_zero.schedule.errors import ScheduleError
from gan_zero.schedule.phase import Phase, PlayerRules
from gan_zero.schedule.schedule import Schedule

__all__ = ["Phase", "PlayerRules", "Schedule", "ScheduleError"]
