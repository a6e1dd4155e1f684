"""Counting the updates that were skipped for non-finite gradients."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gan_zero.schedule import PlayerRules
from gan_zero.zero.deferred import DeferredRead

LONGEST_RUN = 50
_WARNING_FACTOR = 4  # The warning comes again whenever the count has grown by this factor.


class Skips:
    """Counts one player's skipped updates, warns of them, and raises once too many have come in a row."""

    def __init__(self, player: str, *, warns: bool = True) -> None:
        self._player, self.warns = player, warns
        # Since this process started, so that a resumed run warns of its own first.
        self._updates = self._unexplained = 0
        self._next_warning = 1
        self._total = self._run = 0
        self._unread: DeferredRead | None = None

    @property
    def total(self) -> int:
        self._read()
        return self._total

    def total_as_tensor(self) -> Tensor:
        """Return `total` without waiting for the last update's flag, and so on its device if it is unread."""
        if self._unread is None:
            return torch.tensor(self._total, dtype=torch.float32, device="cpu")
        return self._flag + self._total

    @property
    def in_a_row(self) -> int:
        """How many of the latest updates were skipped."""
        self._read()
        return self._run

    def should_skip(self, nonfinite: bool, rules: PlayerRules | None) -> bool:
        """Count an update, and return whether to skip it. It is for gradients that no loss scale explains."""
        if nonfinite and rules is not None and rules.nonfinite == "error":
            raise FloatingPointError(
                f'The gradients of "{self._player}" are not finite. The weights are as they were before this update. '
                "Set `nonfinite: skip` to pass over such updates, or `nonfinite: zero` to clean them."
            )
        self.record(nonfinite)
        return nonfinite

    def record(self, skipped: bool, *, limited: bool = True, expected: bool = False) -> None:
        """Count an update.

        Args:
            limited: Whether to raise after too many skips in a row.
            expected: Whether a skip is only a loss scale looking for its size, which needs no warning.
        """
        self._updates += 1
        self._total += skipped
        self._run = self._run + 1 if skipped else 0
        if skipped and not expected:
            self._warn()
        if limited and self._run >= LONGEST_RUN:
            raise FloatingPointError(
                f'The gradients of "{self._player}" were not finite in {self._run} updates in a row, so it has stopped '
                "learning. Resume from a checkpoint with a lower learning rate or static `loss_scale`, or set "
                "`nonfinite: error` to find the first one, or `nonfinite: zero` to clean them."
            )

    def record_later(self, flag: Tensor, scale: Tensor | int = 1) -> None:
        """Count an update by a flag on the device, which is read at the next update, when that costs no wait.

        `scale` is the loss scale that the gradients were made with.
        """
        self._read()
        self._flag = flag
        self._unread = DeferredRead(flag * scale if isinstance(scale, Tensor) else flag)

    def saved(self) -> dict[str, int]:
        return {"skipped": self.total, "skipped_in_a_row": self._run}

    def restore(self, saved: Mapping[str, Any]) -> None:
        self._total, self._run, self._unread = saved.get("skipped", 0), saved.get("skipped_in_a_row", 0), None

    def _warn(self) -> None:
        self._unexplained += 1
        if not self.warns or self._unexplained < self._next_warning:
            return
        self._next_warning *= _WARNING_FACTOR
        count = "an update" if self._unexplained == 1 else f"{self._unexplained} of the last {self._updates} updates"
        warnings.warn(
            f'Skipped {count} of "{self._player}", because the gradients were not finite. The loss may look healthy '
            "all the same. To find the operation that makes them, run under `torch.autograd.detect_anomaly()`. "
            f"`skipped/{self._player}` counts these updates.",
            stacklevel=1,
        )

    def _read(self) -> None:
        if self._unread is not None:
            overflowed_at, self._unread = self._unread.tolist(), None  # The scale, or 0 for finite gradients.
            self.record(overflowed_at != 0, expected=overflowed_at > 1)
