"""Builds the two networks from a preset, with no trainer and no data."""

from typing import Any

from .config import read_preset, resolve
from .discriminator import Discriminator
from .generator import Generator


def build_networks(preset: str, resolution: int, **changes: Any) -> tuple[Generator, Discriminator]:
    """Return a generator and a discriminator.

    `changes` are fields of `Config`, such as `label_dim=10` or `precision="bf16"`.
    """
    config = resolve(read_preset(preset), resolution=resolution, **changes)
    return Generator(config), Discriminator(config)
