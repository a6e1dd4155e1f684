"""Computing this rank's gradients out of the strategy's sight, and handing them to it later."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gan_zero import torch_private
from gan_zero.torch_private import own_parameters, rnn_weights
from gan_zero.zero.gradients.bare_backward import BareBackwards
from gan_zero.zero.layout import HALF


@contextlib.contextmanager
def diverted(module: nn.Module) -> Iterator[dict[Tensor, Tensor]]:
    """Backwards in here end up in the dictionary, by parameter, and `p.grad` stays `None`.

    The module holds twins of its trainable parameters meanwhile: new leaves on the same memory. The real ones carry
    hooks that start collectives, and autograd may have tied them to another stream. A capture survives neither.
    """
    twins: dict[Tensor, Tensor] = {param: _twin(param) for param in module.parameters() if param.requires_grad}
    places = [
        (home, name, param)
        for part in module.modules()
        for home, name, param in _places(part)
        if isinstance(param, Tensor) and param in twins
    ]
    gradients: dict[Tensor, Tensor] = {}
    sums: dict[int, Tensor] = {}

    def add_in_fp32(twin: Tensor) -> None:
        if (new := twin.grad) is not None:
            sums[id(twin)], twin.grad = sums[id(twin)].float() + new if id(twin) in sums else new, None

    for twin in twins.values():
        if twin.dtype in HALF:
            twin.register_post_accumulate_grad_hook(add_in_fp32)
    for home, name, param in places:
        home[name] = twins[param]
    try:
        with BareBackwards.unwatched():
            yield gradients
        for param, twin in twins.items():
            # A loss can still reach the real parameter, through a closure for instance.
            if found := [each for each in (sums.get(id(twin)), twin.grad, param.grad) if each is not None]:
                gradients[param] = sum(found[1:], found[0]).to(param.dtype)
    finally:
        sums.clear()
        for home, name, param in places:
            home[name] = param
        for param, twin in twins.items():
            param.grad = twin.grad = None


def _places(module: nn.Module) -> Iterator[tuple[Any, Any, Any]]:
    """Each container of the module's own that a forward may take a parameter from, with each key and value."""
    if isinstance(module, nn.RNNBase):  # It reads this list, and would answer new `_parameters` by moving them.
        yield from ((rnn_weights(module), index, value) for index, value in enumerate(rnn_weights(module)))
    else:
        yield from ((own_parameters(module), name, value) for name, value in own_parameters(module).items())


def loss_with(gradients: dict[Tensor, Tensor], value: Tensor, scale: float) -> Tensor:
    """A scalar of this value whose backward gives each parameter a copy of its gradient, divided by `scale`."""
    return _Known.apply(value, list(gradients.values()), scale, *gradients)


class _Known(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], scale: float, *params: Tensor) -> Tensor:
        ctx.gradients, ctx.scale = gradients, scale
        return value.clone()

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        # Copies, because a graph's own memory is overwritten while an optimizer or a hook may still hold on to it.
        factor = (outer if ctx.scale == 1 else outer / ctx.scale).to(ctx.gradients[0].real.dtype)
        return None, None, None, *torch_private.foreach_mul(ctx.gradients, factor)


def _twin(param: nn.Parameter) -> nn.Parameter:
    twin = torch_private.make_subclass(type(param), param.detach(), True)
    vars(twin).update(vars(param))
    return twin
