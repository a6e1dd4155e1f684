"""The fp32 sum behind a bf16 or fp16 gradient that is whole in `p.grad`, as a master is behind a weight."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gan_zero.zero.gradients.bare_backward import has_users_hook
from gan_zero.zero.layout import HALF, Slot
from gan_zero.zero.streams import record_use
from gan_zero.zero.weights.masters import with_edits

# By gradient, so that clearing `p.grad` frees its sum. One in bf16 that has never been added to needs none.
sums = WeakIdKeyDictionary()


def precise(gradient: Tensor) -> Tensor:
    """Return a gradient's sum, with the user's edits, or else the gradient itself."""
    total = sums.get(gradient)
    if total is None or (total.shape, total.device) != (gradient.shape, gradient.device):
        return gradient
    if gradient.dtype == torch.float16:
        total.masked_fill_(gradient.detach().view(torch.int16) == 0, 0)  # See `attach`.
    return total.copy_(with_edits(total, gradient.detach()))


def assign(gradient: Tensor, total: Tensor) -> None:
    """Give a gradient this sum."""
    attach(gradient.copy_(total), total)


def attach(gradient: Tensor, total: Tensor) -> None:
    """Record the sum of a gradient that already holds it, rounded."""
    if gradient.dtype == torch.float16:
        # Small elements underflow to zero. As -0.0, they can be told from those that the user clears.
        gradient.masked_fill_(gradient == 0, -0.0)
    sums[gradient] = total


def fold_in(gradient: Tensor, scale: float) -> None:
    """Give up the sum, and scale the gradient for a backward that will add to it."""
    gradient.copy_(precise(gradient).float() * scale)
    sums.pop(gradient, None)


def set_aside(slots: Iterable[Slot]) -> dict[Slot, Tensor]:
    """Take these gradients out of `p.grad` until `add_back`. Autograd would add to them in half precision."""
    earlier = {}
    for slot in slots:
        gradient = slot.param.grad
        if gradient is not None and _is_plain(gradient) and slot.param.requires_grad and not has_users_hook(slot):
            earlier[slot], slot.param.grad = gradient, None
    return earlier


def add_back(slot: Slot, gradient: Tensor) -> None:
    """Put a gradient in `p.grad`, and add to it what was there: in fp32, if they are in half precision."""
    new, slot.param.grad = slot.param.grad, gradient
    record_use([new], gradient.device)
    if new is not None and _is_plain(new) and gradient.dtype in HALF:
        with torch.no_grad():
            assign(gradient, precise(gradient).float().add_(precise(new)))
    elif new is not None:
        slot.param.grad = gradient + new


def _is_plain(gradient: Tensor | None) -> bool:
    return type(gradient) is Tensor and gradient.layout == torch.strided and not gradient.requires_grad
