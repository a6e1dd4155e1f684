"""DeepSpeed's `FusedAdam` counts a group's steps in the state of its last parameter that has a gradient.

So every rank must end each group with that parameter. One that owns none of it is shown a single dummy element, since
the kernel is not launched for a list that ends with an empty tensor.
"""

from typing import Any

from gan_zero.zero.gradients.all_reduce import Pieces
from gan_zero.zero.layout import Slot
from gan_zero.zero.optim.on_masters import OnMasters


class OnFusedAdam(OnMasters):
    def kept_entries(self, slot: Slot, entries: dict[str, Any]) -> dict[str, Any]:
        return super().kept_entries(slot, entries) or {key: entries[key] for key in entries.keys() & {"step"}}

    def _show(self, pieces: Pieces | None) -> None:
        optimizer, state = self.optimizer, self.optimizer.state
        slots = [[self._by_id.get(id(param)) for param in group["params"]] for group in optimizer.param_groups]
        super()._show(pieces)
        self._counters: list[tuple[dict[str, Any], dict[str, Any]]] = []  # The state that is kept, and the dummy's.
        for group, members in zip(optimizer.param_groups, slots, strict=True):
            last = next((slot for slot in reversed(members) if slot and slot in (pieces or ())), None)
            if last is not None and last.master is None:
                dummy, gradient, mean, square = self.empty_master(last).new_zeros(4, 1)
                dummy.grad, kept = gradient, state[last.param]
                shown = {"step": kept.get("step", group.get("step", 0)), "exp_avg": mean, "exp_avg_sq": square}
                group["params"].append(dummy)
                optimizer.state[dummy] = shown
                self._counters.append((kept, shown))

    def _hide(self) -> list[Slot]:
        for kept, shown in self._counters:
            kept["step"] = shown["step"]
        return super()._hide()
