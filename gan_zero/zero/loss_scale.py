"""The dynamic loss scale of fp16 training, with the rule and defaults of `torch.amp.GradScaler`."""

import dataclasses


@dataclasses.dataclass
class LossScale:
    scale: float = 2.0**16
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    good_steps: int = 0

    def update(self, overflowed: bool) -> None:
        self.good_steps = 0 if overflowed else self.good_steps + 1
        if overflowed:
            self.scale *= self.backoff_factor
        elif self.good_steps == self.growth_interval:
            self.good_steps = 0
            if self.scale * self.growth_factor < 2.0**127:
                self.scale *= self.growth_factor

    def restore(self, saved: dict[str, float] | None) -> None:
        if saved:
            self.scale, self.good_steps = saved["scale"], int(saved["good_steps"])

    def saved(self) -> dict[str, float]:
        return {"scale": self.scale, "good_steps": self.good_steps}
