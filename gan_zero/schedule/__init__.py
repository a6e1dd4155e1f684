"""Which player is updated on which iteration, as data. Imports neither torch nor Lightning."""

from gan_zero.schedule.errors import ScheduleError
from gan_zero.schedule.phase import Phase, PlayerRules
from gan_zero.schedule.schedule import Schedule

__all__ = ["Phase", "PlayerRules", "Schedule", "ScheduleError"]
