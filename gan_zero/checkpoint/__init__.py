"""Sharded checkpoints, on a disk or an object store. They know nothing of ZeRO stages, DeepSpeed or Lightning.

Start at `writer` for a save, and at `reader` for a load. Both work through the storage that `interface` describes.
"""

from gan_zero.checkpoint.errors import CheckpointError
from gan_zero.checkpoint.keys import buffer_key, ema_key, optimizer_key, weight_key
from gan_zero.checkpoint.manifest import FORMAT_VERSION, TensorInfo
from gan_zero.checkpoint.plain import (
    HOOKED_OPTIMIZERS,
    has_state_dict,
    lightning_state,
    load_metadata,
    load_weights,
    optimizer_states,
    to_lightning,
)
from gan_zero.checkpoint.reader import Reader
from gan_zero.checkpoint.snapshot import Deferred, Piece, Snapshot
from gan_zero.checkpoint.storage import is_checkpoint, remove
from gan_zero.checkpoint.writer import Writer

__all__ = [
    "FORMAT_VERSION",
    "HOOKED_OPTIMIZERS",
    "CheckpointError",
    "Deferred",
    "Piece",
    "Reader",
    "Snapshot",
    "TensorInfo",
    "Writer",
    "buffer_key",
    "ema_key",
    "has_state_dict",
    "is_checkpoint",
    "lightning_state",
    "load_metadata",
    "load_weights",
    "optimizer_key",
    "optimizer_states",
    "remove",
    "to_lightning",
    "weight_key",
]
