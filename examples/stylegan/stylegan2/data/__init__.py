"""Training images: finding them, checking them, and streaming them in a resumable order."""

from .dataset import ImageDataset, open_dataset, read_image
from .stream import Batch, training_loader

__all__ = ["Batch", "ImageDataset", "open_dataset", "read_image", "training_loader"]
