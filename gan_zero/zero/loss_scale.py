"""The loss scale of fp16 training: by torch's rule, or by the one that a DeepSpeed config gives."""

import dataclasses
from collections.abc import Iterable


@dataclasses.dataclass
class LossScale:
    """The rule and defaults of `torch.amp.GradScaler`."""

    scale: float = 2.0**16
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    good_steps: int = 0

    @property
    def explains_overflows(self) -> bool:
        """Whether an overflow may only mean that the scale is too large, and will fall."""
        return self.scale > 1

    def update(self, overflowed: bool) -> None:
        self.good_steps = 0 if overflowed else self.good_steps + 1
        if overflowed:
            self.scale *= self.backoff_factor
        elif self.good_steps >= self.growth_interval:
            self.good_steps = 0
            self._grow()

    def _grow(self) -> None:
        if self.scale * self.growth_factor < 2.0**127:
            self.scale *= self.growth_factor

    def restore(self, saved: dict[str, float] | None) -> None:
        if saved:
            self.scale, self.good_steps = saved["scale"], int(saved["good_steps"])

    def saved(self) -> dict[str, float]:
        return {"scale": self.scale, "good_steps": self.good_steps}


@dataclasses.dataclass
class StaticLossScale(LossScale):
    """A config's `fp16.loss_scale`, which neither an overflow nor a checkpoint changes."""

    @property
    def explains_overflows(self) -> bool:
        return False

    def update(self, overflowed: bool) -> None:
        pass

    def restore(self, saved: dict[str, float] | None) -> None:
        pass


@dataclasses.dataclass
class DynamicLossScale(LossScale):
    """The rule of DeepSpeed's `DynamicLossScaler`, as plain data."""

    min_scale: float = 1.0
    hysteresis: int = 2  # The scale falls at this many overflows, and at each further one until it has grown again.
    consecutive_hysteresis: bool = False  # Only overflows in a row count.
    overflows: int = 0

    def update(self, overflowed: bool) -> None:
        self.good_steps = 0 if overflowed else self.good_steps + 1
        if overflowed and self.overflows + 1 < self.hysteresis:
            self.overflows += 1
        elif overflowed and self.scale == self.min_scale:
            raise FloatingPointError(
                f"The gradients are not finite even at the `min_loss_scale` of {self.min_scale:g}. The weights are as "
                "they were before this update. Look for a NaN in the loss, or use bf16, which has the range of fp32."
            )
        elif overflowed:
            self.scale = max(self.scale * self.backoff_factor, self.min_scale)
        elif self.good_steps > self.growth_interval:
            self.good_steps, self.overflows = 1, 0
            self._grow()
        elif self.consecutive_hysteresis:
            self.overflows = 0

    def restore(self, saved: dict[str, float] | None) -> None:
        super().restore(saved)
        if saved:
            self.overflows = int(saved.get("overflows", 0))

    def saved(self) -> dict[str, float]:
        return super().saved() | {"overflows": self.overflows}


def use_lowest(scales: Iterable[LossScale | None]) -> None:
    """Give players that share a backward the most cautious of their scales, so that they move as one `GradScaler`."""
    if len(present := [scale for scale in scales if scale is not None]) > 1:
        lowest = min(present, key=lambda scale: (scale.scale, scale.good_steps)).saved()
        for scale in present:
            scale.restore(lowest)
