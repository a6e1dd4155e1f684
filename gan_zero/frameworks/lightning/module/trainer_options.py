"""The `Trainer`'s `accumulate_grad_batches` and `gradient_clip_val`, as keys of a `GANZeroModule`'s schedule."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from gan_zero.schedule import Schedule
from gan_zero.schedule.errors import fault


@dataclasses.dataclass(frozen=True)
class TrainerOptions:
    """The options that Lightning refuses under manual optimization. The trainer lacks them for the length of a run."""

    accumulate: int
    clip: float | None
    clip_algorithm: Any

    @classmethod
    def take_from(cls, trainer: Any) -> "TrainerOptions":
        """Move the options out of the trainer."""
        options = cls(trainer.accumulate_grad_batches, trainer.gradient_clip_val, trainer.gradient_clip_algorithm)
        trainer.accumulate_grad_batches, trainer.gradient_clip_val = 1, None
        return options

    @property
    def clip_key(self) -> str:
        return "clip_value" if self.clip_algorithm == "value" else "clip_norm"

    def give_back(self, trainer: Any) -> None:
        """Undo `take_from`."""
        trainer.accumulate_grad_batches, trainer.gradient_clip_val = self.accumulate, self.clip

    def added_to(self, schedule: Schedule, players: Sequence[str]) -> Schedule:
        """Return the schedule with these options on every phase and these players. Raises if it has other values."""
        phases, rules = list(schedule.phases), dict(schedule.players)
        for index, phase in enumerate(phases if self.accumulate != 1 else ()):
            if phase.accumulate not in (1, self.accumulate):
                raise fault(
                    phase.where,
                    f'phase "{phase.name}" has `accumulate: {phase.accumulate}`, but the Trainer has '
                    f"`accumulate_grad_batches={self.accumulate}`.",
                    "Remove the Trainer's option, and give each phase its own `accumulate`.",
                )
            phases[index] = dataclasses.replace(phase, accumulate=self.accumulate)
        for player in players if self.clip and self.clip > 0 else ():
            own, change = schedule.rules(player), dict[str, Any]({self.clip_key: self.clip})
            if (limit := getattr(own, self.clip_key)) not in (None, self.clip):
                raise fault(
                    own.where,
                    f'"{player}" has `{self.clip_key}: {limit:g}`, but the Trainer has '
                    f"`gradient_clip_val={self.clip}`.",
                    f"Remove the Trainer's option, and give each player its own `{self.clip_key}`.",
                )
            rules[player] = dataclasses.replace(own, **change)
        return dataclasses.replace(schedule, phases=tuple(phases), players=rules)
