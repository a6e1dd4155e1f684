"""The values that `self.log` has gathered, which callbacks and schedulers read at the end of a resumed epoch."""

from typing import Any

import torch

from gan_zero.frameworks.lightning import private

_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch")


class LoggedValues:
    """Saves and restores the latest metrics, and the running totals of those that are logged by epoch."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._results = private.training_results(trainer)
        # Kept aside until the module logs the name again: Lightning insists on the same options, and they may change.
        self._earlier: dict[str, dict[str, Any]] = {}
        self._logged_again: list[str] = []

    def capture(self) -> dict[str, Any]:
        self.merge()
        totals = {
            key: {
                "options": {option: getattr(result.meta, option) for option in _OPTIONS},
                "reduce_fx": result.meta.reduce_fx.__name__,
                "sync_dist": result.meta.sync.should and not result.meta.sync.rank_zero_only,
                "value": result.value.detach().cpu(),
                "count": int(getattr(result, "cumulated_batch_size", 1)),
            }
            for key, result in self._results.items()
            if result.is_tensor and result.meta.on_epoch and not result.has_reset
        }
        latest = private.latest_metrics(self._trainer)
        return {
            "latest": {name: value.detach().cpu() for name, value in latest.items() if type(value) is torch.Tensor},
            "totals": self._earlier | totals,
        }

    def restore(self, saved: dict[str, Any], *, totals: bool) -> None:
        device = self._trainer.strategy.root_device
        latest = {name: value.to(device) for name, value in saved["latest"].items()}
        private.latest_metrics(self._trainer).update(latest)
        self._earlier = dict(saved["totals"]) if totals else {}

    def before_epoch_end(self) -> None:
        """Log the restored totals of any names that the module has not logged again."""
        self.merge()
        strategy = self._trainer.strategy
        for key, total in self._earlier.items():
            self._results.log(
                **total["options"],
                value=total["value"].to(strategy.root_device) / total["count"],
                batch_size=total["count"],
                reduce_fx=total["reduce_fx"],
                sync_dist=total["sync_dist"],
                sync_dist_fn=strategy.reduce,
                add_dataloader_idx=False,
            )
            self._results[key].value = total["value"].to(strategy.root_device)
        self._logged_again, self._earlier = list(self._earlier), {}

    def after_epoch_end(self) -> None:
        """Remove what `before_epoch_end` logged."""
        while self._logged_again:
            self._results.pop(self._logged_again.pop(), None)

    def merge(self) -> None:
        """Add restored totals to the new ones. It runs after each batch, to round as an unbroken run does."""
        for key in self._earlier.keys() & self._results.keys():
            total, result = self._earlier.pop(key), self._results[key]
            if result.is_tensor and result.meta.on_epoch and result.meta.reduce_fx.__name__ == total["reduce_fx"]:
                combine = {"max": torch.maximum, "min": torch.minimum}.get(total["reduce_fx"], torch.add)
                result.value = combine(total["value"].to(result.value.device), result.value)
                if result.meta.is_mean_reduction:
                    result.cumulated_batch_size = result.cumulated_batch_size + total["count"]
