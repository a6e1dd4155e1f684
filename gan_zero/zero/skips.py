"""Counting the updates that were skipped for non-finite gradients."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from gan_zero.schedule import PlayerRules
from gan_zero.zero.deferred import DeferredRead

LONGEST_RUN = 50


class Skips:
    """Counts one player's skipped updates, and raises once too many have come in a row."""

    def __init__(self, player: str) -> None:
        self._player = player
        self._total = self._run = 0
        self._unread: DeferredRead | None = None

    @property
    def total(self) -> int:
        self._read()
        return self._total

    def should_skip(self, nonfinite: bool, rules: PlayerRules | None) -> bool:
        """Count an update, and return whether to skip it. It is for gradients that no loss scale explains."""
        if nonfinite and rules is not None and rules.nonfinite == "error":
            raise FloatingPointError(
                f'The gradients of "{self._player}" are not finite. The weights are as they were before this update. '
                "Set `nonfinite: skip` to pass over such updates, or `nonfinite: zero` to clean them."
            )
        self.record(nonfinite)
        return nonfinite

    def record(self, skipped: bool, *, limited: bool = True) -> None:
        """Count an update. Unless `limited`, any number may be skipped in a row, as while a loss scale falls."""
        self._total += skipped
        self._run = self._run + 1 if skipped else 0
        if limited and self._run >= LONGEST_RUN:
            raise FloatingPointError(
                f'The gradients of "{self._player}" were not finite in {self._run} updates in a row, so it has stopped '
                "learning. Resume from a checkpoint with a lower learning rate or static `loss_scale`, or set "
                "`nonfinite: error` to find the first one, or `nonfinite: zero` to clean them."
            )

    def record_later(self, flag: Tensor) -> None:
        """Count an update by a flag on the device, which is read at the next update, when that costs no wait."""
        self._read()
        self._unread = DeferredRead(flag)

    def saved(self) -> dict[str, int]:
        return {"skipped": self.total, "skipped_in_a_row": self._run}

    def restore(self, saved: Mapping[str, Any]) -> None:
        self._total, self._run, self._unread = saved.get("skipped", 0), saved.get("skipped_in_a_row", 0), None

    def _read(self) -> None:
        if self._unread is not None:
            flag, self._unread = self._unread, None
            self.record(bool(flag.tolist()))
