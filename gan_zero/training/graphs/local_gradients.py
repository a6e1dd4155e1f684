"""Computing this rank's gradients without the strategy's hooks, and passing them to it later."""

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
def collecting_gradients(module: nn.Module) -> Iterator[dict[Tensor, Tensor]]:
    """Yield a dict that gets the gradients of the block's backwards, by parameter. `p.grad` stays `None`.

    Meanwhile the module holds aliases of its trainable parameters: new leaves on the same memory. The real ones carry
    hooks that start collectives, and autograd may have tied them to another stream. A capture survives neither.
    """
    aliases: dict[Tensor, Tensor] = {param: _alias_of(param) for param in module.parameters() if param.requires_grad}
    places = [
        (container, name, param)
        for part in module.modules()
        for container, name, param in _places(part)
        if isinstance(param, Tensor) and param in aliases
    ]
    gradients: dict[Tensor, Tensor] = {}
    sums: dict[int, Tensor] = {}

    def add_in_fp32(alias: Tensor) -> None:
        if (new := alias.grad) is not None:
            sums[id(alias)], alias.grad = sums[id(alias)].float() + new if id(alias) in sums else new, None

    for alias in aliases.values():
        if alias.dtype in HALF:
            alias.register_post_accumulate_grad_hook(add_in_fp32)
    for container, name, param in places:
        container[name] = aliases[param]
    try:
        with BareBackwards.unwatched():
            yield gradients
        for param, alias in aliases.items():
            # A loss can still reach the real parameter, through a closure for instance.
            if found := [each for each in (sums.get(id(alias)), alias.grad, param.grad) if each is not None]:
                gradients[param] = sum(found[1:], found[0]).to(param.dtype)
    finally:
        sums.clear()
        for container, name, param in places:
            container[name] = param
        for param, alias in aliases.items():
            param.grad = alias.grad = None


def _places(module: nn.Module) -> Iterator[tuple[Any, Any, Any]]:
    """Yield each container of the module's own that a forward may take a parameter from, with each key and value."""
    if isinstance(module, nn.RNNBase):  # It reads this list, and would answer new `_parameters` by moving them.
        yield from ((rnn_weights(module), index, value) for index, value in enumerate(rnn_weights(module)))
    else:
        yield from ((own_parameters(module), name, value) for name, value in own_parameters(module).items())


def loss_with(gradients: dict[Tensor, Tensor], value: Tensor, scale: float) -> Tensor:
    """Return a scalar of this value whose backward gives each parameter its gradient, divided by `scale`."""
    return _Precomputed.apply(value, list(gradients.values()), scale, *gradients)


class _Precomputed(torch.autograd.Function):
    """The identity, with gradients that were computed earlier."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], scale: float, *params: Tensor) -> Tensor:
        ctx.gradients, ctx.scale = gradients, scale
        return value.clone()

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        # Copies, because a graph's own memory is overwritten while an optimizer or a hook may still hold on to it.
        factor = (outer if ctx.scale == 1 else outer / ctx.scale).to(ctx.gradients[0].real.dtype)
        return None, None, None, *torch_private.foreach_mul(ctx.gradients, factor)


def _alias_of(param: nn.Parameter) -> nn.Parameter:
    alias = torch_private.make_subclass(type(param), param.detach(), True)
    vars(alias).update(vars(param))
    return alias
