"""The fp32 sum behind a bf16 gradient that is whole in `p.grad`, as a master is behind a weight."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gan_zero.zero.gradients.bare_backward import has_users_hook
from gan_zero.zero.layout import Slot
from gan_zero.zero.weights.masters import with_edits

# By gradient, so that clearing `p.grad` frees its sum. One that has never been added to needs none.
sums = WeakIdKeyDictionary()


def precise(gradient: Tensor) -> Tensor:
    """Its sum, with the user's edits of the gradient, or else the gradient itself."""
    total = sums.get(gradient)
    if total is None or (total.shape, total.device) != (gradient.shape, gradient.device):
        return gradient
    return total.copy_(with_edits(total, gradient.detach()))


def assign(gradient: Tensor, total: Tensor) -> None:
    gradient.copy_(total)
    sums[gradient] = total


@contextlib.contextmanager
def accumulating(slots: Iterable[Slot]) -> Iterator[None]:
    """Around a backward: hide the gradients that there are, which autograd would add to in bf16."""
    earlier = {
        slot: gradient
        for slot in slots
        if _is_plain(gradient := slot.param.grad) and slot.param.requires_grad and not has_users_hook(slot)
    }
    for slot in earlier:
        slot.param.grad = None
    try:
        yield
    finally:
        for slot, gradient in earlier.items():
            assert gradient is not None
            new, slot.param.grad = slot.param.grad, gradient
            if new is not None and _is_plain(new):
                with torch.no_grad():
                    assign(gradient, precise(gradient).float().add_(new))
            elif new is not None:
                slot.param.grad = gradient + new


def _is_plain(gradient: Tensor | None) -> bool:
    return type(gradient) is Tensor and gradient.layout == torch.strided and not gradient.requires_grad
