"""Chooses between the fast ops and their plain twins."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Literal

import torch
from torch import Tensor

Backend = Literal["auto", "fast", "plain"]

HAS_TRITON = find_spec("triton") is not None

_backend: Backend = "auto"


@contextmanager
def use_backend(backend: Backend) -> Iterator[None]:
    """Choose the ops for the block.

    `auto` is fast on a GPU and plain elsewhere. `fast` on a CPU needs TRITON_INTERPRET=1.
    """
    previous = _backend
    set_backend(backend)
    try:
        yield
    finally:
        set_backend(previous)


def set_backend(backend: Backend) -> None:
    """Choose the ops for the rest of the enclosing `use_backend`."""
    global _backend
    _backend = backend
    # Since 2.14, torch has Triton kernels of its own, and no fallback where they can't be built.
    native = getattr(torch.backends, "python_native", None)
    if native is not None and native.triton.enabled != (backend != "plain"):
        native.triton.enabled = backend != "plain"


def is_fast(x: Tensor) -> bool:
    return _backend == "fast" or (_backend == "auto" and x.is_cuda)
