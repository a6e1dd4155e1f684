"""The storage for a local or shared file system. `destination` has its commit, and `directory` its other changes."""

import contextlib
import dataclasses
import io
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from gan_zero.checkpoint import directory, leftovers
from gan_zero.checkpoint.destination import Destination
from gan_zero.checkpoint.errors import as_checkpoint_error
from gan_zero.checkpoint.interface import Item, Result
from gan_zero.checkpoint.manifest import damaged
from gan_zero.checkpoint.paths import require_absent, sync_directory
from gan_zero.checkpoint.shards import ChecksummedFile, create_file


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
    raise_if_lost = staticmethod(directory.raise_if_lost)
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

    @contextlib.contextmanager
    def atomic_file(self, path: Path, overwrite: bool) -> Iterator[ChecksummedFile]:
        temporary = leftovers.temporary_beside(path)
        with as_checkpoint_error("write", path):
            path.parent.mkdir(parents=True, exist_ok=True)
            leftovers.sweep_temporaries(path)
            try:
                with create_file(temporary, shown_as=path) as file:
                    yield file
                if overwrite:
                    os.replace(temporary, path)
                else:
                    try:
                        os.link(temporary, path)  # Unlike a rename, this fails if the name was taken meanwhile.
                    except OSError:  # It was, or the file system has no hard links.
                        require_absent(path)
                        os.replace(temporary, path)
                sync_directory(path.parent)
            finally:
                temporary.unlink(missing_ok=True)

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        return map(function, items)
