"""What a phase needs under any strategy."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


@contextlib.contextmanager
def frozen(params: Sequence[Tensor]) -> Iterator[None]:
    """Freeze parameters that are trainable now."""
    for param in params:
        param.requires_grad = False
    try:
        yield
    finally:
        for param in params:
            param.requires_grad = True


def make_compiler_notice_freezing() -> None:
    """In torch 2.11, compiled code goes on treating a parameter as frozen or trainable as it first found it.

    The setting is read when a function is compiled. It stays, as that may be any function, at any later time.
    """
    if torch.__version__ < "2.12":
        from torch._dynamo import config

        config.skip_tensor_guards_with_matching_dict_tags = False


def input_gradients(output: Tensor, inputs: Tensor | Sequence[Tensor], scale: float) -> tuple[Tensor, ...]:
    """Unscaled, the small gradients of a penalty would underflow in fp16 on their way back."""
    with torch.autocast(output.device.type, enabled=False):
        if scale == 1:
            return torch.autograd.grad(output.sum(), inputs, create_graph=True)
        gradients = torch.autograd.grad(output.float().sum() * scale, inputs, create_graph=True)
        return tuple(gradient.float() / scale for gradient in gradients)
