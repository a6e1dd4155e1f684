"""Lets `load_from_checkpoint` and Lightning's own strategies open a sharded checkpoint.

A hook would serve only a module or a trainer that was built with it, so the function that they read files with is
wrapped. The wrapper acts only on the directory of a gan-zero checkpoint, which Lightning can't open.
"""

import os
from collections.abc import Callable
from typing import Any

import torch

from gan_zero.checkpoint import Reader, is_checkpoint, to_lightning
from gan_zero.frameworks.lightning import private
from gan_zero.torch_private import tree_map_only


def open_directories(package: str) -> None:
    """Wrap this package's functions that read checkpoint files."""
    private.wrap_file_readers(package, _load)


def _load(
    load_file: Callable[..., Any], optimizers: bool, path: Any, map_location: Any = None, weights_only: Any = None
) -> Any:
    """Read a sharded checkpoint as Lightning's dict, or pass any other path on to `load_file`."""
    if not isinstance(path, str | os.PathLike) or not is_checkpoint(path):
        return load_file(path, map_location=map_location, weights_only=weights_only)
    checkpoint = to_lightning(Reader(path, weights_only=weights_only is not False), optimizers=optimizers)
    device = map_location.get("cpu") if isinstance(map_location, dict) else map_location
    if isinstance(device, str | torch.device):
        state = checkpoint["state_dict"]
        state.update(tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), dict(state)))
    return checkpoint
