"""Tensor memory as the garbage collector finds it, with no help from gan_zero."""

import contextlib
import gc

import torch


@contextlib.contextmanager
def frozen_heap():
    """What earlier tests left is out of sight, and quick to pass over."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def live_bytes():
    """Of the tensors that were made since `gc.freeze` and of their gradients, whoever holds them."""
    gc.collect()
    with torch._C.DisableTorchFunctionSubclass():
        found = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
        found += [each.grad for each in found if isinstance(each, torch.nn.Parameter) and each.grad is not None]
        real = [each for each in found if type(each).__torch_dispatch__ is torch.Tensor.__torch_dispatch__]
        storages = [each.untyped_storage() for each in real if not each.is_meta and each.layout == torch.strided]
    spans = []
    for storage in storages:
        with contextlib.suppress(RuntimeError):  # A storage may refuse to be read.
            spans.append((storage.data_ptr(), storage.data_ptr() + storage.nbytes()))
    total = covered = 0
    for start, end in sorted(spans):  # One storage may lie inside another.
        total, covered = total + max(end - max(start, covered), 0), max(covered, end)
    return total
