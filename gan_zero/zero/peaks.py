"""Each phase's peak of device memory, and what to try when a phase runs out of it."""

import contextlib
from collections.abc import Iterator

import torch

from gan_zero.zero.settings import Settings


class Peaks:
    def __init__(self, settings: Settings, device: torch.device) -> None:
        self._settings, self._device = settings, device
        self.bytes: dict[str, int] = {}

    @contextlib.contextmanager
    def watching(self, phase: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            error.add_note(f'Phase "{phase}" ran out of memory at stage {self._settings.stage}.')
            raise
