"""The storage for a local or shared file system. `destination` has its commit, and `directory` its other changes."""

import dataclasses
import io
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from gan_zero.checkpoint import directory
from gan_zero.checkpoint.destination import Destination
from gan_zero.checkpoint.interface import Item, Result
from gan_zero.checkpoint.manifest import damaged


@dataclasses.dataclass(frozen=True)
class DiskFiles:
    shards: Path

    def size(self, name: str) -> int:
        found = (self.shards / name).stat()
        if not stat.S_ISREG(found.st_mode):  # Opening a pipe would wait for ever.
            raise damaged(self.shards / name, "it is not a regular file")
        return found.st_size

    def open(self, name: str, start: int, stop: int) -> io.BufferedReader:
        return (self.shards / name).open("rb")


class Disk:
    is_checkpoint = staticmethod(directory.is_checkpoint)
    refuse_dead_end = staticmethod(directory.refuse_dead_end)
    remove = staticmethod(directory.remove)
    link = staticmethod(directory.link)

    def resolve(self, path: Path) -> Path:
        return Path(os.path.realpath(path))

    def files(self, shards: Path, chunk_bytes: int, world_size: int) -> DiskFiles:
        return DiskFiles(shards)

    def begin(self, path: Path) -> Destination:
        return Destination.create(path)

    def join(self, path: Path, shards: Path) -> Destination:
        return Destination(path, shards)

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        return map(function, items)
